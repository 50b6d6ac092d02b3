"""A bounded set of threads for transfers.

`concurrent.futures` refuses work once the main thread has ended, which is just when a script's last
background checkpoint is being written. It also keeps idle threads, which a fork would orphan.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from gradwire.runtime.threads import Background

Item = TypeVar("Item")
Result = TypeVar("Result")


class Tasks:
    """Runs calls on threads, for one submitting thread. The first failure stops the rest and is re-raised."""

    def __init__(self) -> None:
        self.cancelled = threading.Event()
        self._changed = threading.Condition()
        self._running = 0
        self._failure: BaseException | None = None

    def submit(self, limit: int, function: Callable[..., object], *arguments: Any) -> None:
        """Start a call as soon as fewer than `limit` are running."""
        self._wait_below(limit)
        self._raise_failure()
        with self._changed:
            self._running += 1
        try:
            outlasts_script = not threading.current_thread().daemon  # as the caller, who waits for it
            Background("transfer", self._run, function, arguments, outlasts_script=outlasts_script)
        except RuntimeError:  # some Python versions start no threads while the interpreter exits
            self._run(function, arguments)

    def finish(self) -> None:
        self._wait_below(1)
        self._raise_failure()

    def cancel(self) -> None:
        """Ask running calls to stop retrying, and wait for them."""
        self.cancelled.set()
        self._wait_below(1)

    def _run(self, function: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        try:
            function(*arguments)
        except BaseException as error:
            with self._changed:
                self._failure = self._failure or error
            self.cancelled.set()
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()

    def _wait_below(self, limit: int) -> None:
        # Needs no deadline of its own: each request that a call makes has one.
        with self._changed:
            self._changed.wait_for(lambda: self._running < limit)

    def _raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure


def parallel_map(function: Callable[[Item], Result], items: Sequence[Item], limit: int) -> list[Result]:
    """`[function(item) for item in items]`, up to `limit` at a time. No call outlives this one."""
    if len(items) <= 1:
        return [function(item) for item in items]
    results: list[Any] = [None] * len(items)

    def run(index: int) -> None:
        results[index] = function(items[index])

    tasks = Tasks()
    try:
        for index in range(len(items)):
            tasks.submit(limit, run, index)
        tasks.finish()
    finally:
        tasks.cancel()
    return results
