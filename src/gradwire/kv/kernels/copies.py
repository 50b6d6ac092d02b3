"""Copies scattered rows of contiguous matrices. NumPy's indexing would wait for memory at every row.

Numba's cache watches only this file, so clear it after a change to `look_ahead_in`.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from gradwire.kv.kernels import batch_kernel, inlined_kernel, intrinsic
from gradwire.kv.kernels.prefetch import look_ahead_in

Array = np.ndarray


@intrinsic
def _copy_bytes(context: Any, destination: Any, source: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = ir.IntType(8).as_pointer()
        to_start, from_start = (builder.inttoptr(address, pointer) for address in arguments[:2])
        cgutils.raw_memcpy(builder, to_start, from_start, arguments[2], itemsize=1)

    return types.void(types.int64, types.int64, types.int64), generate


@inlined_kernel
def _copy_row(destination: Array, to_row: int, source: Array, from_row: int) -> None:
    nbytes = source.shape[1] * source.itemsize
    to_start, from_start = np.int64(destination.ctypes.data), np.int64(source.ctypes.data)
    to_start, from_start = to_start + to_row * nbytes, from_start + from_row * nbytes
    # A copy of a known size needs no call, which for these short rows would cost more than the copy.
    if nbytes == 64:
        _copy_bytes(to_start, from_start, 64)
    elif nbytes == 32:
        _copy_bytes(to_start, from_start, 32)
    else:
        _copy_bytes(to_start, from_start, nbytes)


@batch_kernel("out")
def gather(matrix: Array, slots: Array, out: Array) -> None:
    """`out[:] = matrix[slots]`."""
    for i, r in enumerate(slots):
        look_ahead_in(matrix, slots, i)
        _copy_row(out, i, matrix, r)


@batch_kernel("rows")
def scatter(matrix: Array, slots: Array, rows: Array) -> None:
    """`matrix[slots] = rows`."""
    for i, r in enumerate(slots):
        look_ahead_in(matrix, slots, i)
        _copy_row(matrix, r, rows, i)
