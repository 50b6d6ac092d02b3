"""Tells a process that waits when its script is about to read a variable that is not yet right."""

import inspect
import os
import traceback
from collections.abc import Callable, Collection, Iterator
from typing import Any

from gradwire.launch.standby.preload import is_installed

_ENVIRON: Any = type(os.environ)
_PLUMBING = (__name__, "os", "collections.abc")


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

        def __iter__(self) -> Iterator[str]:
            """Packages scan for their own prefix as they load, and tqdm does so in the middle of torch."""
            hidden = names if _is_a_package_loading() else ()
            return (name for name in super().__iter__() if name not in hidden)

    os.environ.__class__ = WatchedEnviron


def stop_watching() -> None:
    os.environ.__class__ = _ENVIRON


def _is_a_package_loading() -> bool:
    """Whether the caller of `os.environ` is an installed package, and an import is under way."""
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    modules = [frame.f_globals.get("__name__") for frame in frames]
    caller = next(frame for frame, name in zip(frames, modules, strict=True) if name not in _PLUMBING)
    return "importlib._bootstrap" in modules and is_installed(caller.f_code.co_filename)
