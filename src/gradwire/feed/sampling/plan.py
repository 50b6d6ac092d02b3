"""Which positions of an epoch each worker takes at each step. Pure arithmetic, so workers never confer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple


class Task(NamedTuple):
    """All that it takes to make one batch, anywhere: positions `start:stop` of an epoch's order.

    When `start == stop`, the batch is empty and has the form of the sample at `start`.
    """

    seed: int
    shuffle: bool
    epoch: int
    start: int
    stop: int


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

    @property
    def steps(self) -> int:
        full, rest = divmod(self.size, self.global_batch_size)
        return full + bool(rest and not self.drop_last)

    def samples_at(self, position: int) -> int:
        """The size of the global batch that starts at `position`; 0 at the end of the epoch."""
        count = min(self.global_batch_size, self.size - position)
        return 0 if self.drop_last and count < self.global_batch_size else count

    def task_at(self, epoch: int, position: int) -> Task:
        """Our share of that global batch. Shares follow each other by rank, and differ by one at most."""
        each, extra = divmod(self.samples_at(position), self.workers)
        count = each + (self.rank < extra)
        start = position + self.rank * each + min(self.rank, extra) if count else position
        return Task(self.seed, self.shuffle, epoch, start, start + count)

    def tasks_from(self, epoch: int, position: int) -> Iterator[Task]:
        while count := self.samples_at(position):
            yield self.task_at(epoch, position)
            position += count
