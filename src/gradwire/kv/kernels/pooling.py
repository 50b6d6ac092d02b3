"""Pools rows into bags, and spreads the bags' gradients back over the rows.

Matrices are float32 and contiguous, except that the rows of `bags` may lie at any stride.

Bag `b` holds the rows `positions[bounds[b] : bounds[b + 1]]`. A negative position is padding, and counts for
nothing. `weights` has a factor for each position, or is empty.
"""

from typing import Any

import numpy as np

from gradwire.kv.kernels import batch_kernel, inlined_kernel
from gradwire.kv.kernels.lanes import Lanes, in_lanes
from gradwire.kv.kernels.prefetch import look_ahead_in

Array = np.ndarray


def _add(total: Lanes, row: Lanes, factor: Lanes) -> tuple[Lanes]:
    return (total + factor * row,)


_add_16, _add_4, _add_1 = (in_lanes(count, _add) for count in (16, 4, 1))


@inlined_kernel
def _share(positions: Array, start: int, stop: int) -> Any:
    """What each row of a bag counts for in its mean."""
    count = 0
    for i in range(start, stop):
        count += positions[i] >= 0
    return np.float32(1 / max(count, 1))


@inlined_kernel
def _add_lanes(lanes: int, to_start: int, from_start: int, factor: float) -> None:
    if lanes == 16:
        _add_16((to_start, from_start), (factor,))
    elif lanes == 4:
        _add_4((to_start, from_start), (factor,))
    else:
        _add_1((to_start, from_start), (factor,))


@inlined_kernel
def _add_columns(
    rows: Array, members: Any, bags: Array, bag: int, column: int, lanes: int, to_rows: bool
) -> Any:
    """Goes through a whole bag for as many columns as fill `lanes`, from `column` on. Gives the next one."""
    positions, start, stop, weights, share = members
    width = rows.shape[1]
    while column + lanes <= width:
        in_bag = np.int64(bags.ctypes.data) + bags.strides[0] * bag + 4 * column
        in_first_row = np.int64(rows.ctypes.data) + 4 * column
        for i in range(start, stop):
            if not (to_rows or column):
                look_ahead_in(rows, positions, np.int64(i))
            if positions[i] >= 0:
                in_row = in_first_row + 4 * width * positions[i]
                factor = weights[i] if len(weights) else share
                if to_rows:
                    _add_lanes(lanes, in_row, in_bag, factor)
                else:
                    _add_lanes(lanes, in_bag, in_row, factor)
        column += lanes
    return column


@inlined_kernel
def _add_bags(
    rows: Array, positions: Array, bounds: Array, weights: Array, is_mean: bool, bags: Array, to_rows: bool
) -> None:
    for bag in range(len(bags)):
        start, stop = bounds[bag], bounds[bag + 1]
        share = _share(positions, start, stop) if is_mean else np.float32(1)
        members = positions, np.uint64(start), np.uint64(stop), weights, share
        column = _add_columns(rows, members, bags, bag, 0, 16, to_rows)
        column = _add_columns(rows, members, bags, bag, column, 4, to_rows)
        _add_columns(rows, members, bags, bag, column, 1, to_rows)


@batch_kernel("positions")
def pool(rows: Array, positions: Array, bounds: Array, weights: Array, is_mean: bool, bags: Array) -> None:
    """Fills `bags`."""
    bags.fill(0)
    _add_bags(rows, positions, bounds, weights, is_mean, bags, False)


@batch_kernel("positions")
def unpool(rows: Array, positions: Array, bounds: Array, weights: Array, is_mean: bool, bags: Array) -> None:
    """Fills `rows`, adding in the order of `positions`."""
    rows.fill(0)
    _add_bags(rows, positions, bounds, weights, is_mean, bags, True)
