"""The memory that a shard and the workers on its host both map: values in flight, and weights."""

import threading
from typing import NamedTuple

import numpy as np

from gradwire.kv.protocol import extent, typed
from gradwire.kv.table.table import Table
from gradwire.wire import SharedMemory

# Address space, not memory: only the most that was ever in flight at once gets pages.
ARENA_BYTES = 2 << 30
# Before each key's weights, on a cache line of its own, is the count of its completed rounds.
_COUNTER_BYTES = 64


class Arena:
    """Room for one connection's values in flight. Fresh pages would cost more than the copy.

    So it hands out the lowest offset that fits, and the same few pages stay in use.
    """

    def __init__(self, nbytes: int) -> None:
        self._nbytes = nbytes
        self._taken: dict[int, int] = {}

    @property
    def is_empty(self) -> bool:
        return not self._taken

    def allocate(self, nbytes: int) -> int | None:
        offset = 0
        for start in sorted(self._taken):
            if start - offset >= nbytes:
                break
            offset = start + self._taken[start]
        if offset + nbytes > self._nbytes:
            return None
        self._taken[offset] = nbytes
        return offset

    def free(self, offset: int) -> None:
        del self._taken[offset]


class WeightsView(NamedTuple):
    """A worker's view of one key. The weights are its to read once `rounds` equals its count of pushes."""

    rounds: np.ndarray
    weights: np.ndarray

    @classmethod
    def at(cls, memory: np.ndarray, offset: int, nbytes: int) -> "WeightsView":
        start = offset + _COUNTER_BYTES
        return cls(memory[offset : offset + 8].view(np.int64), memory[start : start + nbytes])


class SharedWeights:
    """Weights that the workers on a shard's host read in place, and so copy only once.

    A key moves here when it is first pulled whole. One that is pulled by rows keeps its huge pages.
    """

    def __init__(self) -> None:
        self.memory = SharedMemory.create(ARENA_BYTES, "kv-weights")
        self._used_bytes = 0
        self._lock = threading.Lock()
        self._offsets: dict[Table, int | None] = {}

    def offset_of(self, table: Table) -> int | None:
        """None if there is no room. Nobody may be writing to the table."""
        with self._lock:
            if table not in self._offsets:
                self._offsets[table] = self._move(table)
            return self._offsets[table]

    def _move(self, table: Table) -> int | None:
        weight, offset = table.weight, self._used_bytes
        end = offset + _COUNTER_BYTES + extent([weight.nbytes])
        if end > self.memory.nbytes:
            return None
        self._used_bytes = end
        view = WeightsView.at(np.frombuffer(self.memory.view, np.uint8), offset, weight.nbytes)
        moved = typed(view.weights, weight.dtype, *weight.shape)
        np.copyto(moved, weight)
        view.rounds[0] = table.rounds
        table.weight, table.shared_rounds = moved, view.rounds
        return offset
