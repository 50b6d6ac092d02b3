"""The order of an epoch over data that lies in blocks, of which only so many can be at hand at a time.

Data that fits one window gets the full shuffle that it would get from memory. Otherwise the blocks are
shuffled and cut into windows of equal size, and the samples are shuffled within each window.
Saved cursors point into this order, so it must never change.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradwire.feed.sampling.order import derive, shuffled
from gradwire.feed.sampling.plan import Task


class _Tour(NamedTuple):
    blocks: NDArray[np.int64]  # in the order visited
    starts: NDArray[np.int64]  # the position at which each visit starts, and then the end
    edges: NDArray[np.int64]  # the visit at which each window starts, and then the end
    edge_positions: NDArray[np.int64]


class Windows:
    """Block `b` has `counts[b]` samples in `sizes[b]` bytes. An index counts samples through the blocks."""

    def __init__(self, counts: Sequence[int], sizes: Sequence[int], window_bytes: int) -> None:
        self._counts, self._sizes = np.array(counts, np.int64), np.array(sizes, np.int64)
        self._firsts = _running_total(self._counts)
        self.size, self.nbytes = int(self._firsts[-1]), int(self._sizes.sum())
        self.count = max(1, -(-self.nbytes // window_bytes))
        self._tour = lru_cache(maxsize=4)(self._make_tour)

    def indices(self, task: Task) -> NDArray[np.int64]:
        if not task.shuffle:
            return np.arange(task.start, task.stop)
        if self.count == 1:
            return shuffled(self.size, task.seed, task.epoch, task.start, task.stop)
        tour = self._tour(True, task.seed, task.epoch)
        parts = []
        position = task.start
        while position < task.stop:
            window = _slot(tour.edge_positions, position)
            first, end = tour.edge_positions[window : window + 2].tolist()
            stop, key = min(task.stop, end), derive(task.seed, window)
            parts.append(first + shuffled(end - first, key, task.epoch, position - first, stop - first))
            position = stop
        places = np.concatenate(parts)
        visits = tour.starts.searchsorted(places, "right") - 1
        return self._firsts[tour.blocks[visits]] + places - tour.starts[visits]

    def window_of(self, task: Task) -> int:
        return _slot(self._tour(task.shuffle, task.seed, task.epoch).edge_positions, task.start)

    def blocks_from(self, task: Task) -> list[int]:
        """The blocks of the window in which the task starts, and then those of the next."""
        tour, window = self._tour(task.shuffle, task.seed, task.epoch), self.window_of(task)
        blocks = tour.blocks[tour.edges[window] : tour.edges[min(window + 2, self.count)]].tolist()
        if window + 1 == self.count > 1:
            following = self._tour(task.shuffle, task.seed, task.epoch + 1)
            blocks += following.blocks[: following.edges[1]].tolist()
        return blocks

    def _make_tour(self, shuffle: bool, seed: int, epoch: int) -> _Tour:
        total = len(self._counts)
        blocks = shuffled(total, seed, epoch, 0, total) if shuffle else np.arange(total)
        starts = _running_total(self._counts[blocks])
        cuts = [self.nbytes * window // self.count for window in range(self.count + 1)]
        edges = _running_total(self._sizes[blocks]).searchsorted(cuts)
        return _Tour(blocks, starts, edges, starts[edges])


def _running_total(values: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.concatenate([np.zeros(1, np.int64), values.cumsum()])


def _slot(edges: NDArray[np.int64], value: int) -> int:
    return int(edges.searchsorted(value, "right")) - 1
