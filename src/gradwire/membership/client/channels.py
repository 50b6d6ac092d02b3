"""How a member's requests reach the registry: over the wire, or directly in a lone process."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Protocol

import msgpack

from gradwire.errors import DeadlineError, Error
from gradwire.job import Settings
from gradwire.membership.coordinator.clients import Message, Session
from gradwire.membership.coordinator.regrouping import ElasticRegistry
from gradwire.membership.network import limit_unacknowledged_time
from gradwire.wire import Endpoint, connect

HEARTBEAT_INTERVAL_S = 2.0
_HEARTBEATS_PER_EVICTION = 6

# Takes each reply and event, and then None once, when the coordinator is gone.
Deliver = Callable[[Message | None], None]


class Channel(Protocol):
    def send(self, request: Message) -> None: ...

    def close(self) -> None: ...


class WireChannel:
    """One thread receives, and sends the heartbeats."""

    def __init__(self, settings: Settings, deliver: Deliver, heartbeat: Callable[[], Message]) -> None:
        self._deliver, self._heartbeat = deliver, heartbeat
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
        threading.Thread(target=self._receive, name="gradwire-member", daemon=True).start()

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
            self._deliver(None)


class DirectChannel:
    """Messages are copied through msgpack, so that values behave as they do in a real job."""

    def __init__(self, settings: Settings, deliver: Deliver) -> None:
        self._registry = ElasticRegistry(settings.counts, settings.generation)
        self._session = Session(lambda message: deliver(_copy(message)))
        self._lock = threading.RLock()
        self._deliver = deliver

    def send(self, request: Message) -> None:
        with self._lock:
            self._registry.handle(self._session, _copy(request))
            self._registry.announce()

    def close(self) -> None:
        self._deliver(None)


def _copy(message: Message) -> Message:
    return msgpack.unpackb(msgpack.packb(message), strict_map_key=False)
