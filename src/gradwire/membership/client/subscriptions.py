"""Passes a member's news to its subscribers."""

import contextlib
import logging
import threading
from collections.abc import Callable, Hashable, Iterable
from functools import cached_property
from typing import Any

from gradwire.runtime.threads import SerialExecutor

_log = logging.getLogger("gradwire")

Callback = Callable[[Any], None]


class Subscriptions:
    """Runs callbacks in order, off the receiving thread. Its queue is bounded by the size of the job.

    A topic keeps its latest item for each key, and a new subscriber gets those first.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._callbacks: dict[str, list[Callback]] = {}
        self._latest: dict[str, dict[Any, Any]] = {}

    def subscribe(self, topic: str, callback: Callback) -> Callable[[], None]:
        """Returns the undo."""

        def undo() -> None:
            with self._lock, contextlib.suppress(ValueError):
                self._callbacks[topic].remove(callback)

        with self._lock:
            self._callbacks.setdefault(topic, []).append(callback)
            for item in self._latest.get(topic, {}).values():
                self._executor.submit(self._call, topic, callback, item)
        return undo

    def publish(self, topic: str, key: Hashable, item: Any) -> None:
        with self._lock:
            latest = self._latest.setdefault(topic, {})
            if latest.get(key) != item:
                latest[key] = item
                for callback in self._callbacks.get(topic, ()):
                    self._executor.submit(self._call, topic, callback, item)

    def forget(self, topic: str, keys: Iterable[Hashable]) -> None:
        with self._lock:
            for key in keys:
                self._latest.get(topic, {}).pop(key, None)

    def then(self, call: Callable[[], None]) -> None:
        """Runs `call` after the callbacks for all that has been published."""
        with self._lock:
            self._executor.submit(call)

    @cached_property
    def _executor(self) -> SerialExecutor:
        """Made under the lock. Most workers subscribe to nothing, and so never start the thread."""
        return SerialExecutor("subscribers")

    def _call(self, topic: str, callback: Callback, item: Any) -> None:
        try:
            if callback in self._callbacks[topic]:
                callback(item)
        except Exception:
            _log.exception("a subscriber to the job's news failed")
