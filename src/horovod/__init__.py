"""Horovod's PyTorch API and launcher, on gradwire. `docs/horovod.md` lists the differences.

These modules translate names, arguments and exceptions. The mechanisms are gradwire's.
"""

from typing import Any

# The release whose interface this is, since scripts compare versions.
__version__ = "0.28.1"
# How `gradwire doctor` tells this package from one that was installed over it.
__gradwire__ = True


def __getattr__(name: str) -> Any:
    if name != "run":
        raise AttributeError(f"module 'horovod' has no attribute {name!r}")
    from horovod.runner import run

    return run
