"""The batch of no samples, for a worker whose share of a short global batch is nothing."""

import copy
import dataclasses
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np
import torch


def empty_batch(one: Any, two: Any) -> Any:
    """Extrapolates from the batch of one sample and the batch of that sample twice.

    `collate_fn` cannot be asked, since few take an empty list, and it may put the batch on any axis.
    Whatever grows with the second sample shrinks by as much; the rest stays.
    """
    if isinstance(one, torch.Tensor):
        shape = _shrunk(one.shape, two.shape)
        return one if shape == tuple(one.shape) else one.new_zeros(shape)
    if isinstance(one, np.ndarray):
        shape = _shrunk(one.shape, two.shape)
        return one if shape == one.shape else np.zeros(shape, one.dtype)
    if isinstance(one, Mapping):
        emptied = {key: empty_batch(value, two[key]) for key, value in one.items()}
        if not isinstance(one, MutableMapping):
            return emptied
        result = copy.copy(one)
        result.update(emptied)
        return result
    if isinstance(one, (list, tuple)):
        items = list(map(empty_batch, one, two)) if len(one) == len(two) else []
        return type(one)(*items) if hasattr(one, "_fields") else type(one)(items)
    if dataclasses.is_dataclass(one) or (hasattr(one, "__dict__") and _holds_tensors(vars(one))):
        result = copy.copy(one)
        names = (
            [field.name for field in dataclasses.fields(one)] if dataclasses.is_dataclass(one) else vars(one)
        )
        for name in names:
            object.__setattr__(result, name, empty_batch(getattr(one, name), getattr(two, name)))
        return result
    return 2 * one - two if type(one) is int else one


def _shrunk(one: tuple[int, ...], two: tuple[int, ...]) -> tuple[int, ...]:
    if len(one) + 1 == len(two):  # a collate_fn that squeezes
        return (0, *one)
    return tuple(max(0, 2 * a - b) for a, b in zip(one, two, strict=True))


def _holds_tensors(attributes: dict[str, Any]) -> bool:
    return any(isinstance(value, (torch.Tensor, np.ndarray)) for value in attributes.values())
