"""Turns SIGTERM into a request to stop at the next commit."""

import os
import signal
import threading
from collections.abc import Callable
from typing import Any


class SigtermHandler:
    """While `can_wait()` holds, SIGTERM only sets `was_received`. Otherwise it does what it did before.

    Python takes signal handlers from the main thread only, so on any other thread this does nothing.
    """

    def __init__(self, can_wait: Callable[[], bool]) -> None:
        self.was_received = False
        self._can_wait = can_wait
        self._previous: Any = None

    def take_over(self) -> None:
        if self._previous is None and threading.current_thread() is threading.main_thread():
            self._previous = signal.signal(signal.SIGTERM, self._handle) or signal.SIG_DFL

    def hand_back(self) -> None:
        if self._previous is not None and threading.current_thread() is threading.main_thread():
            if signal.getsignal(signal.SIGTERM) == self._handle:
                signal.signal(signal.SIGTERM, self._previous)
            self._previous = None

    def _handle(self, number: int, frame: object) -> None:
        if self._can_wait():
            self.was_received = True
        elif callable(self._previous):
            self._previous(number, frame)
        elif self._previous == signal.SIG_DFL:
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)
