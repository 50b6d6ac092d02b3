"""The batch of no samples, for a worker whose share of a short global batch is nothing."""

from typing import Any

import numpy as np
import torch

from gradwire.feed.batch.containers import map_attributes, map_items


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
    if isinstance(one, (list, tuple)) and len(one) != len(two):
        return type(one)([])
    if type(one) is int:
        return 2 * one - two
    emptied = map_items(empty_batch, one, two)
    attributes = getattr(one, "__dict__", {})
    if emptied is one and any(isinstance(value, (torch.Tensor, np.ndarray)) for value in attributes.values()):
        return map_attributes(empty_batch, list(attributes), one, two)
    return emptied


def _shrunk(one: tuple[int, ...], two: tuple[int, ...]) -> tuple[int, ...]:
    if len(one) + 1 == len(two):  # a collate_fn that squeezes
        return (0, *one)
    return tuple(max(0, 2 * a - b) for a, b in zip(one, two, strict=True))
