"""One connection for the stores that tables make for themselves, however many there are.

Each store keeps a shard of its own, so its optimizer, its barriers and its checkpoint files are as if it had
the connection to itself. `protocol` describes the frames.
"""

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from gradwire.errors import Error, PeerError
from gradwire.kv import protocol
from gradwire.kv.client.connections import ShardLink
from gradwire.kv.placement import Payloads
from gradwire.kv.protocol import Mode, StoreId


class _Part(NamedTuple):
    link: int
    operation: str
    arguments: Any
    inputs: Payloads
    outputs: Payloads
    reply: bool


class _Held(threading.local):
    connections: "list[SharedConnection] | None" = None


_held = _Held()


@contextlib.contextmanager
def in_one_frame() -> Iterator[None]:
    """What this thread sends on a shared connection leaves together, at the end. Keep the inputs till then.

    A failure to send is raised by the next call on each link.
    """
    held: list[SharedConnection] = []
    _held.connections = held
    try:
        yield
    finally:
        _held.connections = None
        for connection in held:
            with contextlib.suppress(Error):
                connection.flush()


class SharedConnection:
    """One thread at a time may use its links. But a link may be closed at any moment, by any thread.

    The garbage collector does that, perhaps in the middle of another link's request. So a goodbye never
    waits for `_is_in_use`: if that is taken, whoever has it sends the goodbye afterwards.
    """

    def __init__(self, carrier: ShardLink) -> None:
        self._carrier = carrier
        self._numbers = itertools.count()
        self._open: set[int] = set()
        self._opening = threading.RLock()  # keeps a new link from joining as the last one ends the connection
        self._is_in_use = threading.Lock()
        self._goodbyes: deque[tuple[int, bool]] = deque()
        self._unsent: deque[_Part] = deque()
        self._awaited: list[int] = []  # the links whose replies the next frame holds
        self._replies: dict[int, Any] = {}
        self._failure: str | None = None

    def open_link(self, store: StoreId, mode: Mode, *, is_main: bool) -> ShardLink | None:
        """None if the connection has ended."""
        number = next(self._numbers)
        with self._opening:
            self._open.add(number)
            if self._failure is not None:
                self._open.discard(number)
                return None
        link = _SharedLink(self, number)
        try:
            link.send(protocol.OPEN_LINK, (store, mode, is_main), (), (), True)
            link.receive()
        except BaseException:
            link.close()
            raise
        return link

    def close_link(self, link: int, *, regrouping: bool) -> None:
        self._open.discard(link)
        self._goodbyes.append((link, not regrouping))
        self._say_goodbyes()
        with self._opening:
            if self._open:
                return
            self._failure = self._failure or "the store is closed"
        self._carrier.close(regrouping=regrouping)

    def send(self, part: _Part) -> None:
        if part.link not in self._open:
            raise PeerError("the store is closed")
        if self._failure is not None:
            raise PeerError(self._failure)
        self._unsent.append(part)
        if _held.connections is None:
            self.flush()
        elif self not in _held.connections:
            _held.connections.append(self)

    def flush(self) -> None:
        """Stops at a frame that wants a reply. If that is left unread, the carrier refuses the next."""
        with self._using():
            while self._unsent:
                self._send_frame()
                if self._awaited:
                    break

    def receive(self, link: int) -> Any:
        while link not in self._replies:
            if self._failure is not None:
                raise PeerError(self._failure)
            if self._awaited or not self._unsent:
                with self._using():
                    self._replies.update(zip(self._awaited, self._carrier.receive(), strict=False))
                    self._awaited = []
            self.flush()
        error, result = self._replies.pop(link)
        if error is not None:
            raise protocol.unpack_error(error)
        return result

    def _send_frame(self) -> None:
        operation, nbytes = self._unsent[0].operation, 0
        parts: list[_Part] = []
        inputs: list[Any] = []
        outputs: list[Any] = []
        while self._unsent and (part := self._unsent[0]).operation == operation:
            nbytes += sum([payload.nbytes for payload in (*part.inputs, *part.outputs)])
            count = len(inputs) + len(outputs) + len(part.inputs) + len(part.outputs)
            if parts and (nbytes > protocol.BATCH_BYTES or count > protocol.BATCH_ITEMS):
                break
            parts.append(self._unsent.popleft())
            inputs += part.inputs
            outputs += part.outputs
            self._replies.pop(part.link, None)  # of a call that was interrupted
        self._awaited = [part.link for part in parts if part.reply]
        header = [
            (part.link, part.arguments, len(part.inputs), len(part.outputs), part.reply) for part in parts
        ]
        self._carrier.send(operation, header, inputs, outputs, bool(self._awaited))

    @contextlib.contextmanager
    def _using(self) -> Iterator[None]:
        try:
            with self._is_in_use:
                yield
        except Error as error:  # a store's own errors come as replies, so this one is the connection's
            self._failure = self._failure or str(error)
            self._unsent.clear()
            raise
        self._say_goodbyes()

    def _say_goodbyes(self) -> None:
        while self._goodbyes and self._is_in_use.acquire(blocking=False):
            try:
                if self._awaited or self._unsent or self._failure is not None:
                    return
                goodbyes = [self._goodbyes.popleft() for _ in range(len(self._goodbyes))]
                parts = [(link, (is_for_good,), 0, 0, False) for link, is_for_good in goodbyes]
                self._carrier.send(protocol.CLOSE_LINK, parts, (), (), False)
            except Error as error:
                self._failure = str(error)
            finally:
                self._is_in_use.release()


class _SharedLink(ShardLink):
    def __init__(self, connection: SharedConnection, number: int) -> None:
        super().__init__()
        self._connection, self._number = connection, number
        self._is_closed = False

    def send(self, operation: str, arguments: Any, inputs: Payloads, outputs: Payloads, reply: bool) -> None:
        self._connection.send(_Part(self._number, operation, arguments, inputs, outputs, reply))

    def receive(self) -> Any:
        return self._connection.receive(self._number)

    def close(self, *, regrouping: bool = False) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._connection.close_link(self._number, regrouping=regrouping)
