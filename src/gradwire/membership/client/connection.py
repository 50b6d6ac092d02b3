"""A member's requests to the coordinator, paired with their replies."""

import contextlib
import itertools
import queue
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from gradwire.errors import DeadlineError, Error, PeerError
from gradwire.job import Settings
from gradwire.membership.network import limit_unacknowledged_time
from gradwire.membership.protocol import HEARTBEAT_INTERVAL_S, Message
from gradwire.runtime.clock import Deadline
from gradwire.runtime.threads import Background
from gradwire.wire import Endpoint, connect

CANCEL_TIMEOUT_S = 10.0
_HEARTBEATS_PER_EVICTION = 6


class CoordinatorConnection(ABC):
    """Thread-safe. `on_event` takes each event, and then None once, when the coordinator is gone."""

    def __init__(self, on_event: Callable[[Message | None], None]) -> None:
        self._on_event = on_event
        self._lock = threading.Lock()
        self._ids = itertools.count()
        self._pending: dict[int, queue.SimpleQueue[Message | None]] = {}
        self._is_gone = False

    @abstractmethod
    def start(self) -> None:
        """No event comes before this."""

    @abstractmethod
    def send(self, request: Message) -> None:
        """Waits for no reply."""

    @abstractmethod
    def close(self) -> None: ...

    def ask(
        self, request: Message, timeout_s: float | None, on_wait: Callable[[], None] | None = None
    ) -> Message | None:
        """The reply, or None if the coordinator is gone. `on_wait`, which may raise, runs meanwhile."""
        request_id, replies = next(self._ids), queue.SimpleQueue[Message | None]()
        with self._lock:
            if self._is_gone:
                return None
            self._pending[request_id] = replies
        try:
            if not self._try_to_send({**request, "id": request_id}):
                return None
            with contextlib.suppress(queue.Empty):
                return _await_reply(replies, timeout_s, on_wait)
            # The coordinator decides whether a wait ran out, so a short one still finds what is there.
            if request["op"] in ("get", "wait_for"):
                if not self._try_to_send({"op": "cancel", "request": request_id, "key": request.get("key")}):
                    return None
                with contextlib.suppress(queue.Empty):
                    return _await_reply(replies, CANCEL_TIMEOUT_S, None)
        finally:
            self._pending.pop(request_id, None)
        return {"error": ["DeadlineError", f"the coordinator did not answer {request['op']!r} in time"]}

    def fail_requests(self) -> None:
        """Those that wait, and all later ones."""
        with self._lock:
            self._is_gone = True
            waiting = list(self._pending.values())
        for replies in waiting:
            replies.put(None)

    def _try_to_send(self, request: Message) -> bool:
        with contextlib.suppress(PeerError):
            self.send(request)
            return True
        return False

    def _deliver(self, message: Message) -> None:
        if "id" not in message:
            self._on_event(message)
        elif (replies := self._pending.get(message["id"])) is not None:
            replies.put(message)


def _await_reply(
    replies: "queue.SimpleQueue[Message | None]", timeout_s: float | None, on_wait: Callable[[], None] | None
) -> Message | None:
    if timeout_s is None and on_wait is None:
        return replies.get()
    deadline = Deadline(timeout_s)
    while True:
        try:
            return replies.get(timeout=deadline.sleep_s)
        except queue.Empty:
            if deadline.has_passed:
                raise
        if on_wait is not None:
            on_wait()


class WireConnection(CoordinatorConnection):
    """One thread receives, and sends the heartbeats."""

    def __init__(
        self, settings: Settings, on_event: Callable[[Message | None], None], heartbeat: Callable[[], Message]
    ) -> None:
        super().__init__(on_event)
        self._heartbeat = heartbeat
        self._interval_s = HEARTBEAT_INTERVAL_S
        if settings.evict_after_s is not None:
            self._interval_s = min(self._interval_s, settings.evict_after_s / _HEARTBEATS_PER_EVICTION)
        self._connection = connect(
            Endpoint(*settings.coordinator),
            settings.secret,
            generation=settings.generation,
            peer="the coordinator",
            timeout_s=settings.start_timeout_s,
        )
        limit_unacknowledged_time(self._connection, settings.evict_after_s)

    def start(self) -> None:
        Background("member", self._receive)

    def send(self, request: Message) -> None:
        self._connection.send(request)

    def close(self) -> None:
        self._connection.close()

    def _receive(self) -> None:
        next_heartbeat = time.monotonic() + self._interval_s
        try:
            with contextlib.suppress(Error):
                while True:
                    with contextlib.suppress(DeadlineError):
                        self._deliver(self._connection.receive(next_heartbeat - time.monotonic()).header)
                    if time.monotonic() >= next_heartbeat:
                        self.send(self._heartbeat())
                        next_heartbeat = time.monotonic() + self._interval_s
        finally:
            self._connection.close()
            self._on_event(None)
