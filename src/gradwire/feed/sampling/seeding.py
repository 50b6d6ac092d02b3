"""The three global generators that augmentation draws from: torch's, NumPy's and Python's."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

_WATCHED_SAMPLES = 256
_IDLE_KEY = 0x5DEECE66D2545F49


class _Generator(NamedTuple):
    seed: Callable[[int], None]
    draw: Callable[[], float]

    def moved_from(self, key: int) -> bool:
        drawn = self.draw()
        self.seed(key)
        return drawn != self.draw()


# torch and NumPy seed the same algorithm in the same way, and from 32 bits: each gets its own half of a key.
_LOW_HALF = 0xFFFFFFFF
_COSTLY = (
    _Generator(lambda key: np.random.seed(key >> 32), np.random.random),
    _Generator(random.seed, random.random),
)


def seed_generators(key: int) -> None:
    """Seeds all three from a 64-bit key. CUDA's generators are left alone."""
    torch.default_generator.manual_seed(key & _LOW_HALF)
    for generator in _COSTLY:
        generator.seed(key)


@contextmanager
def generators_preserved() -> Iterator[None]:
    of_torch, of_numpy = torch.default_generator.get_state(), np.random.get_state(legacy=False)
    of_python = random.getstate()
    try:
        yield
    finally:
        torch.default_generator.set_state(of_torch)
        np.random.set_state(of_numpy)
        random.setstate(of_python)


class SampleSeeder:
    """Gives the samples that `seed_generators` before each would, at less cost.

    Seeding NumPy and Python takes longer than loading a cheap sample. So a generator that the first samples
    leave untouched is only checked, once per batch. If it has moved after all, that batch is loaded again,
    and the generator is seeded from then on.
    """

    def __init__(self) -> None:
        self._unused = list(_COSTLY)
        self._watched = 0

    def load(self, get: Callable[[int], Any], indices: list[int], keys: list[int]) -> list[Any]:
        if self._unused and self._watched < _WATCHED_SAMPLES:
            return [self._load_watched(get, index, key) for index, key in zip(indices, keys, strict=True)]
        for generator in self._unused:
            generator.seed(_IDLE_KEY)
        try:
            samples = self._load_trusted(get, indices, keys)
        except Exception:
            if not self._notice_use(_IDLE_KEY):
                raise
        else:
            if not self._notice_use(_IDLE_KEY):
                return samples
        return self.load(get, indices, keys)

    def _load_watched(self, get: Callable[[int], Any], index: int, key: int) -> Any:
        seed_generators(key)
        sample = get(index)
        self._watched += 1
        self._notice_use(key)
        return sample

    def _load_trusted(self, get: Callable[[int], Any], indices: list[int], keys: list[int]) -> list[Any]:
        # Always torch: it is cheap, and `torch.initial_seed()` reads its seed without moving it.
        seed_torch = torch.default_generator.manual_seed
        seeds = [generator.seed for generator in _COSTLY if generator not in self._unused]
        samples = []
        for index, key in zip(indices, keys, strict=True):
            seed_torch(key & _LOW_HALF)
            for seed in seeds:
                seed(key)
            samples.append(get(index))
        return samples

    def _notice_use(self, key: int) -> bool:
        before = len(self._unused)
        self._unused = [generator for generator in self._unused if not generator.moved_from(key)]
        return len(self._unused) < before
