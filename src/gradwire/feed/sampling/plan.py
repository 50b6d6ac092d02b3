"""Which positions of an epoch each worker takes at each step. Pure arithmetic, so workers never confer."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Task(NamedTuple):
    """All that it takes to make one batch, anywhere: positions `start:stop` of an epoch's order.

    When `start == stop`, the batch is empty and has the form of the sample at `start`.
    `tells_epoch` says that the dataset's `set_epoch` is to be called first. If a sampler has chosen the
    order, `indices` holds the samples at those positions, as little-endian integers of eight bytes.
    """

    seed: int
    shuffle: bool
    epoch: int
    start: int
    stop: int
    tells_epoch: bool = False
    indices: bytes | None = None


@dataclass(frozen=True)
class Draw:
    """One epoch of a sampler."""

    digest: int
    indices: NDArray[np.int64] = field(compare=False)
    ends: Sequence[int] | None = field(compare=False)  # of each global batch, from a batch sampler


@dataclass(frozen=True)
class EpochPlan:
    """One worker's part in epochs of `size` samples. With a `draw`, that holds for one epoch only."""

    size: int
    global_batch_size: int
    drop_last: bool = False
    shuffle: bool = False
    seed: int = 0
    rank: int = 0
    workers: int = 1
    pads: bool = False
    tells_epoch: bool = False
    draw: Draw | None = None

    @property
    def order(self) -> int:
        """Tells a sampler's order from any other. 0 for the feed's own."""
        return self.draw.digest if self.draw else 0

    @property
    def steps(self) -> int:
        if self.draw and self.draw.ends is not None:
            return len(self.draw.ends)
        full, rest = divmod(self.size, self.global_batch_size)
        return full + bool(rest and not self.drop_last)

    def samples_at(self, position: int) -> int:
        """The size of the global batch that starts at `position`; 0 at the end of the epoch."""
        if self.draw and (ends := self.draw.ends) is not None:
            return ends[bisect.bisect_right(ends, position)] - position if position < self.size else 0
        count = min(self.global_batch_size, self.size - position)
        return 0 if self.drop_last and count < self.global_batch_size else count

    def position_after(self, steps: int) -> int:
        if steps and self.draw and self.draw.ends is not None:
            return self.draw.ends[steps - 1]
        return min(steps * self.global_batch_size, self.size)

    def share_at(self, position: int) -> range:
        """Our part of that global batch. Shares follow each other by rank, and differ by one at most."""
        each, extra = divmod(self.samples_at(position), self.workers)
        start = position + self.rank * each + min(self.rank, extra)
        return range(start, start + each + (self.rank < extra))

    def task_at(self, epoch: int, position: int) -> Task:
        """An empty share takes its form, or its padding, from the global batch's first sample."""
        share = self.share_at(position) or range(position, position + self.pads)
        indices = self.draw.indices[share.start :][: len(share) or 1].tobytes() if self.draw else None
        return Task(self.seed, self.shuffle, epoch, share.start, share.stop, self.tells_epoch, indices)

    def tasks_from(self, epoch: int, position: int) -> Iterator[Task]:
        while count := self.samples_at(position):
            yield self.task_at(epoch, position)
            position += count
