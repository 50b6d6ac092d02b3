"""The state of this process, and the order in which it ends."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from enum import IntEnum, auto
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from gradwire.collectives.world import World
    from gradwire.membership import Member
    from gradwire.trace.recorder import Recorder

Part = TypeVar("Part")


class Stage(IntEnum):
    """The order of shutdown. Each stage may still use all that end after it."""

    SAVES = auto()  # a background checkpoint needs stores and collectives to finish
    FEEDS = auto()
    STORES = auto()  # a worker that holds shards stays here until the others are done with them
    COLLECTIVES = auto()
    RECORDS = auto()
    MEMBERSHIP = auto()  # from here on, the job counts this process as gone
    ENGINE = auto()  # the line to mpirun


class Context:
    """All that gradwire keeps for a whole process. There is one, `context`.

    A forked child inherits the parts, but none of the parent's exit or crash callbacks.
    """

    def __init__(self) -> None:
        self.member: Member | None = None  # from the first join until the exit
        self.recorder: Recorder | None = None  # from the first `gw.init` until the exit
        self.world: World | None = None  # between `gw.init` and `gw.shutdown`
        self._parts: dict[type, Any] = {}
        self._on_exit: dict[Callable[[], object], Stage] = {}
        self._on_crash: dict[Callable[[BaseException], object], Stage] = {}
        self._on_fork: dict[Callable[[], object], None] = {}
        self._first_use = threading.Lock()
        self._is_hooked = self._is_crash_hooked = False

    def part(self, kind: type[Part]) -> Part:
        """The process's one instance of a class, made at first use. Its constructor has no side effects."""
        if kind not in self._parts:
            self._parts.setdefault(kind, kind())  # atomic, so racing threads get the same one
        return self._parts[kind]

    def on_exit(self, stage: Stage, callback: Callable[[], object]) -> None:
        """Within a stage, callbacks run last to first. Adding one again changes nothing."""
        self._hook()
        self._on_exit[callback] = stage

    def cancel_on_exit(self, callback: Callable[[], object]) -> None:
        self._on_exit.pop(callback, None)

    def on_crash(self, stage: Stage, callback: Callable[[BaseException], object]) -> None:
        """Runs as soon as an uncaught exception is printed, since threads or exit handlers may then hang."""
        self._hook()
        self._on_crash[callback] = stage
        with self._first_use:
            if not self._is_crash_hooked:
                self._is_crash_hooked = True
                self._print_exception, sys.excepthook = sys.excepthook, self._crash

    def on_fork(self, callback: Callable[[], object]) -> None:
        """Runs in each forked child. Adding one again changes nothing."""
        self._hook()
        self._on_fork[callback] = None

    def _hook(self) -> None:
        with self._first_use:
            if not self._is_hooked:
                self._is_hooked = True
                atexit.register(self._exit)
                os.register_at_fork(after_in_child=self._forked)

    def _exit(self) -> None:
        _run_by_stage(self._on_exit)

    def _crash(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        try:
            self._print_exception(kind, error, trace)
        finally:
            _run_by_stage(self._on_crash, error)

    def _forked(self) -> None:
        self._first_use = threading.Lock()  # another thread of the parent may have held it
        self._on_exit.clear()
        self._on_crash.clear()
        for callback in list(self._on_fork):
            callback()


def _run_by_stage(callbacks: dict[Any, Stage], *arguments: object) -> None:
    """If one raises, the rest still run."""
    with ExitStack() as stack:
        for callback, _ in sorted(callbacks.items(), key=lambda item: item[1], reverse=True):
            stack.callback(callback, *arguments)


context = Context()
