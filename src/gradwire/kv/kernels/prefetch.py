"""Asks for a table's rows before they are needed. They are scattered, so each would be a wait for memory."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gradwire.kv.kernels import kernel

_ROWS_AHEAD = 12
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


@kernel
def _prefetch_row(start: int, nbytes: int) -> None:
    for address in range(start & -_LINE_BYTES, start + min(nbytes, _MOST_BYTES), _LINE_BYTES):
        _prefetch(address)


@kernel
def look_ahead(weight: np.ndarray, state: np.ndarray, slots: np.ndarray, i: int) -> None:
    """Call it at row `i` of `slots`."""
    if i + _ROWS_AHEAD < len(slots):
        nbytes = weight.strides[0]
        offset = slots[i + _ROWS_AHEAD] * nbytes
        _prefetch_row(np.int64(weight.ctypes.data) + offset, nbytes)
        for k in range(len(state)):
            _prefetch_row(np.int64(state.ctypes.data) + k * state.strides[0] + offset, nbytes)
