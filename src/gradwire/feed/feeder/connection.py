"""One reader, as a feeder sees it."""

import contextlib
import fcntl
import gc
import logging
import os
import queue
import socket
import sys
import termios
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradwire.errors import Error, PeerError, ProtocolError
from gradwire.feed.batch.codec import EncodedBatch, encode
from gradwire.feed.batch.current_sample import IDLE, OPENING, CurrentSample
from gradwire.feed.batch.segments import SHARED_FROM_BYTES, SegmentWriter
from gradwire.feed.errors import FAILURES, DatasetError, blame
from gradwire.feed.feeder.catalog import BuiltSource, SourceCatalog
from gradwire.feed.protocol import messages
from gradwire.feed.sampling.plan import Task
from gradwire.runtime.threads import Background
from gradwire.wire import Buffer, Connection

_GREETING_TIMEOUT_S = 600.0
_GROUP_S = 0.0005
# MAX_UNANSWERED frames of this size fit any socket's buffer.
_TINY_BYTES = 2 << 10

_log = logging.getLogger("gradwire.feed")

_Greeted = Callable[["ReaderConnection"], None]
_Reply = tuple[list[Any], Sequence[Buffer], Sequence[int]]


@dataclass
class _Group:
    """The answers that leave in one frame."""

    answers: list[list[Any]] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    descriptors: list[int] = field(default_factory=list)
    nbytes: int = 0  # that go through the socket


