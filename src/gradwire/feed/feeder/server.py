"""A feeder's main loop: makes batches for its readers, in turn."""

import logging
import selectors
import socket
import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NoReturn

from gradwire.errors import Error, PeerError
from gradwire.feed.batch.current_sample import CurrentSample
from gradwire.feed.feeder.catalog import SourceCatalog
from gradwire.feed.feeder.connection import ReaderConnection
from gradwire.wire import Connection, Listener

_log = logging.getLogger("gradwire.feed")


@dataclass(frozen=True)
class FeederOptions:
    catalog: SourceCatalog
    address: str
    secret: bytes = field(repr=False)


class FeederServer:
    """The user's code runs on the thread that calls `run` and on no other, as in a DataLoader's worker."""

    def __init__(self, options: FeederOptions, current: CurrentSample) -> None:
        self._catalog = options.catalog
        self._current = current
        self._readers: list[ReaderConnection] = []
        self._greeted: deque[ReaderConnection] = deque()
        self._bell, self._ringer = socket.socketpair()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._bell, selectors.EVENT_READ)
        self._listener = Listener(
            options.secret,
            address=options.address,
            generation=None,  # a task names its batch completely, so a stale request can do no harm
            limits=options.catalog.limits,
            on_connection=self._accept,
        )
        self.endpoint = self._listener.endpoint

    def run(self) -> NoReturn:
        # A sending thread needs the interpreter between system calls, and a dataset would keep it for 5 ms.
        sys.setswitchinterval(0.0005)
        while True:
            busy = any(reader.has_work for reader in self._readers)
            for key, _ in self._selector.select(0 if busy else None):
                if key.data is None:
                    self._admit()
                else:
                    self._attempt(key.data, ReaderConnection.read_requests)
            for reader in [reader for reader in self._readers if reader.has_work]:
                self._attempt(reader, ReaderConnection.take_turn)

    def _accept(self, connection: Connection) -> None:
        ReaderConnection(connection, self._catalog, self._current, self._ring)

    def _ring(self, reader: ReaderConnection) -> None:
        self._greeted.append(reader)
        self._ringer.send(b"\0")

    def _admit(self) -> None:
        self._bell.recv(1)
        reader = self._greeted.popleft()
        self._readers.append(reader)
        self._selector.register(reader.connection, selectors.EVENT_READ, reader)
        self._attempt(reader, ReaderConnection.open)

    def _attempt(self, reader: ReaderConnection, step: Callable[[ReaderConnection], None]) -> None:
        try:
            step(reader)
        except Error as error:
            if not isinstance(error, PeerError):
                _log.warning("a feeder dropped a reader: %s", error)
            self._selector.unregister(reader.connection)
            self._readers.remove(reader)
            reader.close()
