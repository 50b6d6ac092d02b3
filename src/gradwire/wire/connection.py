"""One authenticated, ordered stream of frames."""

import contextlib
import os
import select
import socket
import threading
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from gradwire.errors import DeadlineError, PeerError, ProtocolError
from gradwire.runtime.clock import POLL_S, Deadline
from gradwire.wire import frames
from gradwire.wire.frames import Buffer, Frame, Head, Limits

_READ_BYTES = 64 << 10
_DIRECT_READ_BYTES = 16 << 10
_MAX_VECTORS = 512
_NEVER = Deadline(None)
_ANCILLARY_BYTES = socket.CMSG_SPACE(4 * frames.MAX_DESCRIPTORS)

# A host that vanishes sends no end-of-stream. Its kernel answers probes however busy the process is.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}


class Connection:
    """Frames to and from one peer. Any thread may send; one thread at a time may receive.

    A wait ends with `PeerError` when the peer closes, dies or stops answering keepalive probes, and with
    `DeadlineError` after `timeout_s`. `liveness_check`, if set, runs five times a second during a wait and
    may raise to end it. A wait that ends within a frame closes the connection, whose stream is then torn;
    one that ends between frames leaves it usable.
    """

    def __init__(self, sock: socket.socket, peer: str, limits: Limits) -> None:
        self.peer = peer  # how errors name the other end; owners replace it once they know better
        self.limits = limits
        self.liveness_check: Callable[[], None] | None = None
        self.is_local = sock.family == socket.AF_UNIX
        self._socket = sock
        self._pid = os.getpid()
        self._send_lock = threading.Lock()
        self._buffered = bytearray()
        self._descriptors: deque[int] = deque()
        self._unfinished: Head | None = None
        sock.setblocking(False)
        if not self.is_local:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in _KEEPALIVE.items():
                if hasattr(socket, option):
                    sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)

    def __enter__(self) -> "Connection":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def fileno(self) -> int:
        return self._socket.fileno()

    @property
    def local_address(self) -> str | None:
        """Our own address on a TCP connection."""
        return None if self.is_local else str(self._socket.getsockname()[0])

    @property
    def has_buffered(self) -> bool:
        """Whether bytes were read ahead. A selector does not report those."""
        return bool(self._buffered)

    def interrupt(self) -> None:
        """Ends the stream, but keeps the descriptor, so that a poller reports it. `close` must follow."""
        if self._pid == os.getpid():
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Ends the connection, and wakes any thread that waits on it. May be repeated."""
        self.interrupt()
        self._socket.close()
        while self._descriptors:
            os.close(self._descriptors.pop())

    def send(
        self,
        header: Any,
        payloads: Sequence[Buffer] = (),
        *,
        descriptors: Sequence[int] = (),
        timeout_s: float | None = None,
    ) -> None:
        """Sends one frame without copying its payloads. Descriptors need `is_local`, and stay ours."""
        views = [frames.byte_view(payload) for payload in payloads]
        head = frames.encode_head(header, [len(view) for view in views], len(descriptors))
        unsent = [memoryview(head), *(view for view in views if view)]
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", descriptors))] if descriptors else []
        deadline = _deadline(timeout_s)
        first = 0
        with self._send_lock:
            try:
                while first < len(unsent):
                    try:
                        sent = self._socket.sendmsg(unsent[first : first + _MAX_VECTORS], rights)
                    except BlockingIOError:
                        self._wait(select.POLLOUT, deadline)
                        continue
                    except OSError as error:
                        raise self._lost(error) from None
                    rights = []
                    while first < len(unsent) and sent >= len(unsent[first]):
                        sent -= len(unsent[first])
                        first += 1
                    if sent:
                        unsent[first] = unsent[first][sent:]
            except PeerError:
                raise  # frames that the peer sent before it left can still be read
            except BaseException:
                self.close()
                raise

    def receive(self, timeout_s: float | None = None) -> Frame:
        """The next frame, with its payloads in new buffers."""
        head = self.receive_head(timeout_s)
        payloads = [memoryview(bytearray(size)) for size in head.sizes]
        for payload in payloads:
            self.receive_into(payload, timeout_s)
        return Frame(head.header, payloads, head.descriptors)

    def receive_head(self, timeout_s: float | None = None) -> Head:
        """The next frame's head. The caller must then take exactly `sum(sizes)` bytes with `receive_into`."""
        deadline = _deadline(timeout_s)
        while (head := self._take_head()) is None:
            if not self._read_ahead():
                self._wait(select.POLLIN, deadline)
        return head

    def receive_into(self, buffer: Buffer, timeout_s: float | None = None) -> None:
        """Fills `buffer` with the next payload bytes, straight from the socket when it is large."""
        unfilled = frames.byte_view(buffer)
        deadline = _deadline(timeout_s)
        try:
            while unfilled:
                if self._buffered:
                    count = min(len(unfilled), len(self._buffered))
                    unfilled[:count] = self._take(count)
                elif len(unfilled) >= _DIRECT_READ_BYTES:
                    count = self._read_into(unfilled)
                elif self._read_ahead():
                    continue
                else:
                    count = 0
                if not count:
                    self._wait(select.POLLIN, deadline)
                unfilled = unfilled[count:]
        except BaseException:
            self.close()
            raise

    def receive_nowait(self) -> Frame | None:
        """The next frame if all of it has arrived. For event loops: call until it gives None."""
        while True:
            head = self._unfinished = self._unfinished or self._take_head()
            if head and len(self._buffered) >= sum(head.sizes):
                self._unfinished = None
                return Frame(head.header, [memoryview(self._take(n)) for n in head.sizes], head.descriptors)
            if not self._read_ahead():
                return None

    def _take(self, count: int) -> bytearray:
        taken = self._buffered[:count]
        del self._buffered[:count]
        return taken

    def _take_head(self) -> Head | None:
        if len(self._buffered) < frames.PREFIX.size:
            return None
        try:
            length = frames.head_length(self._buffered, self.limits)
            if len(self._buffered) < length:
                return None
            header, sizes, descriptor_count = frames.decode_head(self._take(length), self.limits)
            if descriptor_count > len(self._descriptors):
                raise ProtocolError("a frame lacks its file descriptors (check `ulimit -n`)")
        except ProtocolError as error:
            self.close()
            raise ProtocolError(f"refused a frame from {self.peer}: {error}") from None
        return Head(header, sizes, [self._descriptors.popleft() for _ in range(descriptor_count)])

    def _read_ahead(self) -> bool:
        try:
            data, ancillary, _, _ = self._socket.recvmsg(_READ_BYTES, _ANCILLARY_BYTES)
        except BlockingIOError:
            return False
        except OSError as error:
            raise self._lost(error) from None
        for _, _, packed in ancillary:
            for descriptor in array("i", packed):
                os.set_inheritable(descriptor, False)
                self._descriptors.append(descriptor)
        if len(self._descriptors) > 2 * frames.MAX_DESCRIPTORS:
            self.close()
            raise ProtocolError(f"{self.peer} sent file descriptors that belong to no frame")
        if not data:
            raise self._lost(None)
        self._buffered += data
        return True

    def _read_into(self, view: memoryview) -> int:
        try:
            count = self._socket.recv_into(view)
        except BlockingIOError:
            return 0
        except OSError as error:
            raise self._lost(error) from None
        if not count:
            raise self._lost(None)
        return count

    def _wait(self, event: int, deadline: Deadline) -> None:
        poller = select.poll()
        while (descriptor := self.fileno()) >= 0:
            poller.register(descriptor, event)
            # Most waits are short, and those without a deadline need not read the clock.
            if poller.poll(1000 * (POLL_S if deadline is _NEVER else deadline.sleep_s)):
                return
            if self.liveness_check is not None:
                self.liveness_check()
            if deadline.has_passed:
                raise DeadlineError(f"{self.peer} did not answer in time")
        raise self._lost(None)

    def _lost(self, error: OSError | None) -> PeerError:
        cause = f" ({error.strerror})" if error and error.strerror else ""
        return PeerError(f"the connection to {self.peer} ended{cause}")


def _deadline(timeout_s: float | None) -> Deadline:
    return _NEVER if timeout_s is None else Deadline(timeout_s)
