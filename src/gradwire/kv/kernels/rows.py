"""Row ids: finding the distinct ones, summing by them, placing them, indexing them, seeding their rows."""

import math
from typing import Any

import numpy as np
from numba.core import cgutils

from gradwire.kv.kernels import batch_kernel, inlined_kernel, intrinsic, kernel

Array = np.ndarray
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@kernel
def _mix(value: Any) -> Any:
    """SplitMix64's finalizer (Steele, Lea and Flood, 2014)."""
    x = np.uint64(value)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


# An index is an open-addressing hash table, a power of two long and never full. A cell holds one more than
# an id's position in `known`, or zero when it is free.


@batch_kernel("ids")
def insert(index: Array, known: Array, count: int, ids: Array, slots: Array) -> int:
    """Appends the new `ids` to `known[:count]`, writes each id's position to `slots`, and gives the count.

    `known` needs room for all of `ids`. Whether an id is new cannot be predicted, so no branch asks: each is
    written past the end first, where a free cell leads to it.
    """
    mask = np.uint64(len(index) - 1)
    for i, row_id in enumerate(ids):
        cell = _mix(row_id) & mask
        known[count] = row_id
        while True:
            entry = np.int64(index[cell])
            slot = entry - 1 if entry else count
            if known[np.uint64(slot)] == row_id:
                break
            cell = (cell + np.uint64(1)) & mask
        index[cell], slots[i] = slot + 1, slot
        count += slot == count
    return count


@inlined_kernel
def slot_of(index: Array, known: Array, row_id: int) -> int:
    """An id's position in `known`, or -1."""
    mask = np.uint64(len(index) - 1)
    cell = _mix(row_id) & mask
    while index[cell] and known[index[cell] - 1] != row_id:
        cell = (cell + np.uint64(1)) & mask
    position: int = index[cell] - 1
    return position


@batch_kernel("ids")
def find(index: Array, known: Array, ids: Array, slots: Array) -> None:
    for i, row_id in enumerate(ids):
        slots[i] = slot_of(index, known, row_id)


@kernel
def link(index: Array, known: Array, slots: Array) -> None:
    """Enters `known[slots]`, none of which is in the index."""
    mask = np.uint64(len(index) - 1)
    for slot in slots:
        cell = _mix(known[slot]) & mask
        while index[cell]:
            cell = (cell + np.uint64(1)) & mask
        index[cell] = slot + 1


@kernel
def unlink(index: Array, known: Array, slots: Array) -> None:
    """Takes `known[slots]` out, all of which are in the index.

    Each gap is filled with the next entry whose search passes through it, so removals leave no trace.
    """
    mask, one = np.uint64(len(index) - 1), np.uint64(1)
    for slot in slots:
        gap = _mix(known[slot]) & mask
        while index[gap] != slot + 1:
            gap = (gap + one) & mask
        cell = (gap + one) & mask
        while index[cell]:
            if (cell - _mix(known[index[cell] - 1])) & mask >= (cell - gap) & mask:
                index[gap], gap = index[cell], cell
            cell = (cell + one) & mask
        index[gap] = 0


def new_index(entries: int) -> Array:
    """An empty index that `entries` ids fill to between 35 and 70 percent."""
    return np.zeros(1 << int(entries / 0.7).bit_length(), np.int32)


@intrinsic
def _trailing_zeros(context: Any, word: Any) -> Any:
    return word(word), lambda context, builder, _, arguments: builder.cttz(arguments[0], cgutils.false_bit)


@intrinsic
def _count_ones(context: Any, word: Any) -> Any:
    return word(word), lambda context, builder, _, arguments: builder.ctpop(arguments[0])


@batch_kernel("ids")
def _rank_in_bitmap(ids: Array, rows: int, known: Array, positions: Array) -> int:
    """An id's position is the number of bits that are set before its own."""
    one, words = np.uint64(1), (rows + 63) // 64
    bitmap, before, count = np.zeros(words, np.uint64), np.empty(words, np.uint64), np.uint64(0)
    for row_id in ids:
        bitmap[np.uint64(row_id >> 6)] |= one << np.uint64(row_id & 63)
    for i, word in enumerate(bitmap):
        before[i] = count
        count += _count_ones(word)
    for i, row_id in enumerate(ids):
        at = np.uint64(row_id >> 6)
        position = before[at] + _count_ones(bitmap[at] & ((one << np.uint64(row_id & 63)) - one))
        known[position], positions[i] = row_id, position
    return int(count)


def _suits_bitmap(ids: Array, rows: int) -> bool:
    return 0 < rows <= 512 * len(ids)


def distinct(ids: Array, rows: int = 0) -> tuple[Array, Array]:
    """The distinct ids, and each id's position among them.

    They come in order of first appearance. But given that they are in `range(rows)`, they may come ascending,
    which is faster here and for whoever fetches their rows.
    """
    known, positions = np.empty(len(ids), np.int64), np.empty(len(ids), np.int64)
    if _suits_bitmap(ids, rows):
        count = _rank_in_bitmap(ids, rows, known, positions)
    else:
        count = insert(new_index(2 * len(ids)), known, 0, ids, positions)  # room is cheaper than collisions
    return known[:count], positions


