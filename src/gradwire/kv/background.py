"""One thread that runs calls in order."""

import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


class Background:
    """Unlike an executor's, the thread is a daemon: a call that waits for a peer must not delay an exit.

    Callers bound the queue, by waiting for or cancelling what they submitted at every step.
    """

    def __init__(self, name: str) -> None:
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=_run, args=(self._calls,), name=name, daemon=True).start()
        weakref.finalize(self, self._calls.put, None)

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._calls.put((future, function, arguments))
        return future


def _run(calls: "queue.SimpleQueue[Any]") -> None:
    while call := calls.get():
        _complete(*call)
        del call  # or an idle thread would keep the caller alive


def _complete(future: Future[Any], function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
