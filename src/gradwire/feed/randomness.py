"""The three global generators that augmentation draws from: torch's, NumPy's and Python's."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_generators(key: int) -> None:
    """Seeds all three from a 64-bit key. This runs once per sample, so it leaves CUDA's generators alone."""
    # torch and NumPy seed the same algorithm in the same way, and from 32 bits: each gets its own half.
    torch.default_generator.manual_seed(key & 0xFFFFFFFF)
    np.random.seed(key >> 32)
    random.seed(key)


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
