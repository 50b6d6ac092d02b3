"""Tells a process that waits when its script is about to read a variable that is not yet right."""

import os
from collections.abc import Callable, Collection
from typing import Any

_ENVIRON: Any = type(os.environ)


def watch(names: Collection[str], before_read: Callable[[str], None]) -> None:
    """Changes the class of `os.environ`, so that `from os import environ` and copies are watched too.

    `before_read` may end the watch, or begin another, which the same read then meets.
    """

    class WatchedEnviron(_ENVIRON):
        def __getitem__(self, name: str) -> str:
            if name in names:
                before_read(name)
            return super().__getitem__(name) if isinstance(self, WatchedEnviron) else os.environ[name]

        def __contains__(self, name: str) -> bool:  # every worker has the same names
            return name in names or super().__contains__(name)

    os.environ.__class__ = WatchedEnviron


def stop_watching() -> None:
    os.environ.__class__ = _ENVIRON
