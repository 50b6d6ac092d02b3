"""Hot loops, compiled by Numba at first use. They check no bounds: their callers must.

None uses fast math, so an element's result does not depend on its place in a vector, and therefore not on
how a key is divided among servers.
"""

from collections.abc import Callable
from typing import Any

import numba


def kernel(function: Callable[..., Any]) -> Any:
    try:
        return numba.njit(nogil=True, error_model="numpy", cache=True)(function)
    except RuntimeError:  # no folder is writable, so every process compiles for itself
        return numba.njit(nogil=True, error_model="numpy")(function)
