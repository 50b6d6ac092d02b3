"""Finds the rows to evict: those with the lowest (priority, id), which says nothing of their slots.

A row's priority is `history[slot] & mask`, and only ever rises. So a use need not touch the heap, which holds
one (priority, id) for each row: an entry is a lower bound, and is corrected when it reaches the top.

Numba's cache watches only this file, so clear it after a change to `slot_of`.
"""

import numpy as np

from gradwire.kv.kernels import inlined_kernel, kernel
from gradwire.kv.kernels.rows import slot_of

Array = np.ndarray

# A row's history is its count of uses, above the time of its last use.
TIME_BITS = 40
TIME_MASK = (1 << TIME_BITS) - 1


@inlined_kernel
def _precedes(priority: int, row_id: int, other_priority: int, other_id: int) -> bool:
    return (priority < other_priority) | ((priority == other_priority) & (row_id < other_id))


@kernel
def _sink(heap: Array, size: int, at: int) -> None:
    priority, row_id = heap[at, 0], heap[at, 1]
    while 2 * at + 1 < size:
        left, right = 2 * at + 1, min(2 * at + 2, size - 1)
        child = right if _precedes(heap[right, 0], heap[right, 1], heap[left, 0], heap[left, 1]) else left
        if _precedes(priority, row_id, heap[child, 0], heap[child, 1]):
            break
        heap[at, 0], heap[at, 1] = heap[child, 0], heap[child, 1]
        at = child
    heap[at, 0], heap[at, 1] = priority, row_id


@kernel
def _rise(heap: Array, at: int) -> None:
    priority, row_id = heap[at, 0], heap[at, 1]
    while at > 0:
        parent = (at - 1) // 2
        if _precedes(heap[parent, 0], heap[parent, 1], priority, row_id):
            break
        heap[at, 0], heap[at, 1] = heap[parent, 0], heap[parent, 1]
        at = parent
    heap[at, 0], heap[at, 1] = priority, row_id


@kernel
def heapify(heap: Array) -> None:
    for at in range(len(heap) // 2 - 1, -1, -1):
        _sink(heap, len(heap), at)


@kernel
def replace_lowest(
    heap: Array, index: Array, known: Array, history: Array, mask: int, new_ids: Array, first: int, out: Array
) -> bool:
    """Writes a victim's slot to `out` for each of `new_ids`, which take their entries, with history `first`.

    Rows that were used at the time in `first` are spared. If that leaves too few, nothing is replaced.
    """
    size, found = len(heap), 0
    places = np.empty(len(new_ids), np.int64)
    while found < len(new_ids) and size > 0:
        priority, row_id = heap[0, 0], heap[0, 1]
        slot = slot_of(index, known, row_id)
        if history[slot] & mask != priority:
            heap[0, 0] = history[slot] & mask
        else:  # it waits past the heap's end
            size -= 1
            heap[0, 0], heap[0, 1] = heap[size, 0], heap[size, 1]
            heap[size, 0], heap[size, 1] = priority, row_id
            if history[slot] & TIME_MASK != first & TIME_MASK:
                out[found], places[found] = slot, size
                found += 1
        if size > 0:
            _sink(heap, size, 0)
    if found == len(new_ids):
        for i in range(found):
            heap[places[i], 0], heap[places[i], 1] = first & mask, new_ids[i]
    for at in range(size, len(heap)):
        _rise(heap, at)
    return found == len(new_ids)
