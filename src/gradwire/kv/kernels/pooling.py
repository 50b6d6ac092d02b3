"""Pools rows into bags, and spreads the bags' gradients back over the rows. Matrices are contiguous float32.

Bag `b` holds the rows `positions[bounds[b] : bounds[b + 1]]`. A negative position is padding, and counts for
nothing. `weights` has a factor for each position, or is empty.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from gradwire.kv.kernels import inlined_kernel, intrinsic, kernel

Array = np.ndarray
_LANES = 8


@intrinsic
def _add_lanes(context: Any, destination: Any, source: Any, factor: Any) -> Any:
    """The compiler's own vector loop first tests for overlap, which for a short row costs as much again."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector = ir.VectorType(ir.FloatType(), _LANES)
        to_lanes, from_lanes = (builder.inttoptr(address, vector.as_pointer()) for address in arguments[:2])
        factors = vector(ir.Undefined)
        for lane in range(_LANES):
            factors = builder.insert_element(factors, arguments[2], ir.IntType(32)(lane))
        addend = builder.fmul(factors, builder.load(from_lanes, align=4))
        builder.store(builder.fadd(builder.load(to_lanes, align=4), addend), to_lanes, align=4)

    return types.void(types.int64, types.int64, types.float32), generate


@inlined_kernel
def _add_row(destination: Array, to_row: int, source: Array, from_row: int, factor: float) -> None:
    width = source.shape[1]
    to_start = np.int64(destination.ctypes.data) + 4 * width * to_row
    from_start = np.int64(source.ctypes.data) + 4 * width * from_row
    done = 0
    while done + _LANES <= width:
        _add_lanes(to_start + 4 * done, from_start + 4 * done, factor)
        done += _LANES
    while done < width:
        column = np.uint64(done)
        destination[np.uint64(to_row), column] += factor * source[np.uint64(from_row), column]
        done += 1


@inlined_kernel
def _share(positions: Array, start: int, stop: int) -> Any:
    """What each row of a bag counts for in its mean."""
    count = 0
    for i in range(start, stop):
        count += positions[i] >= 0
    return np.float32(1 / max(count, 1))


@kernel
def pool(rows: Array, positions: Array, bounds: Array, weights: Array, is_mean: bool, bags: Array) -> None:
    """Adds to `bags`."""
    for bag in range(len(bags)):
        start, stop = bounds[bag], bounds[bag + 1]
        share = _share(positions, start, stop) if is_mean else np.float32(1)
        for i in range(np.uint64(start), np.uint64(stop)):
            if positions[i] >= 0:
                _add_row(bags, bag, rows, positions[i], weights[i] if len(weights) else share)


@kernel
def unpool(rows: Array, positions: Array, bounds: Array, weights: Array, is_mean: bool, bags: Array) -> None:
    """Adds to `rows`, in the order of `positions`."""
    for bag in range(len(bags)):
        start, stop = bounds[bag], bounds[bag + 1]
        share = _share(positions, start, stop) if is_mean else np.float32(1)
        for i in range(np.uint64(start), np.uint64(stop)):
            if positions[i] >= 0:
                _add_row(rows, positions[i], bags, bag, weights[i] if len(weights) else share)
