"""Makes the batch that a task names. Workers and feeders run this same code, and so get the same batches."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import StackDataset, Subset, TensorDataset, default_collate

from gradwire.errors import UsageError
from gradwire.feed.batch.collate import collate
from gradwire.feed.batch.current_sample import NO_SAMPLE, SAMPLE, CurrentSample
from gradwire.feed.batch.empty import empty_batch
from gradwire.feed.errors import FAILURES, DatasetError, blame
from gradwire.feed.sampling.order import MAX_SIZE, derive, hashed
from gradwire.feed.sampling.plan import Task
from gradwire.feed.sampling.seeding import SampleSeeder, seed_generators
from gradwire.feed.sources.base import OrderedDataset, indices_of
from gradwire.feed.sources.dataset import build_dataset, epoch_setters, fingerprint_of

Collate = Callable[[Any], Any]

# Keep the keys for different purposes apart. Building the source has -2.
_SAMPLES, _BATCHES, _EPOCHS = -3, -4, -5


class BatchMaker:
    """Builds the source, then makes batches of it. Both overwrite the global random state.

    Every failure of the user's code is raised as `DatasetError`.
    """

    def __init__(self, source: Any, collate_fn: Collate | None) -> None:
        self._collate = collate_fn or default_collate
        self._current = CurrentSample().slots
        self._seeder = SampleSeeder()
        self._told: tuple[int, int] | None = None  # the seed and the epoch
        try:
            self._dataset = build_dataset(source)
            self.size = len(self._dataset)
            self.fingerprint = fingerprint_of(self._dataset)
            self._epoch_setters = epoch_setters(self._dataset)
            if self.size > MAX_SIZE:
                raise UsageError(f"{self.size} samples are over the limit of 2**62")
        except FAILURES as error:
            raise blame("building the source", error) from None
        self._ordered = self._dataset if isinstance(self._dataset, OrderedDataset) else None
        self._loads_in_bulk = _loads_in_bulk(self._dataset)
        self._columns = _columns(self._dataset) if self._collate is default_collate else None

    def report_to(self, current: CurrentSample) -> None:
        self._current = current.slots

    @property
    def takes_epoch(self) -> bool:
        return bool(self._epoch_setters)

    def tell_epoch(self, seed: int, epoch: int) -> None:
        """Calls the dataset's `set_epoch`, seeded so that what it draws is the same in every copy."""
        self._told = None
        seed_generators(derive(seed, epoch, _EPOCHS))
        try:
            for set_epoch in self._epoch_setters:
                set_epoch(epoch)
            if (size := len(self._dataset)) != self.size:
                raise UsageError(f"the length went from {self.size} to {size}, but a feed's must not change")
        except FAILURES as error:
            raise blame(f"set_epoch({epoch})", error) from None
        self._told = seed, epoch

    def make(self, task: Task, *, suspect: bool = False, defer: bool = False) -> Any:
        """`suspect` says that the task may have killed a feeder, so that each sample should be reported.

        With `defer`, the batch is fit only for `codec.encode`.
        """
        # A feeder's copy serves many feeds, and one that sets no epoch must not get another's.
        wanted = (task.seed, task.epoch if task.tells_epoch else 0)
        if (task.tells_epoch or self._told) and self._epoch_setters and self._told != wanted:
            self.tell_epoch(*wanted)
        if task.start == task.stop:
            return self._make_empty(task)
        indices = self._indices(task)
        if self._columns is not None:
            rows = torch.tensor(indices)
            return [column.index_select(0, rows) for column in self._columns]
        if suspect and self._loads_in_bulk:
            self._load_singly(indices)
        key = derive(task.seed, task.epoch, _BATCHES, task.start)
        samples = None
        if self._ordered is not None and not self._ordered.is_random and not suspect:
            with suppress(*FAILURES):  # loading them one by one will tell which is to blame
                samples = self._ordered.load(indices.tolist())
        return self._collated(samples or self._load(task, indices, key), indices, key, defer)

    def _make_empty(self, task: Task) -> Any:
        index = self._indices(task._replace(stop=task.start + 1))
        pair = index.repeat(2)
        one = self._load(task, index, 0)
        try:
            two = [*copy.deepcopy(one), *copy.deepcopy(one)] if not self._loads_in_bulk else None
        except FAILURES:
            two = None
        two = two or self._load(task, pair, 0)
        batches = self._collated(one, index, 0), self._collated(two, pair, 0)
        try:
            return empty_batch(*batches)
        except FAILURES as error:
            raise blame("making an empty share (drop_last=True avoids them)", error) from None

    def _indices(self, task: Task) -> NDArray[np.int64]:
        if task.indices is None:
            return indices_of(self._dataset, task)
        if self._ordered is not None and not self._ordered.takes_samplers:
            raise DatasetError("Shards and a Mix choose their own order, and so take no sampler")
        return np.frombuffer(task.indices, "<i8").astype(np.int64)

    def _load(self, task: Task, indices: NDArray[np.int64], batch_key: int) -> Any:
        dataset, current = self._dataset, self._current
        if self._loads_in_bulk:
            seed_generators(batch_key)
            try:
                return dataset.__getitems__(indices.tolist())
            except FAILURES as error:
                self._load_singly(indices)
                raise blame(f"__getitems__ of {_listed(indices)}", error) from None
        # A sample that comes twice in an epoch is to be augmented in two ways.
        repeats = task.indices is not None or (self._ordered is not None and self._ordered.repeats)
        names = np.arange(task.start, task.start + len(indices)) if repeats else indices
        keys = hashed(names, derive(task.seed, task.epoch, _SAMPLES))

        def get(index: int) -> Any:
            current[SAMPLE] = index
            return dataset[index]

        try:
            return self._seeder.load(get, indices.tolist(), keys.tolist())
        except FAILURES as error:
            index = current[SAMPLE]
            place = f" ({dataset.describe(index)})" if self._ordered is not None else ""
            raise blame(f"loading sample {index}{place}", error, index) from None
        finally:
            current[SAMPLE] = NO_SAMPLE

    def _load_singly(self, indices: NDArray[np.int64]) -> None:
        """Finds the sample that makes `__getitems__` fail, if there is one."""
        try:
            for index in indices.tolist():
                self._current[SAMPLE] = index
                self._dataset.__getitems__([index])
        except FAILURES as error:
            raise blame(f"loading sample {index}", error, index) from None
        finally:
            self._current[SAMPLE] = NO_SAMPLE

    def _collated(self, samples: Any, indices: NDArray[np.int64], key: int, defer: bool = False) -> Any:
        # After __getitems__, the generators are already in a state that depends on the batch alone.
        if self._collate is not default_collate and not self._loads_in_bulk:
            seed_generators(key)
        try:
            return (
                collate(samples, defer=defer) if self._collate is default_collate else self._collate(samples)
            )
        except FAILURES as error:
            raise blame(f"collating {_listed(indices)}", error) from None


def _loads_in_bulk(dataset: Any) -> bool:
    """Whether `__getitems__` does more than loop, as in torch's wrappers: those we seed by sample."""
    method = getattr(type(dataset), "__getitems__", None)
    if method is Subset.__getitems__:
        return _loads_in_bulk(dataset.dataset)
    if method is StackDataset.__getitems__:
        parts = dataset.datasets
        return any(map(_loads_in_bulk, parts.values() if isinstance(parts, dict) else parts))
    return callable(getattr(dataset, "__getitems__", None))


def _columns(dataset: Any) -> tuple[torch.Tensor, ...] | None:
    """The tensors of a plain TensorDataset, whose rows can be gathered at once to the same effect."""
    if type(dataset) is not TensorDataset:
        return None
    plain = all(
        type(column) is torch.Tensor and column.is_cpu and column.layout == torch.strided
        for column in dataset.tensors
    )
    return dataset.tensors if plain else None


def _listed(indices: NDArray[np.int64]) -> str:
    shown = ", ".join(map(str, indices[:16].tolist()))
    return f"samples {shown}" + (f" and {len(indices) - 16} more" if len(indices) > 16 else "")
