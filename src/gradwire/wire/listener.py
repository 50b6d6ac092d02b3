"""Accepts connections, and hands on only those that prove the secret."""

import contextlib
import queue
import secrets
import selectors
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass

from gradwire.errors import DeadlineError, Error, UsageError
from gradwire.runtime.clock import POLL_S, Deadline
from gradwire.runtime.threads import Background
from gradwire.wire import handshake
from gradwire.wire.connection import Connection
from gradwire.wire.endpoint import Endpoint
from gradwire.wire.forks import close_in_children
from gradwire.wire.frames import Limits

_BACKLOG = 4096
_HANDSHAKE_TIMEOUT_S = 60.0


@dataclass
class _Caller:
    challenge: bytes
    deadline: Deadline
    name: str
    answer: bytes = b""


class Listener:
    """Listens on TCP and, where the system has them, on an abstract Unix socket.

    One thread runs all handshakes without blocking, so a silent caller delays nobody. That thread passes
    each proven connection to `on_connection`, which must return promptly; without it they queue for `accept`.
    `generation` is the only one served, or None for any, and may be assigned later.
    """

    def __init__(
        self,
        secret: bytes,
        *,
        address: str = "127.0.0.1",
        port: int = 0,
        generation: int | None = None,
        limits: Limits | None = None,
        on_connection: Callable[[Connection], None] | None = None,
    ) -> None:
        if not secret:
            raise UsageError("a listener needs a secret that is not empty")
        self.generation = generation
        self._secret = secret
        self._limits = limits or Limits()
        self._accepted: queue.Queue[Connection] = queue.Queue(_BACKLOG)
        self._on_connection = on_connection or self._enqueue
        self._callers: dict[socket.socket, _Caller] = {}  # oldest first
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        try:
            tcp = socket.create_server((address, port), family=family, backlog=_BACKLOG)
        except OSError as error:
            raise Error(f"cannot listen on {address}:{port} ({error}); choose another address") from error
        self._sockets = [tcp]
        self.endpoint = Endpoint(address, tcp.getsockname()[1], self._listen_locally())
        self._stop, self._stopped = map(close_in_children, socket.socketpair())
        self._selector = selectors.DefaultSelector()
        for sock in (*self._sockets, self._stopped):
            close_in_children(sock).setblocking(False)
            self._selector.register(sock, selectors.EVENT_READ)
        self._thread = Background("listener", self._serve)

    def __enter__(self) -> "Listener":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def accept(self, timeout_s: float) -> Connection:
        deadline = Deadline(timeout_s)
        while True:
            with contextlib.suppress(queue.Empty):
                return self._accepted.get(timeout=deadline.sleep_s)
            if deadline.has_passed:
                raise DeadlineError(f"nobody connected to {self.endpoint} within {timeout_s:g} s")

    def close(self) -> None:
        """Stops listening. Connections that were handed on stay open."""
        self._stop.close()
        self._thread.join(5)

    def _listen_locally(self) -> str:
        name = f"gradwire-{secrets.token_hex(12)}"
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.bind(f"\0{name}")
            sock.listen(_BACKLOG)
        except (OSError, ValueError):
            sock.close()
            return ""
        self._sockets.append(sock)
        return name

    def _enqueue(self, connection: Connection) -> None:
        try:
            self._accepted.put_nowait(connection)
        except queue.Full:
            connection.close()

    def _serve(self) -> None:
        try:
            while True:
                ready = {key.fileobj for key, _ in self._selector.select(POLL_S if self._callers else None)}
                if self._stopped in ready:
                    return
                for sock in ready:
                    assert isinstance(sock, socket.socket)
                    if sock in self._callers:
                        self._read_answer(sock)
                    else:
                        self._challenge(sock)
                self._drop_overdue()
        finally:
            for sock in (*self._sockets, *self._callers, self._stopped):
                sock.close()
            self._selector.close()
            while not self._accepted.empty():
                self._accepted.get_nowait().close()

    def _challenge(self, listening: socket.socket) -> None:
        try:
            sock, address = listening.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:
            time.sleep(0.05)  # out of descriptors: the caller stays in the backlog until some are free
            return
        name = f"{address[0]}:{address[1]}" if isinstance(address, tuple) else "a process on this host"
        caller = _Caller(handshake.new_challenge(), Deadline(_HANDSHAKE_TIMEOUT_S), name)
        close_in_children(sock).setblocking(False)
        self._callers[sock] = caller
        self._selector.register(sock, selectors.EVENT_READ)
        with contextlib.suppress(OSError):  # reading the answer meets the same error
            sock.send(caller.challenge)

    def _read_answer(self, sock: socket.socket) -> None:
        caller = self._callers[sock]
        connection = None
        with contextlib.suppress(OSError):
            more = sock.recv(handshake.ANSWER_BYTES - len(caller.answer))
            caller.answer += more
            if more and len(caller.answer) < handshake.ANSWER_BYTES:
                return
            if more:
                proven, reply = handshake.judge(
                    self._secret, self.generation, caller.challenge, caller.answer
                )
                sock.send(reply)
                connection = Connection(sock, caller.name, self._limits) if proven else None
        self._forget(sock)
        if connection is None:
            sock.close()
        else:
            self._on_connection(connection)

    def _drop_overdue(self) -> None:
        while self._callers:
            sock, caller = next(iter(self._callers.items()))
            if not caller.deadline.has_passed and len(self._callers) <= _BACKLOG:
                return
            self._forget(sock)
            sock.close()

    def _forget(self, sock: socket.socket) -> None:
        self._selector.unregister(sock)
        del self._callers[sock]
