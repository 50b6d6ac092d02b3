"""A counter in shared memory. Whoever reads a value also sees all that its writer stored before it."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from gradwire.kv.kernels import intrinsic, kernel


@intrinsic
def _fence(context: Any) -> Any:
    return types.void(), lambda context, builder, signature, arguments: _emit_fence(builder)


def _emit_fence(builder: ir.IRBuilder) -> None:
    builder.fence("acq_rel")


@kernel
def publish(counter: np.ndarray, value: int) -> None:
    _fence()
    counter[0] = value


@kernel
def has_reached(counter: np.ndarray, value: int) -> bool:
    seen = counter[0]
    _fence()
    return bool(seen == value)