class ReaderConnection:
    """This connection's own thread does all that can block on the reader: the greeting, then large sends.

    The feeder's main thread calls the public methods. They raise `Error` when the connection is over.
    """

    def __init__(
        self, connection: Connection, catalog: SourceCatalog, current: CurrentSample, greeted: _Greeted
    ) -> None:
        self.connection = connection
        self._catalog = catalog
        self._current = current
        self._source = ""
        self._reader = IDLE
        self._built: BuiltSource | None = None
        self._segments: SegmentWriter | None = None
        self._requests: deque[tuple[int, Task, bool]] = deque()
        # Bounded by MAX_UNANSWERED. A reply stays counted until it is sent, which keeps replies in order.
        self._replies: queue.SimpleQueue[_Reply | None] = queue.SimpleQueue()
        self._queued = self._sent = 0
        self._send_buffer_bytes = 0
        Background("feed-reader", self._run, greeted)

    @property
    def has_work(self) -> bool:
        return bool(self._requests)

    def open(self) -> None:
        self._current.mark(self._reader, OPENING)
        try:
            self._built = self._catalog.open(self._source)
            maker = self._built.maker
            maker.report_to(self._current)
            offers: list[Any] = [messages.SET_EPOCH] if maker.takes_epoch else []
            offers += [{messages.FINGERPRINT: maker.fingerprint}] if maker.fingerprint else []
            self._reply([messages.OPENED, maker.size, *offers])
        except Error as error:
            self._reply([messages.FAILED, OPENING, str(error), None])
        self._current.mark(IDLE, OPENING)

    def read_requests(self) -> None:
        while (frame := self.connection.receive_nowait()) is not None:
            try:
                self._take_requests(frame.header)
            except (TypeError, ValueError, KeyError) as error:
                raise ProtocolError(f"{self.connection.peer} sent a malformed request: {error}") from None
            if not self.connection.has_buffered:
                return

    def take_turn(self) -> None:
        """Answers one request, or several while they are quick: a frame costs as much as a small batch."""
        group = _Group()
        until = time.monotonic() + _GROUP_S
        while self._requests:
            ticket, task, suspect = self._requests.popleft()
            self._current.mark(self._reader, ticket)
            try:
                with _collections_paused():
                    self._add(group, ticket, self._make(task, suspect))
            except (DatasetError, RuntimeError) as failure:  # the latter from stacking what was deferred
                error = failure if isinstance(failure, DatasetError) else blame("collating a batch", failure)
                group.answers.append([messages.FAILED, ticket, str(error), error.index])
                group.nbytes += 4 * len(str(error))
            finally:
                self._current.mark(IDLE, OPENING)
            if len(group.answers) == messages.MAX_GROUP or group.nbytes > messages.GROUP_BYTES:
                break
            if time.monotonic() > until:
                break
        self._send(group)

    def close(self) -> None:
        self.connection.close()
        self._replies.put(None)
        self._catalog.release(self._source)

    def _take_requests(self, header: Any) -> None:
        kind, requests, returned, spares = header
        if kind != messages.MAKE or self._built is None:
            raise ValueError(f"{kind!r} is out of turn")
        # One over, since the reader may see a reply just before it is counted as sent.
        if len(requests) + len(self._requests) + self._queued - self._sent > messages.MAX_UNANSWERED + 1:
            raise ValueError("it asks for too many batches at once")
        size = self._built.maker.size
        for ticket, fields, suspect in requests:
            task = Task(*fields)
            if (
                not all(isinstance(number, int) for number in (ticket, *task[:-1]))
                or not 0 <= ticket < 1 << 63
            ):
                raise ValueError(f"{task} holds more than counts")
            if not _is_within(task, size):
                raise ValueError(f"{task!r:.200} is not within the source's {size} samples")
            self._requests.append((ticket, task, bool(suspect)))
        if self._segments is not None:
            self._segments.take_back(returned, spares)

    def _make(self, task: Task, suspect: bool) -> EncodedBatch:
        assert self._built is not None
        try:
            batch = self._built.maker.make(task, suspect=suspect, defer=self._segments is not None)
            encoded = encode(batch, self._built.classes)
        except DatasetError:
            raise
        except FAILURES as error:
            raise blame("sending a batch", error) from None
        if (
            encoded.nbytes > messages.MAX_BATCH_BYTES
            or len(encoded.outline) > messages.MAX_OUTLINE_BYTES
            or len(encoded.parts) > messages.MAX_BUFFERS
        ):
            raise DatasetError(
                "a batch is over the limit of 16 GiB in 500,000 tensors and 1 GiB of other values; "
                "use a smaller batch size"
            )
        return encoded

    def _add(self, group: _Group, ticket: int, encoded: EncodedBatch) -> None:
        segment = None
        if self._segments is not None and encoded.nbytes >= SHARED_FROM_BYTES:
            with contextlib.suppress(OSError):  # no memfd, or no descriptor left: the socket will do
                segment, descriptors = self._segments.write(encoded)
                group.descriptors += descriptors
        if segment is None:
            group.buffers += encoded.buffers
            group.nbytes += encoded.nbytes + 8 * len(encoded.parts)
        group.nbytes += len(encoded.outline)
        group.answers.append([messages.BATCH, ticket, encoded.outline, encoded.nbytes, segment])

    def _send(self, group: _Group) -> None:
        header = [group.answers, self._segments.dropped() if self._segments else []]
        # Waking the other thread costs as much as a small batch does, so we send what cannot block.
        if self._queued == self._sent and (group.nbytes <= _TINY_BYTES or self._socket_takes(group.nbytes)):
            self.connection.send(header, group.buffers, descriptors=group.descriptors, timeout_s=1.0)
        else:
            self._reply(header, group.buffers, group.descriptors)

    def _socket_takes(self, nbytes: int) -> bool:
        """Whether the kernel would take this much at once. Its bookkeeping may need half of the buffer."""
        descriptor = self.connection.fileno()
        with contextlib.suppress(OSError, ValueError):
            nbytes += int.from_bytes(fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
            if 2 * nbytes > self._send_buffer_bytes:  # it grows as the connection speeds up
                with socket.socket(fileno=os.dup(descriptor)) as sock:
                    self._send_buffer_bytes = sock.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)
            return 2 * nbytes <= self._send_buffer_bytes
        return False

    def _reply(
        self, header: list[Any], buffers: Sequence[Buffer] = (), descriptors: Sequence[int] = ()
    ) -> None:
        self._queued += 1
        self._replies.put((header, buffers, descriptors))

    def _run(self, greeted: _Greeted) -> None:
        try:
            self._greet()
        except (Error, TypeError, ValueError, IndexError) as error:
            if not isinstance(error, PeerError):
                _log.warning("a feeder refused %s: %s", self.connection.peer, error)
            self.connection.close()
            return
        greeted(self)
        # A failed send means that the reader has gone, which the main thread finds out by reading.
        with contextlib.suppress(PeerError):
            while self._send_next():
                self._sent += 1

    def _send_next(self) -> bool:
        reply = self._replies.get()
        if reply is not None:
            self.connection.send(reply[0], reply[1], descriptors=reply[2])
        return reply is not None

    def _greet(self) -> None:
        kind, version, *fields = self.connection.receive(_GREETING_TIMEOUT_S).header
        if kind != messages.OPEN or version not in (messages.VERSION, messages.VERSION_WITH_INDICES):
            refusal = f"the feeder speaks version {messages.VERSION}, not {version!r}: install one gradwire"
            self.connection.send([messages.FAILED, OPENING, refusal, None], timeout_s=1.0)
            raise ProtocolError(refusal)
        self._source, self._reader, wants_segments = fields
        if not (
            isinstance(self._source, str) and isinstance(self._reader, int) and 0 < self._reader < 1 << 63
        ):
            raise ProtocolError("its greeting is malformed")
        if wants_segments and self.connection.is_local:
            self._segments = SegmentWriter()
        self._catalog.hold(self._source, self._download)

    def _download(self) -> memoryview:
        self.connection.send([messages.WANTED], timeout_s=_GREETING_TIMEOUT_S)
        return self.connection.receive(_GREETING_TIMEOUT_S).payloads[0]


@contextlib.contextmanager
def _collections_paused() -> Iterator[None]:
    """A batch's samples all live until it is made, so the garbage collector would walk them over and over."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _is_within(task: Task, size: int) -> bool:
    if task.indices is None:
        return 0 <= task.start < size and task.start <= task.stop <= size
    indices = np.frombuffer(task.indices, "<i8")
    fits = 0 <= task.start <= task.stop < 1 << 62 and len(indices) == max(task.stop - task.start, 1)
    return fits and indices.min() >= 0 and indices.max() < size
