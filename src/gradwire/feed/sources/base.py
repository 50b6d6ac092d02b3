"""What gradwire's own sources have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from gradwire.feed.sampling.order import shuffled
from gradwire.feed.sampling.plan import Task


class Source(ABC):
    """What a script builds: a description, which is cheap to make and to pickle, and touches no data."""

    @abstractmethod
    def __dataset__(self) -> "OrderedDataset":
        """Called where batches are made. May run the user's code, and overwrite the global random state."""


class OrderedDataset(ABC):
    """A map-style dataset that chooses the order of its own epochs."""

    fingerprint = 0  # of all that a position's meaning depends on, or 0 if that cannot be told
    is_random = True  # loading a sample may draw from the global generators
    repeats = False  # an index may come twice in an epoch
    takes_samplers = True  # any sample is as cheap to reach as the next one
    parts: Sequence[Any] = ()  # the datasets within it that are to hear of each epoch

    @abstractmethod
    def __len__(self) -> int:
        """The samples in an epoch."""

    @abstractmethod
    def __getitem__(self, index: int) -> Any: ...

    @abstractmethod
    def indices(self, task: Task) -> NDArray[np.int64]:
        """The samples at the task's positions, of which there is at least one. They are about to be read."""

    @abstractmethod
    def describe(self, index: int) -> str:
        """Where a user finds that sample. Never raises."""

    def load(self, indices: list[int]) -> list[Any]:
        """Many samples at once, for a dataset that is not random."""
        return [self[index] for index in indices]


def indices_of(dataset: Any, task: Task) -> NDArray[np.int64]:
    if isinstance(dataset, OrderedDataset):
        return dataset.indices(task)
    if not task.shuffle:
        return np.arange(task.start, task.stop)
    return shuffled(len(dataset), task.seed, task.epoch, task.start, task.stop)


def digest(*parts: object) -> int:
    """A number from 1 to 2**63 for nests of strings and integers. Feed states hold these."""
    return xxhash.xxh3_64_intdigest(ascii(parts).encode()) >> 1 or 1