def ascending(ids: Array, rows: int) -> Array:
    """The distinct ids in order. They must be in `range(rows)`."""
    found, _ = distinct(ids, rows)
    return found if _suits_bitmap(ids, rows) else np.sort(found)


@batch_kernel("ids")
def all_below(ids: Array, limit: int) -> bool:
    """Whether all are in `range(limit)`."""
    strays = np.int64(0)
    for i in range(len(ids)):
        strays += np.uint64(ids[i]) >= np.uint64(limit)
    return not strays


@batch_kernel("rows")
def all_finite(rows: Array) -> bool:
    flat, is_finite = rows.ravel(), True
    for i in range(len(flat)):
        is_finite &= abs(flat[i]) < np.float32(np.inf)
    return is_finite


@batch_kernel("rows")
def add_rows(total: Array, positions: Array, rows: Array) -> None:
    """`total[positions[i]] += rows[i]`, in the order of `i`."""
    for i, r in enumerate(positions):
        for j in range(rows.shape[1]):
            total[np.uint64(r), j] += rows[i, j]


def sum_duplicates(ids: list[Array], rows: list[Array], limit: int = 0) -> tuple[Array, Array]:
    """Merges row-sparse terms into one with distinct ids, adding in the order given.

    `limit` is the `rows` of `distinct`.
    """
    merged_ids, positions = distinct(ids[0] if len(ids) == 1 else np.concatenate(ids), limit)
    total = np.zeros((len(merged_ids), rows[0].shape[1]), rows[0].dtype)
    start = 0
    for term in rows:
        add_rows(total, positions[start : start + len(term)], term)
        start += len(term)
    return merged_ids, total


# Rows are dealt out in blocks of `parts` consecutive ids, one to each part, starting at a part that is a hash
# of the block. So a row's slot is simply its block, parts differ by at most one row, and neither hot low ids
# nor strided ids favour any part.


@kernel
def owners(ids: Array, parts: int) -> Array:
    result = np.empty(len(ids), np.int64)
    n = np.uint64(parts)
    if parts & (parts - 1) == 0:  # the same without divisions, which take ten times as long as the rest
        mask, shift = np.uint64(parts - 1), _trailing_zeros(n)
        for i, row_id in enumerate(ids):
            result[i] = (np.uint64(row_id) + _mix(np.uint64(row_id) >> shift)) & mask
        return result
    for i, row_id in enumerate(ids):
        block = np.uint64(row_id) // n
        owner = np.uint64(row_id) - block * n + _mix(block) % n
        result[i] = owner - n if owner >= n else owner
    return result


@batch_kernel("ids")
def deal(ids: Array, starts: Array, positions: Array, dealt: Array) -> None:
    """A stable sort by owner. It gives where each part starts, the positions in `ids`, and the ids there.

    `starts` comes as zeros, two more than there are parts. Returning arrays would cost more than the sort.
    """
    parts = owners(ids, len(starts) - 2)
    if len(starts) == 4:  # with two parts, the counts below would each wait for the one before
        low, high = 0, len(ids) - parts.sum()
        starts[1], starts[2] = high, len(ids)
        for i, part in enumerate(parts):
            place = np.uint64(high if part else low)
            positions[place], dealt[place] = i, ids[i]
            low, high = low + 1 - part, high + part
        return
    for part in parts:
        starts[np.uint64(part + 2)] += 1
    for part in range(2, len(starts)):
        starts[part] += starts[part - 1]
    for i, part in enumerate(parts):
        place = np.uint64(starts[np.uint64(part + 1)])
        positions[place], dealt[place] = i, ids[i]
        starts[np.uint64(part + 1)] += 1


@batch_kernel("ids")
def _shift_right(ids: Array, bits: int, out: Array) -> None:
    for i in range(len(ids)):
        out[i] = ids[i] >> bits


def find_blocks(ids: Array, parts: int, blocks: Array) -> None:
    """`blocks[:] = ids // parts`. NumPy divides faster than a kernel can, but gives up the GIL."""
    if parts & (parts - 1):
        np.floor_divide(ids, parts, out=blocks)
    else:
        _shift_right(ids, parts.bit_length() - 1, blocks)


@kernel
def owned_ids(part: int, parts: int, slots: Array) -> Array:
    result = np.empty(len(slots), np.int64)
    for i, block in enumerate(slots):
        result[i] = block * parts + (part - np.int64(_mix(block) % np.uint64(parts))) % parts
    return result


@kernel
def fill_normal(rows: Array, ids: Array, seed: int, std: float) -> None:
    """Normal values that depend only on seed, id and column, by the Box-Muller transform of a hash."""
    width = rows.shape[1]
    for i, row_id in enumerate(ids):
        counter = _mix(_mix(np.uint64(seed) + _GOLDEN) ^ np.uint64(row_id))
        for j in range(0, width, 2):
            counter += _GOLDEN
            bits = _mix(counter)
            radius = std * math.sqrt(-2.0 * math.log(((bits >> np.uint64(32)) + 0.5) / 2.0**32))
            angle = np.float32((bits & np.uint64(0xFFFFFFFF)) * (2.0 * math.pi / 2.0**32))
            rows[i, j] = radius * math.cos(angle)
            if j + 1 < width:
                rows[i, j + 1] = radius * math.sin(angle)
