"""Background threads. All of gradwire's start here, so each has a name and none fails unseen."""

import logging
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")

_log = logging.getLogger("gradwire")


class Background(Generic[Result]):
    """One call, on a thread of its own that starts at once.

    The thread is a daemon, since a call that waits for a peer must not delay an exit, unless it
    `outlasts_script`. An exception is logged with its traceback, unless the caller `awaits_result`.
    """

    _result: Result

    def __init__(
        self,
        name: str,
        function: Callable[..., Result],
        *arguments: Any,
        outlasts_script: bool = False,
        awaits_result: bool = False,
    ) -> None:
        self._failure: BaseException | None = None
        self._awaits_result = awaits_result
        # A Thread forgets its arguments when it ends, so a finished call keeps nothing alive.
        self._thread = threading.Thread(
            target=self._run, args=(function, arguments), name=f"gradwire-{name}", daemon=not outlasts_script
        )
        self._thread.start()

    @property
    def is_running(self) -> bool:
        """False in a forked child, which has no copy of the thread."""
        return self._thread.is_alive()

    @property
    def is_current(self) -> bool:
        return self._thread is threading.current_thread()

    def join(self, timeout_s: float | None = None) -> bool:
        """Whether the call has ended. Give no timeout only if the call's own waits are bounded."""
        if not self.is_current:
            self._thread.join(timeout_s)
        return not self.is_running

    def result(self) -> Result:
        """Joins, and then returns or raises what the call did."""
        self.join()
        if self._failure is not None:
            raise self._failure
        return self._result

    def _run(self, function: Callable[..., Result], arguments: tuple[Any, ...]) -> None:
        try:
            self._result = function(*arguments)
        except BaseException as error:
            self._failure = error
            if not self._awaits_result:
                _log.exception("gradwire: the thread %s failed", self._thread.name)


class SerialExecutor:
    """Runs calls in order on one `Background` thread, which ends when this object does.

    Callers bound the queue, by waiting for or cancelling what they submitted at every step.
    """

    def __init__(self, name: str) -> None:
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        Background(name, _run_calls, self._calls)
        weakref.finalize(self, self._calls.put, None).atexit = False  # the shutdown may still need it

    def submit(self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        future: Future[Result] = Future()
        self._calls.put((future, function, arguments))
        return future


def _run_calls(calls: "queue.SimpleQueue[Any]") -> None:
    while call := calls.get():
        _complete(*call)
        del call  # or an idle thread would keep the caller alive


def _complete(future: Future[Any], function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
