"""Hot loops, compiled by Numba at first use. They check no bounds: their callers must.

None uses fast math, so an element's result does not depend on its place in a vector, and therefore not on
how a key is divided among servers.
"""

from collections.abc import Callable
from typing import Any

import numba
import numba.extending


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    try:
        return numba.njit(nogil=True, error_model="numpy", cache=True, **options)(function)
    except RuntimeError:  # no folder is writable, so every process compiles for itself
        return numba.njit(nogil=True, error_model="numpy", **options)(function)


def inlined_kernel(function: Callable[..., Any]) -> Any:
    """For one that is called for every row. It counts no references, so it must not allocate."""
    return kernel(function, forceinline=True, _nrt=False)


def intrinsic(function: Callable[..., Any]) -> Any:
    """Numba's, whose annotations miss that callers leave out the first argument."""
    return numba.extending.intrinsic(function)
