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
from gradwire.feed.batch.current_sample import Trail
from gradwire.feed.feeder.catalog import Catalog
from gradwire.feed.feeder.connection import Session
from gradwire.wire import Connection, Endpoint, Limits, Listener

_log = logging.getLogger("gradwire.feed")


@dataclass(frozen=True)
class FeederOptions:
    catalog: Catalog
    address: str
    limits: Limits
    secret: bytes = field(repr=False)


class FeederServer:
    """The user's code runs on the thread that calls `run` and on no other, as in a DataLoader's worker."""

    def __init__(self, options: FeederOptions, trail: Trail) -> None:
        self._catalog = options.catalog
        self._trail = trail
        self._sessions: list[Session] = []
        self._greeted: deque[Session] = deque()
        self._bell, self._ringer = socket.socketpair()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._bell, selectors.EVENT_READ)
        self._listener = Listener(
            options.secret,
            address=options.address,
            generation=None,  # a task names its batch completely, so a stale request can do no harm
            limits=options.limits,
            on_connection=self._accept,
        )

    @property
    def endpoint(self) -> Endpoint:
        return self._listener.endpoint

    def run(self) -> NoReturn:
        # A sending thread needs the interpreter between system calls, and a dataset would keep it for 5 ms.
        sys.setswitchinterval(0.0005)
        while True:
            busy = any(session.has_work for session in self._sessions)
            for key, _ in self._selector.select(0 if busy else None):
                if key.data is None:
                    self._admit()
                else:
                    self._attempt(key.data, Session.read_requests)
            for session in [session for session in self._sessions if session.has_work]:
                self._attempt(session, Session.take_turn)

    def _accept(self, connection: Connection) -> None:
        Session(connection, self._catalog, self._trail, self._ring)

    def _ring(self, session: Session) -> None:
        self._greeted.append(session)
        self._ringer.send(b"\0")

    def _admit(self) -> None:
        self._bell.recv(1)
        session = self._greeted.popleft()
        self._sessions.append(session)
        self._selector.register(session.connection, selectors.EVENT_READ, session)
        self._attempt(session, Session.open)

    def _attempt(self, session: Session, step: Callable[[Session], None]) -> None:
        try:
            step(session)
        except Error as error:
            if not isinstance(error, PeerError):
                _log.warning("a feeder dropped a reader: %s", error)
            self._selector.unregister(session.connection)
            self._sessions.remove(session)
            session.close()
