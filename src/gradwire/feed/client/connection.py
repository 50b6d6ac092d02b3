"""A reader's connection to one feeder, and the thread that receives from it."""

import contextlib
import threading
from typing import Any, NamedTuple, Protocol

from gradwire.errors import DeadlineError, Error, PeerError, ProtocolError
from gradwire.feed.batch.codec import decode
from gradwire.feed.batch.segments import Loans, SegmentReader
from gradwire.feed.client.directory import FeederDirectory
from gradwire.feed.errors import DatasetError
from gradwire.feed.protocol import messages
from gradwire.feed.sampling.plan import Task
from gradwire.runtime.threads import Background, SerialExecutor
from gradwire.storage.memory import aligned_block
from gradwire.wire import Connection, Endpoint

_FIRST_RETRY_S, _LAST_RETRY_S = 0.05, 2.0


class Reply(NamedTuple):
    ticket: int
    outcome: Any  # a batch, or a DatasetError
    nbytes: int


class Reader(Protocol):
    """Whom a connection reports to, from its own thread."""

    identity: int
    loans: Loans
    sends_indices: bool

    def on_open(self, connection: "FeederConnection", size: int, fingerprint: int) -> None: ...

    def on_replies(self, connection: "FeederConnection", replies: list[Reply]) -> None: ...

    def on_loss(self, connection: "FeederConnection") -> None:
        """Nothing that was asked will be answered. The connection may open again."""

    def on_failure(self, error: Error) -> None:
        """Trying again, here or elsewhere, would not help."""


class FeederConnection:
    """Connects at once, and connects again, until closed.

    Its waits have no deadline: a frozen feeder holds up this thread only, and the reader keeps the time.
    """

    def __init__(self, name: str, endpoint: Endpoint, directory: FeederDirectory, reader: Reader) -> None:
        self.name = name
        self.endpoint = endpoint
        self.trouble: str | None = None
        self._directory = directory
        self._reader = reader
        self._classes = directory.classes
        self._connection: Connection | None = None
        self._segments = SegmentReader(reader.loans)
        self._task_fields = 0  # that the feeder understands
        # A sampler's indices may be more than the socket takes while the feeder is busy.
        self._sender = SerialExecutor("feed-requests") if reader.sends_indices else None
        self._closed = threading.Event()
        self._thread = Background("feed-connection", self._run)

    def ask(self, requests: list[tuple[int, Task, bool]], spares: int) -> None:
        """Does not block. A failure shows as the connection's loss."""
        if (connection := self._connection) is not None:
            sent = [(ticket, task[: self._task_fields], suspect) for ticket, task, suspect in requests]
            header = [messages.MAKE, sent, self._segments.returned(), spares]
            if self._sender is not None:
                self._sender.submit(connection.send, header)  # at most MAX_UNANSWERED, until the loss
                return
            with contextlib.suppress(Error):
                connection.send(header, timeout_s=1.0)

    def close(self) -> None:
        self._closed.set()
        if (connection := self._connection) is not None:
            connection.close()

    def join(self) -> None:
        """After `close`: waits for the thread to leave torch's code, where an exit would abort."""
        if self._connection is not None:
            self._thread.join(5)

    def _run(self) -> None:
        pause_s = _FIRST_RETRY_S
        while not self._closed.is_set():
            try:
                with self._directory.connect(self.name, self.endpoint) as connection:
                    self._connection = connection
                    if not self._closed.is_set():
                        self._receive(connection)
            except (PeerError, DeadlineError) as error:
                self.trouble = str(error)
            except Exception as error:
                unreadable = ProtocolError(f"cannot read a batch from {self.name}: {error!r}")
                if not self._closed.is_set():
                    self._reader.on_failure(error if isinstance(error, Error) else unreadable)
                self._closed.set()
            self._reader.on_loss(self)
            self._segments = SegmentReader(self._reader.loans)
            self._connection = None
            self._closed.wait(pause_s)
            pause_s = min(2 * pause_s, _LAST_RETRY_S)

    def _receive(self, connection: Connection) -> None:
        self._reader.on_open(self, *self._open(connection))
        self.trouble = None
        while True:
            self._reader.on_replies(self, self._read_replies(connection))

    def _open(self, connection: Connection) -> tuple[int, int]:
        directory, identity = self._directory, self._reader.identity
        version = messages.VERSION_WITH_INDICES if self._reader.sends_indices else messages.VERSION
        connection.send([messages.OPEN, version, directory.source, identity, not directory.force_tcp])
        kind, *fields = connection.receive().header
        if kind == messages.WANTED and directory.pickled is not None:
            connection.send([messages.SOURCE], [directory.pickled.data])
            kind, *fields = connection.receive().header
        if kind == messages.FAILED:
            raise DatasetError(f"in {self.name}, {fields[1]}")
        if kind != messages.OPENED:
            raise ProtocolError(f"{self.name} answered {kind!r} to the opening of a source")
        size, *offers = fields
        self._task_fields = 7 if self._reader.sends_indices else 6 if messages.SET_EPOCH in offers else 5
        facts = next((offer for offer in offers if isinstance(offer, dict)), {})
        return int(size), int(facts.get(messages.FINGERPRINT, 0))

    def _read_replies(self, connection: Connection) -> list[Reply]:
        head = connection.receive_head()
        answers, dropped = head.header
        replies = [self._read_reply(connection, answer, head.descriptors) for answer in answers]
        self._segments.forget(dropped)
        return replies

    def _read_reply(self, connection: Connection, answer: list[Any], descriptors: list[int]) -> Reply:
        kind, ticket, *fields = answer
        if kind == messages.FAILED:
            message, index = fields
            return Reply(ticket, DatasetError(f"in {self.name}, {message}", index), 0)
        outline, nbytes, segment = fields
        if segment is None:
            block = aligned_block(nbytes)
            connection.receive_into(block)
            batch = decode(outline, block, self._classes)
        else:
            batch = self._segments.read(segment, nbytes, descriptors, outline, self._classes)
        return Reply(ticket, batch, nbytes + len(outline))
