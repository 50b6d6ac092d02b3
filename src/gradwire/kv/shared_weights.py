"""Shared memory in which a shard shows weights to the workers on its host, who then copy them only once."""

import threading
from typing import NamedTuple

import numpy as np

from gradwire.kv.arena import ARENA_BYTES
from gradwire.kv.protocol import extent, typed
from gradwire.kv.table.table import Table
from gradwire.wire import SharedMemory

# Before each key's weights, on a cache line of its own, is the count of its completed rounds.
_COUNTER_BYTES = 64


class Exhibit(NamedTuple):
    """A worker's view of one key. The weights are its to read once `rounds` equals its count of pushes."""

    rounds: np.ndarray
    weights: np.ndarray

    @classmethod
    def at(cls, gallery: np.ndarray, offset: int, nbytes: int) -> "Exhibit":
        start = offset + _COUNTER_BYTES
        return cls(gallery[offset : offset + 8].view(np.int64), gallery[start : start + nbytes])


class Gallery:
    """A key moves here when it is first pulled whole. One that is pulled by rows keeps its huge pages."""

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
        exhibit = Exhibit.at(np.frombuffer(self.memory.view, np.uint8), offset, weight.nbytes)
        moved = typed(exhibit.weights, weight.dtype, *weight.shape)
        np.copyto(moved, weight)
        exhibit.rounds[0] = table.rounds
        table.weight, table.shared_rounds = moved, exhibit.rounds
        return offset
