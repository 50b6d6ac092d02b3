"""What can be told about a batch from outside, whatever `collate_fn` made it."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch


def walk(nest: Any) -> Iterator[Any]:
    """`nest`, and everything within its mappings, lists, tuples and dataclasses."""
    yield nest
    items: Iterable[Any]
    if isinstance(nest, torch.Tensor):
        return
    if isinstance(nest, Mapping):
        items = nest.values()
    elif isinstance(nest, (list, tuple)):
        # Token ids and names may be many, and hold nothing.
        items = () if nest and isinstance(nest[0], (int, float, str)) and len(nest) > 16 else nest
    elif dataclasses.is_dataclass(nest) and not isinstance(nest, type):
        items = [getattr(nest, field.name, None) for field in dataclasses.fields(nest)]
    else:
        return
    for item in items:
        yield from walk(item)


def storages(nest: Any) -> Iterator[torch.UntypedStorage]:
    """The memory behind the tensors. It is the same object for all views, and lives as long as any."""
    for item in walk(nest):
        if isinstance(item, torch.Tensor):
            try:
                yield item.untyped_storage()
            except RuntimeError:  # sparse tensors have none, nor do those within vmap
                continue


def could_hold(batch: Any, samples: int) -> bool:
    """False if no part of the batch has a row, or an equal number of rows, for each of that many samples."""
    if batch is None:
        return False
    parts = list(walk(batch))
    shapes = [part.shape for part in parts if _is_array(part)]
    # A few arrays side by side are the batch's fields, as in (inputs, targets), and not its samples.
    if isinstance(batch, (list, tuple)) and 0 < len(batch) <= 3 and all(map(_is_array, batch)):
        parts = parts[1:]
    lengths = [shape[0] for shape in shapes]
    if samples in (len(part) for part in parts if isinstance(part, (list, tuple))):
        return True
    if not lengths:  # nothing to go by, unless it is a plain list of samples
        return not isinstance(batch, list)
    second_axes = {shape[1] if len(shape) > 1 else None for shape in shapes}
    return any(length and length % samples == 0 for length in lengths) or second_axes == {samples}


def _is_array(part: Any) -> bool:
    is_regular = isinstance(part, np.ndarray) or (isinstance(part, torch.Tensor) and not part.is_nested)
    return is_regular and part.ndim > 0
