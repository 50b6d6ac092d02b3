"""Keeps `torch.compile` out of collectives."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")


def eager(function: Callable[P, T]) -> Callable[P, T]:
    """Makes a call a graph break. `torch.compiler.disable` would import the compiler, and slow every call."""
    is_tracing = torch.compiler.is_dynamo_compiling

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if is_tracing():
            return torch.compiler.disable(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return call
