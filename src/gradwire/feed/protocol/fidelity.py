"""Finds sources that pickle without complaint, into something that gives other samples."""

import io
import sys
from collections.abc import Mapping
from types import FunctionType
from typing import Any

import numpy as np
import torch

from gradwire.feed.errors import FAILURES
from gradwire.feed.sampling.seeding import generators_preserved, seed_generators

_TRUSTED_PACKAGES = {"gradwire", "torch", "numpy", "pandas", "pyarrow", "datasets", *sys.stdlib_module_names}
_TRIES = 8


def is_open_file(value: Any) -> bool:
    """cloudpickle would send a text file's contents in its place, where offsets mean something else."""
    in_memory = isinstance(value, (io.StringIO, io.BytesIO))
    return isinstance(value, io.IOBase) and not in_memory and value not in (sys.stdout, sys.stderr)


def may_lose_state(kind: type) -> bool:
    """Whether objects of this class choose for themselves what a pickle gets of them."""
    if kind is not np.ndarray and issubclass(kind, np.ndarray) and not _is_trusted(kind):
        return True  # NumPy leaves out a subclass's attributes
    methods = (getattr(kind, name, None) for name in ("__getstate__", "__reduce__", "__reduce_ex__"))
    return any(isinstance(method, FunctionType) and not _is_trusted(method) for method in methods)


def differing_sample(dataset: Any, copy: Any) -> int | None:
    """An index, of the few that are tried, at which the copy differs from a dataset that repeats itself."""

    def load(source: Any, index: int) -> Any:
        seed_generators(index)
        return source[index]

    size = len(dataset)
    with generators_preserved():
        for index in sorted({0, size // 2, size - 1}) if size else ():
            try:
                own = load(dataset, index)
                if _differ(own, load(copy, index)):
                    is_steady = not any(_differ(own, load(dataset, index)) for _ in range(_TRIES))
                    return index if is_steady else None
            except FAILURES:  # the data may be on the feeders' hosts only; if not, they will report it
                return None
    return None


def _is_trusted(code: type | FunctionType) -> bool:
    return (code.__module__ or "").partition(".")[0] in _TRUSTED_PACKAGES


def _differ(one: Any, other: Any) -> bool:
    """Objects that we cannot compare count as equal."""
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() != other.keys() or any(_differ(one[key], other[key]) for key in one)
    if isinstance(one, (list, tuple)) and isinstance(other, (list, tuple)):
        return len(one) != len(other) or any(map(_differ, one, other))
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        return one.shape != other.shape or not one.allclose(other, rtol=0, atol=0, equal_nan=True)
    if one is None or isinstance(one, (np.ndarray, np.generic, int, float, str, bytes)):
        try:
            np.testing.assert_equal(one, other)
        except AssertionError:
            return True
    return False
