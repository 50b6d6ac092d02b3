"""Several sources as one, blended by weight."""

import math
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradwire.errors import UsageError
from gradwire.feed.sampling.blend import blend, quotas
from gradwire.feed.sampling.order import derive
from gradwire.feed.sampling.plan import Task
from gradwire.feed.sources.base import OrderedDataset, Source, digest, indices_of
from gradwire.feed.sources.dataset import build_dataset, check_source, fingerprint_of


class Mix(Source):
    """A source for `gw.Feed` in which each of `sources` has a share of the samples, as its weight says.

    An epoch has `samples` samples: unless given, as many as the sources that have a weight hold together.
    Each source goes through all of its own before it repeats one, and carries on from epoch to epoch.
    """

    def __init__(
        self, sources: Iterable[Any], weights: Iterable[float], *, samples: int | None = None
    ) -> None:
        if not isinstance(sources, (list, tuple)) or not sources:
            raise UsageError(f"gw.feed.Mix needs a list of sources, not a {type(sources).__name__} like this")
        for source in sources:
            check_source(source)
        self._sources = list(sources)
        try:
            self._weights = [float(weight) for weight in weights]
        except (TypeError, ValueError):
            self._weights = []
        is_valid = any(self._weights) and all(0 <= weight < math.inf for weight in self._weights)
        if not is_valid or len(self._weights) != len(self._sources):
            raise UsageError(
                f"gw.feed.Mix needs a weight of 0 or more for each of its {len(self._sources)} sources, "
                f"and not all 0, but got {weights!r}"
            )
        if samples is not None and not (isinstance(samples, numbers.Integral) and samples > 0):
            raise UsageError(f"gw.feed.Mix needs a positive integer as samples, not {samples!r}")
        self._samples = None if samples is None else int(samples)

    def __dataset__(self) -> "MixedDataset":
        pairs = zip(self._sources, self._weights, strict=True)
        parts = [build_dataset(source) if weight else () for source, weight in pairs]
        return MixedDataset(parts, self._weights, self._samples)


class MixedDataset(OrderedDataset):
    """Sample `i` of source `s` has the index `i * sources + s`."""

    repeats = True
    takes_samplers = False

    def __init__(self, parts: list[Any], weights: list[float], samples: int | None) -> None:
        self.parts = parts
        self._lengths = [len(part) for part in parts]
        self._size = samples or sum(self._lengths)
        self._quotas = quotas(weights, self._size)
        for number, weight in enumerate(weights):
            if weight and not self._lengths[number]:
                raise UsageError(f"source {number} of the Mix has no samples; give it a weight of 0")
            if weight and not self._quotas[number]:
                raise UsageError(
                    f"the weight {weight:g} gives source {number} of the Mix none of an epoch's {self._size} "
                    "samples; raise the weight, or samples="
                )
        used = [part for part, weight in zip(parts, weights, strict=True) if weight]
        self.is_random = any(not isinstance(part, OrderedDataset) or part.is_random for part in used)
        self.fingerprint = digest(self._quotas, self._lengths, [fingerprint_of(part) for part in parts])

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> Any:
        inner, number = divmod(index, len(self.parts))
        return self.parts[number][inner]

    def describe(self, index: int) -> str:
        inner, number = divmod(index, len(self.parts))
        part = self.parts[number]
        return f"{part.describe(inner) if isinstance(part, OrderedDataset) else inner}, in source {number}"

    def indices(self, task: Task) -> NDArray[np.int64]:
        indices = np.empty(task.stop - task.start, np.int64)
        for number, draws, places in blend(self._quotas, task.start, task.stop):
            earlier = task.epoch * self._quotas[number]
            inner = self._drawn(number, task, earlier + draws.start, earlier + draws.stop)
            indices[places] = inner * len(self.parts) + number
        return indices

    def _drawn(self, number: int, task: Task, start: int, stop: int) -> NDArray[np.int64]:
        """Positions `start:stop` of a source's own epochs, laid end to end."""
        length, seed, runs = self._lengths[number], derive(task.seed, number), []
        while start < stop:
            epoch, first = divmod(start, length)
            last = min(length, first + stop - start)
            runs.append(indices_of(self.parts[number], Task(seed, task.shuffle, epoch, first, last)))
            start += last - first
        return np.concatenate(runs)
