"""Passes a member's news to its subscribers."""

import contextlib
import logging
import queue
import threading
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any

_log = logging.getLogger("gradwire")

Callback = Callable[[Any], None]


class Notifier:
    """Runs callbacks in order, off the receiving thread. Its queue is bounded by the size of the job.

    A topic keeps its latest item for each key, and a new subscriber gets those first.
    """

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._callbacks: dict[str, list[Callback]] = {}
        self._latest: dict[str, dict[Any, Any]] = {}
        self._thread: threading.Thread | None = None

    def subscribe(self, topic: str, callback: Callback) -> Callable[[], None]:
        """Returns the undo."""

        def undo() -> None:
            with self._lock, contextlib.suppress(ValueError):
                self._callbacks[topic].remove(callback)

        with self._lock:
            self._callbacks.setdefault(topic, []).append(callback)
            for item in self._latest.get(topic, {}).values():
                self._enqueue(partial(self._call, topic, callback, item))
        return undo

    def publish(self, topic: str, key: Hashable, item: Any) -> None:
        with self._lock:
            latest = self._latest.setdefault(topic, {})
            if latest.get(key) != item:
                latest[key] = item
                for callback in self._callbacks.get(topic, ()):
                    self._enqueue(partial(self._call, topic, callback, item))

    def forget(self, topic: str, keys: Iterable[Hashable]) -> None:
        with self._lock:
            for key in keys:
                self._latest.get(topic, {}).pop(key, None)

    def then(self, call: Callable[[], None]) -> None:
        """Runs `call` after the callbacks for all that has been published."""
        with self._lock:
            self._enqueue(call)

    def _enqueue(self, call: Callable[[], None]) -> None:
        self._calls.put(call)
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="gradwire-subscribers", daemon=True)
            self._thread.start()

    def _call(self, topic: str, callback: Callback, item: Any) -> None:
        if callback in self._callbacks[topic]:
            callback(item)

    def _run(self) -> None:
        while True:
            try:
                self._calls.get()()
            except Exception:
                _log.exception("a subscriber to the job's news failed")
