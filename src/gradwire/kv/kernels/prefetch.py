"""Asks for a table's rows before they are needed. They are scattered, so each would be a wait for memory."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from gradwire.kv.kernels import inlined_kernel, intrinsic

_ROWS_AHEAD = 24
_LINE_BYTES = 64
# Past this, the processor notices the stream by itself.
_MOST_BYTES = 256


@intrinsic
def _prefetch(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        word, pointer = ir.IntType(32), ir.IntType(8).as_pointer()
        declared = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, declared, "llvm.prefetch.p0")
        for_reading, into_all_caches, as_data = word(0), word(3), word(1)
        builder.call(
            function, [builder.inttoptr(arguments[0], pointer), for_reading, into_all_caches, as_data]
        )

    return types.void(types.int64), generate


@inlined_kernel
def _prefetch_row(start: int, nbytes: int) -> None:
    """No branch depends on where the row lies in its cache lines, as that could not be predicted."""
    last = min(nbytes, _MOST_BYTES) - 1
    _prefetch(start)
    _prefetch(start + last)
    for offset in range(_LINE_BYTES, last, _LINE_BYTES):
        _prefetch(start + offset)


@inlined_kernel
def look_ahead_in(matrix: np.ndarray, slots: np.ndarray, i: int) -> None:
    """Call it at row `i` of `slots`."""
    if i + _ROWS_AHEAD < len(slots):
        nbytes = matrix.strides[0]
        _prefetch_row(np.int64(matrix.ctypes.data) + slots[i + _ROWS_AHEAD] * nbytes, nbytes)


@inlined_kernel
def look_ahead(weight: np.ndarray, state: np.ndarray, slots: np.ndarray, i: int) -> None:
    """`look_ahead_in` the weights and every array of state."""
    if i + _ROWS_AHEAD < len(slots):
        nbytes = weight.strides[0]
        offset = slots[i + _ROWS_AHEAD] * nbytes
        _prefetch_row(np.int64(weight.ctypes.data) + offset, nbytes)
        for k in range(len(state)):
            _prefetch_row(np.int64(state.ctypes.data) + k * state.strides[0] + offset, nbytes)
