"""Sources that can only be read from the start, one file at a time."""

import bisect
import itertools
import operator
import os
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradwire.errors import UsageError
from gradwire.feed.sampling.order import derive, shuffled
from gradwire.feed.sampling.plan import Task
from gradwire.feed.sampling.seeding import generators_preserved, seed_generators
from gradwire.feed.sources.base import OrderedDataset, Source

Read = Callable[[Any], Iterable[Any]]
Transform = Callable[[Any], Any]

# Workers drift apart by their prefetch, so a feeder goes back and forth over a shard's edge.
_SHARDS_KEPT = 3


class Shards(Source):
    """A source for `gw.Feed`: `read(shard)` yields a shard's records, and `transform(record)` makes a sample.

    `read` must yield the same records each time. Every feeder runs it on every shard, whereas `transform`
    runs once per sample, so the costly work belongs there. `lengths`, the number of records in each shard,
    saves a counting pass at the start.
    """

    def __init__(
        self,
        shards: Iterable[Any],
        read: Read,
        *,
        transform: Transform | None = None,
        lengths: Iterable[int] | None = None,
    ) -> None:
        # These have no order, or one that differs between hosts.
        if isinstance(shards, (str, bytes, os.PathLike, set, frozenset, Iterator)):
            raise UsageError(
                f"shards must be a list, not a {type(shards).__name__}: pass sorted(folder.glob(pattern))"
            )
        if not callable(read):
            raise UsageError(f"read must be a function that yields a shard's records, not {read!r}")
        self._shards = list(shards)
        self._read = read
        self._transform = transform
        self._lengths = None if lengths is None else [operator.index(length) for length in lengths]
        if self._lengths is not None and (
            len(self._lengths) != len(self._shards) or min(self._lengths, default=0) < 0
        ):
            raise UsageError(f"lengths must hold one count for each of the {len(self._shards)} shards")

    def __dataset__(self) -> "ShardedDataset":
        return ShardedDataset(self._shards, self._read, self._transform, self._lengths)


class ShardedDataset(OrderedDataset):
    """Shards as a map-style dataset, in an order that visits one shard after the other.

    A sample's index counts records through the shards as they were listed.
    """

    takes_samplers = False

    def __init__(
        self, shards: list[Any], read: Read, transform: Transform | None, lengths: list[int] | None
    ) -> None:
        self._shards, self._read_shard, self._transform = shards, read, transform
        self._lengths = lengths or [self._count(number) for number in range(len(shards))]
        self._firsts = [0, *itertools.accumulate(self._lengths)]
        self._kept: OrderedDict[int, list[Any]] = OrderedDict()
        self._tour: tuple[tuple[int, int], list[int], list[int]] | None = None

    @property
    def lengths(self) -> list[int]:
        return self._lengths

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: int) -> Any:
        number, offset = self._locate(index)
        record = self._records(number)[offset]
        return record if self._transform is None else self._transform(record)

    def describe(self, index: int) -> str:
        number, offset = self._locate(index)
        return f"record {offset} of shard {self._shards[number]!r}"

    def indices(self, task: Task) -> NDArray[np.int64]:
        """Shuffles the shards, and the records within each."""
        if not task.shuffle:
            return np.arange(task.start, task.stop)
        numbers, starts = self._tour_of(task.seed, task.epoch)
        parts = []
        position = task.start
        while position < task.stop:
            visit = bisect.bisect_right(starts, position) - 1
            number, first, stop = numbers[visit], starts[visit], min(task.stop, starts[visit + 1])
            key = derive(task.seed, number)
            offsets = shuffled(self._lengths[number], key, task.epoch, position - first, stop - first)
            parts.append(offsets + self._firsts[number])
            position = stop
        return np.concatenate(parts)

    def _tour_of(self, seed: int, epoch: int) -> tuple[list[int], list[int]]:
        if self._tour is None or self._tour[0] != (seed, epoch):
            count = len(self._lengths)
            numbers = shuffled(count, seed, epoch, 0, count).tolist()
            starts = [0, *itertools.accumulate(self._lengths[number] for number in numbers)]
            self._tour = (seed, epoch), numbers, starts
        return self._tour[1:]

    def _locate(self, index: int) -> tuple[int, int]:
        number = bisect.bisect_right(self._firsts, index) - 1
        return number, index - self._firsts[number]

    def _count(self, number: int) -> int:
        try:
            return sum(1 for _ in self._read(number))
        except Exception as error:
            raise RuntimeError(f"cannot read shard {self._shards[number]!r}: {error!r}") from error

    def _read(self, number: int) -> Iterable[Any]:
        seed_generators(derive(number))
        return self._read_shard(self._shards[number])

    def _records(self, number: int) -> list[Any]:
        if number not in self._kept:
            if len(self._kept) == _SHARDS_KEPT:
                self._kept.popitem(last=False)
            expected = self._lengths[number]
            # Which sample causes the read depends on the number of feeders, so that sample must not notice.
            with generators_preserved():
                records = list(itertools.islice(self._read(number), expected + 1))
            if len(records) != expected:
                found = "more" if len(records) > expected else len(records)
                raise ValueError(
                    f"the shard should hold {expected} records, but holds {found}; "
                    "correct `lengths`, and do not change shards during a job"
                )
            self._kept[number] = records
        self._kept.move_to_end(number)
        return self._kept[number]
