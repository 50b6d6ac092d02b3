"""Hot loops, compiled by Numba at first use. They check no bounds: their callers must.

None uses fast math, so an element's result does not depend on its place in a vector, and therefore not on
how a key is divided among servers.
"""

import inspect
from collections.abc import Callable
from functools import wraps
from types import FunctionType
from typing import Any

import numba
import numba.extending

# Work on less than this takes about as long as handing the GIL to another thread and getting it back.
_BRIEF_BYTES = 128 << 10


def kernel(function: Callable[..., Any], *, nogil: bool = True, **options: Any) -> Any:
    try:
        return numba.njit(nogil=nogil, error_model="numpy", cache=True, **options)(function)
    except RuntimeError:  # no folder is writable, so every process compiles for itself
        return numba.njit(nogil=nogil, error_model="numpy", **options)(function)


def batch_kernel(measure: str) -> Callable[[Callable[..., Any]], Any]:
    """For one that Python calls for every table at every step. It keeps the GIL if that argument is small."""

    def decorate(function: Callable[..., Any]) -> Any:
        place = list(inspect.signature(function).parameters).index(measure)
        twin = FunctionType(function.__code__, function.__globals__)
        twin.__qualname__ += "_brief"  # Numba's cache tells functions apart by name, and not by options
        brief, long = kernel(twin, nogil=False), kernel(function)

        @wraps(function)
        def call(*arguments: Any) -> Any:
            return (brief if arguments[place].nbytes < _BRIEF_BYTES else long)(*arguments)

        return call

    return decorate


def inlined_kernel(function: Callable[..., Any]) -> Any:
    """For one that is called for every row. It counts no references, so it must not allocate."""
    return kernel(function, forceinline=True, _nrt=False)


def intrinsic(function: Callable[..., Any]) -> Any:
    """Numba's, whose annotations miss that callers leave out the first argument."""
    return numba.extending.intrinsic(function)
