"""A member's requests to the coordinator, paired with their replies."""

import contextlib
import itertools
import queue
import threading
from collections.abc import Callable
from typing import Any

import msgpack

from gradwire import errors
from gradwire.errors import DeadlineError, Error, PeerError, UsageError
from gradwire.membership.coordinator.clients import Message

MAX_VALUE_BYTES = 8 << 20
CANCEL_TIMEOUT_S = 10.0


class Requests:
    """Thread-safe. `name` gives the label of the asker, and `lost` the error for a broken line."""

    def __init__(
        self, send: Callable[[Message], None], name: Callable[[], str], lost: Callable[[], PeerError]
    ) -> None:
        self._send, self._name, self._lost = send, name, lost
        self._lock = threading.Lock()
        self._ids = itertools.count()
        self._pending: dict[int, queue.SimpleQueue[Message | None]] = {}
        self._disconnected = False

    def ask(self, request: Message, timeout_s: float | None) -> Any:
        request_id, replies = next(self._ids), queue.SimpleQueue[Message | None]()
        with self._lock:
            if self._disconnected:
                raise self._lost()
            self._pending[request_id] = replies
        try:
            self._send({**request, "id": request_id})
            try:
                reply = replies.get(timeout=None if timeout_s is None else max(timeout_s, 0))
            except queue.Empty:
                reply = self._cancel(request, request_id, replies)
        except PeerError:
            raise self._lost() from None
        finally:
            self._pending.pop(request_id, None)
        if reply is None:
            raise self._lost()
        if "error" in reply:
            kind, message = reply["error"]
            raise getattr(errors, kind, Error)(f"{self._name()}: {message}")
        return reply["value"]

    def answer(self, reply: Message) -> None:
        if (replies := self._pending.get(reply["id"])) is not None:
            replies.put(reply)

    def disconnect(self) -> None:
        with self._lock:
            self._disconnected = True
            waiting = list(self._pending.values())
        for replies in waiting:
            replies.put(None)

    def _cancel(
        self, request: Message, request_id: int, replies: "queue.SimpleQueue[Message | None]"
    ) -> Message | None:
        """The coordinator decides whether a wait ran out, so a short one still finds what is there."""
        if request["op"] in ("get", "wait_for"):
            self._send({"op": "cancel", "request": request_id, "key": request.get("key")})
            with contextlib.suppress(queue.Empty):
                return replies.get(timeout=CANCEL_TIMEOUT_S)
        raise DeadlineError(f"{self._name()}: the coordinator did not answer {request['op']!r} in time")


def check_value(name: str, value: Any, limit_bytes: int = MAX_VALUE_BYTES) -> None:
    try:
        size = len(msgpack.packb(value))
    except (TypeError, ValueError, OverflowError) as error:
        raise UsageError(f"the value for {name!r} is not plain data: {error}") from None
    if size > limit_bytes:
        raise UsageError(f"the value for {name!r} has {size} bytes; the limit is {limit_bytes}")
