"""Holds a spare worker back from whatever depends on which worker it will replace.

A spare runs the script before anybody is lost, so the rank in its settings is made up. All that would show
that rank to the script, or act on it, first calls `await_place`. The script thus never sees a wrong one.
"""

import threading
from collections.abc import Callable

from gradwire.runtime.context import context

ELASTIC_FUNCTION = "the elastic function"


class Spare:
    """Does nothing in any other process, nor once the spare has its place. Thread-safe."""

    def __init__(self) -> None:
        self._is_waiting = self._has_device = False
        self._wait: Callable[[str], None] | None = None
        self._on_place: list[Callable[[], None]] = []
        self._lock = threading.RLock()

    def begin(self, wait: Callable[[str], None], *, has_device: bool) -> None:
        """`wait` hears what needs the place, and returns once the environment describes the real one."""
        self._wait, self._has_device, self._is_waiting = wait, has_device, True

    def on_place(self, callback: Callable[[], None]) -> None:
        """For whatever has copied the settings. Callbacks run in order, before any waiter goes on."""
        if self._is_waiting:
            self._on_place.append(callback)

    def await_place(self, need: str) -> None:
        """Blocks until a worker is lost. The agent kills a spare that the job no longer wants."""
        if not self._is_waiting:
            return
        with self._lock:
            if self._wait is not None:
                self._wait(need)
                self._wait = None
                while self._on_place:
                    self._on_place.pop(0)()
                self._is_waiting = False

    def await_device(self) -> None:
        if not self._has_device:
            self.await_place("its GPU")


spare = context.part(Spare)
