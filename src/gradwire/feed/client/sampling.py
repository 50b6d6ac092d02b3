"""A feed's `sampler` or `batch_sampler`, drawn so that each epoch depends on the seed and its number alone.

Every worker draws the whole epoch, from a copy of the sampler. The script's own object never changes, so a
restored feed, or a new worker's, gets what the others got.
"""

import copy
import itertools
import operator
import random
from array import array
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import DistributedSampler

from gradwire.errors import UsageError
from gradwire.feed.client.sampler import Sampler
from gradwire.feed.sampling.order import derive
from gradwire.feed.sampling.plan import Draw
from gradwire.feed.sampling.seeding import generators_preserved, seed_generators

_SAMPLING = -6  # keeps its seeds apart from those of `batch.maker`
_EPOCHS_KEPT = 2
_CONTAINERS = (list, tuple, dict, np.ndarray, torch.Tensor)


class Sampling:
    def __init__(self, sampler: Any, *, gives_batches: bool) -> None:
        self._sampler, self._gives_batches = sampler, gives_batches
        self._name = "batch_sampler" if gives_batches else "sampler"
        self._draws: dict[tuple[int, int], Draw] = {}
        if isinstance(sampler, (Iterator, str, set, frozenset)) or not isinstance(sampler, Iterable):
            raise UsageError(
                f"gw.Feed needs a {self._name} that gives an order each time that it is iterated, "
                f"not a {type(sampler).__name__}"
            )
        for part in _samplers_within(sampler):
            shares = (getattr(part, name, None) for name in ("num_replicas", "num_processes"))
            if isinstance(part, (DistributedSampler, Sampler)) or any(n not in (None, 1) for n in shares):
                raise UsageError(
                    f"gw.Feed cannot take a {type(part).__name__}, which gives one worker's part. "
                    "The feed divides each global batch itself, so it would divide that part again and lose "
                    "the rest. Pass shuffle=True instead, or a sampler over the whole dataset"
                )

    def draw(self, seed: int, epoch: int, size: int) -> Draw:
        """That epoch, over a source of `size` samples. It stays the same until it is forgotten."""
        if (seed, epoch) not in self._draws:
            with generators_preserved():
                draw = self._drawn(seed, epoch, size)
            self._draws = dict([*self._draws.items(), ((seed, epoch), draw)][-_EPOCHS_KEPT:])
        return self._draws[seed, epoch]

    def forget(self, seed: int, epoch: int) -> None:
        """At the start of that epoch, since the script may have changed the sampler's weights by now."""
        self._draws.pop((seed, epoch), None)

    def _drawn(self, seed: int, epoch: int, size: int) -> Draw:
        key = derive(seed, epoch, _SAMPLING)
        seed_generators(key)
        sampler = _copied(self._sampler, key, {})
        for part in _samplers_within(sampler):
            if callable(getattr(part, "set_epoch", None)):
                part.set_epoch(epoch)
        draw = self._iterated(sampler, size)
        if draw == self._draws.get((seed, epoch - 1)):
            self._check_for_own_count(sampler, key, draw, size)
        return draw

    def _check_for_own_count(self, sampler: Any, key: int, draw: Draw, size: int) -> None:
        """A fixed order is fine, but not one that is fixed only because each epoch has a fresh copy."""
        if any(hasattr(part, "set_epoch") for part in _samplers_within(sampler)):
            return
        seed_generators(key)
        if self._iterated(_copied(sampler, key, {}), size) != draw:
            raise UsageError(
                f"the {self._name} changes its order by counting its own epochs, which a feed cannot resume. "
                "Give it a set_epoch(epoch) method, or let it draw from torch's global generator"
            )

    def _iterated(self, sampler: Any, size: int) -> Draw:
        try:
            most = 2 * len(sampler) + 1024 if isinstance(sampler, Sized) else 16 * size + (1 << 20)
        except (TypeError, NotImplementedError):  # a BatchSampler over something of no length
            most = 16 * size + (1 << 20)
        indices, ends = array("q"), array("q")
        items = iter(sampler)
        if self._gives_batches:
            for batch in itertools.islice(items, most):
                self._extend(indices, batch)
                if len(indices) > (ends[-1] if ends else 0):
                    ends.append(len(indices))
        else:
            while len(indices) < most and (some := list(itertools.islice(items, 1 << 16))):
                self._extend(indices, some)
        if next(items, None) is not None:
            raise UsageError(f"the {self._name} does not end, or goes far past its length; give it one epoch")
        drawn = np.array(indices, "<i8")
        if len(outside := drawn[(drawn < 0) | (drawn >= size)]):
            raise UsageError(
                f"the {self._name} gave the index {outside[0]}, but the source has {size} samples"
            )
        content = xxhash.xxh3_64(drawn.data)
        content.update(np.array(ends, "<i8").data)
        return Draw(content.intdigest() >> 1 or 1, drawn, ends if self._gives_batches else None)

    def _extend(self, indices: "array[int]", some: Any) -> None:
        try:
            indices.extend(map(operator.index, some))
        except (TypeError, OverflowError) as error:
            other = "integers as sampler=" if self._gives_batches else "lists as batch_sampler="
            raise UsageError(f"the {self._name} gave {some!r:.60} ({error}); pass one of {other}") from None


def _is_sampler(value: Any) -> bool:
    if isinstance(value, torch.utils.data.Sampler):
        return True
    is_data = isinstance(value, (torch.utils.data.Dataset, type, Iterator)) or hasattr(value, "__getitem__")
    return isinstance(value, Iterable) and hasattr(value, "__dict__") and not is_data


def _samplers_within(value: Any, depth: int = 8) -> Iterator[Any]:
    if depth and _is_sampler(value):
        yield value
        for part in vars(value).values():
            is_group = isinstance(part, (list, tuple)) and part and _is_sampler(part[0])
            for each in part if is_group else [part]:
                yield from _samplers_within(each, depth - 1)


def _copied(value: Any, key: int, copies: dict[int, Any]) -> Any:
    """A copy of all that iterating may change, whose generators are seeded. A dataset within it is shared."""
    if id(value) in copies:
        return copies[id(value)]
    own_key, result = derive(key, len(copies)), value
    if isinstance(value, torch.Generator):
        result = torch.Generator(value.device).manual_seed(own_key)
    elif isinstance(value, np.random.Generator):
        result = np.random.default_rng(own_key)
    elif isinstance(value, (np.random.RandomState, random.Random)):
        result = type(value)(own_key >> 32)
    elif isinstance(value, (np.ndarray, torch.Tensor)):
        result = value.copy() if isinstance(value, np.ndarray) else value.detach().clone()
    elif isinstance(value, dict):
        result = copy.copy(value)
        result.update({name: _copied(item, key, copies) for name, item in value.items()})
    elif type(value) in (list, tuple):
        is_nested = value and (isinstance(value[0], _CONTAINERS) or _is_sampler(value[0]))
        result = type(value)([_copied(item, key, copies) for item in value] if is_nested else value)
    elif _is_sampler(value):
        result = copies[id(value)] = copy.copy(value)
        vars(result).update({name: _copied(item, key, copies) for name, item in vars(value).items()})
    if result is not value:
        copies[id(value)] = result
    return result
