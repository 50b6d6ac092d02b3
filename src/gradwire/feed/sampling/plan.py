"""Which positions of an epoch each worker takes at each step. Pure arithmetic, so workers never confer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple


class Task(NamedTuple):
    """All that it takes to make one batch, anywhere: positions `start:stop` of an epoch's order.

    When `start == stop`, the batch is empty and has the form of the sample at `start`.
    `tells_epoch` says that the dataset's `set_epoch` is to be called first.
    """

    seed: int
    shuffle: bool
    epoch: int
    start: int
    stop: int
    tells_epoch: bool = False


@dataclass(frozen=True)
class EpochPlan:
    """One worker's part in the epochs of a source of `size` samples."""

    size: int
    global_batch_size: int
    drop_last: bool = False
    shuffle: bool = False
    seed: int = 0
    rank: int = 0
    workers: int = 1
    pads: bool = False
    tells_epoch: bool = False

    @property
    def steps(self) -> int:
        full, rest = divmod(self.size, self.global_batch_size)
        return full + bool(rest and not self.drop_last)

    def samples_at(self, position: int) -> int:
        """The size of the global batch that starts at `position`; 0 at the end of the epoch."""
        count = min(self.global_batch_size, self.size - position)
        return 0 if self.drop_last and count < self.global_batch_size else count

    def share_at(self, position: int) -> range:
        """Our part of that global batch. Shares follow each other by rank, and differ by one at most."""
        each, extra = divmod(self.samples_at(position), self.workers)
        start = position + self.rank * each + min(self.rank, extra)
        return range(start, start + each + (self.rank < extra))

    def task_at(self, epoch: int, position: int) -> Task:
        """An empty share takes its form, or its padding, from the global batch's first sample."""
        share = self.share_at(position) or range(position, position + self.pads)
        return Task(self.seed, self.shuffle, epoch, share.start, share.stop, self.tells_epoch)

    def tasks_from(self, epoch: int, position: int) -> Iterator[Task]:
        while count := self.samples_at(position):
            yield self.task_at(epoch, position)
            position += count
