"""Which elements of a DTensor a worker holds, and filling them from slices that were cut another way.

Nothing here communicates, and nothing imports `torch.distributed.tensor` before the script has.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, product
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import numpy as np
import torch
from torch import Tensor

from gradwire.errors import UsageError

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_PACKAGE = "torch.distributed.tensor"

# For each dimension, the [start, stop] of each run of indices. A slice is all that they select together.
Spans = list[list[list[int]]]


class Slice(NamedTuple):
    """One worker's elements of a tensor of this `shape`."""

    shape: tuple[int, ...]
    spans: Spans
    values: Tensor


class Layout(NamedTuple):
    """How a tensor of this `shape` is spread over a device mesh."""

    mesh: Any
    placements: Sequence[Any]
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: DTensor) -> Layout:
        return cls(tensor.device_mesh, tensor.placements, tuple(tensor.shape))

    def replicated(self, shape: Sequence[int]) -> Layout:
        return Layout(self.mesh, [sys.modules[_PACKAGE].Replicate()] * self.mesh.ndim, tuple(shape))

    def spans(self) -> Spans:
        """This worker's. Placements apply from left to right, each to what those before it have left."""
        if (coordinate := self.mesh.get_coordinate()) is None:
            return [[] for _ in self.shape]
        held: dict[int, np.ndarray] = {}
        for placement, count, index in zip(self.placements, self.mesh.shape, coordinate, strict=True):
            if placement.is_replicate():
                continue
            if not hasattr(placement, "dim"):
                raise UsageError(
                    f"a DTensor with the placement {placement} holds no final values: "
                    "redistribute it to Shard or Replicate"
                )
            dim = placement.dim % len(self.shape)
            indices = held.get(dim, np.arange(self.shape[dim]))
            # FSDP2 over tensor parallelism takes its chunk from each of the other's, which is a stride.
            strides = getattr(placement, "split_factor", 1)
            chunks = [_chunk(_chunk(indices, strides, stride), count, index) for stride in range(strides)]
            held[dim] = np.concatenate(chunks)
        return [_runs(held[dim]) if dim in held else [[0, size]] for dim, size in enumerate(self.shape)]

    def wrap(self, local: Tensor) -> DTensor:
        whole = torch.empty(self.shape, device="meta")
        return sys.modules[_PACKAGE].DTensor.from_local(
            local, self.mesh, self.placements, run_check=False, shape=whole.shape, stride=whole.stride()
        )


def may_exist() -> bool:
    return _PACKAGE in sys.modules


def is_dtensor(value: object) -> TypeGuard[DTensor]:
    return isinstance(value, getattr(sys.modules.get(_PACKAGE), "DTensor", ()))


def find(nest: Any, path: tuple[object, ...] = ()) -> Iterator[tuple[tuple[object, ...], DTensor]]:
    """The DTensors in a nest of mappings, lists and tuples, each with its path."""
    if is_dtensor(nest):
        yield path, nest
    elif isinstance(nest, Mapping | list | tuple):
        for step, item in nest.items() if isinstance(nest, Mapping) else enumerate(nest):
            yield from find(item, (*path, step))


def own_slice(tensor: DTensor) -> Slice:
    """Its values are not copied."""
    spans, local = Layout.of(tensor).spans(), tensor.to_local().detach()
    if tuple(local.shape) != (expected := _extents(spans)) and (local.numel() or math.prod(expected)):
        raise UsageError(
            f"a DTensor of the shape {tuple(tensor.shape)} has a local part of {tuple(local.shape)}, where "
            f"{tensor.placements} mean {expected}: shard it as `distribute_tensor` does"
        )
    return Slice(tuple(tensor.shape), spans, local)


def whole_spans(shape: Sequence[int]) -> Spans:
    return [[[0, size]] for size in shape]


def overlap(first: Spans, second: Spans) -> bool:
    return all(map(_common_runs, first, second))


def cut(slices: Sequence[Slice], spans: Spans) -> Tensor:
    """The elements in `spans`, from slices that do not overlap each other. May keep the first's tensor."""
    if slices[0].spans == spans:
        return slices[0].values.reshape(_extents(spans))
    result, filled = slices[0].values.new_empty(_extents(spans)), 0
    for piece in slices:
        for box in product(*map(_common_runs, spans, piece.spans)):
            target, source = (tuple(sides[side] for sides in box) for side in (0, 1))
            filled += result[target].copy_(piece.values[source]).numel()
    if filled != result.numel():
        raise UsageError(f"the saved slices of a tensor of the shape {slices[0].shape} do not make it up")
    return result


def _chunk(indices: np.ndarray, count: int, index: int) -> np.ndarray:
    """As `torch.chunk` divides, so the last chunks may be short or empty."""
    size = -(-len(indices) // count)
    return indices[index * size : (index + 1) * size]


def _runs(indices: np.ndarray) -> list[list[int]]:
    runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    return [[int(run[0]), int(run[-1]) + 1] for run in runs if len(run)]


def _extents(spans: Spans) -> tuple[int, ...]:
    return tuple(sum(stop - start for start, stop in runs) for runs in spans)


def _common_runs(first: list[list[int]], second: list[list[int]]) -> list[tuple[slice, slice]]:
    """Along one dimension, where the indices that both have lie in the values of each."""

    def placed(runs: list[list[int]]) -> Iterator[tuple[int, int, int]]:
        ends = accumulate(stop - start for start, stop in runs)
        return ((start, stop, end - stop) for (start, stop), end in zip(runs, ends, strict=True))

    return [
        (slice(low + shift, high + shift), slice(low + other_shift, high + other_shift))
        for (start, stop, shift), (other_start, other_stop, other_shift) in product(
            placed(first), placed(second)
        )
        if (low := max(start, other_start)) < (high := min(stop, other_stop))
    ]
