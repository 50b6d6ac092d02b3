"""A lone process is its own coordinator, with no socket and no thread."""

import threading
from collections.abc import Callable

import msgpack

from gradwire.job import Settings
from gradwire.membership.client.connection import CoordinatorConnection
from gradwire.membership.coordinator.clients import ClientState
from gradwire.membership.coordinator.registry import Registry
from gradwire.membership.protocol import Message


class InProcessConnection(CoordinatorConnection):
    """Messages are copied through msgpack, so that values behave as they do in a real job."""

    def __init__(self, settings: Settings, on_event: Callable[[Message | None], None]) -> None:
        super().__init__(on_event)
        self._registry = Registry(settings.counts, settings.generation)
        self._registry_lock = threading.RLock()

    def start(self) -> None:
        self._client = ClientState(lambda message: self._deliver(_copy(message)))

    def send(self, request: Message) -> None:
        with self._registry_lock:
            self._registry.handle(self._client, _copy(request))
            self._registry.announce()

    def close(self) -> None:
        self._on_event(None)


def _copy(message: Message) -> Message:
    return msgpack.unpackb(msgpack.packb(message), strict_map_key=False)
