"""Where a listener is, and how to reach it."""

import socket
from typing import NamedTuple

from gradwire.errors import DeadlineError, PeerError
from gradwire.runtime.clock import Deadline
from gradwire.wire import handshake
from gradwire.wire.connection import Connection
from gradwire.wire.forks import close_in_children
from gradwire.wire.frames import Limits

_PROBE_TIMEOUT_S = 60.0


class Endpoint(NamedTuple):
    """Plain data: it travels in headers as a list, and `Endpoint(*that)` restores it."""

    address: str
    port: int
    local_name: str = ""  # of an abstract Unix socket, which leaves no file behind

    def is_local(self) -> bool:
        """Whether the listener is on this host, as `connect` would find. Sends nothing."""
        sock = _connect_locally(self.local_name, _PROBE_TIMEOUT_S) if self.local_name else None
        if sock is not None:
            sock.close()
        return sock is not None

    def __str__(self) -> str:
        return f"[{self.address}]:{self.port}" if ":" in self.address else f"{self.address}:{self.port}"


def connect(
    endpoint: Endpoint,
    secret: bytes,
    *,
    generation: int = 0,
    peer: str | None = None,
    timeout_s: float = 60.0,
    force_tcp: bool = False,
    limits: Limits | None = None,
) -> Connection:
    """One attempt at an authenticated connection; `peer` is how errors name the other end.

    The listener's Unix socket is tried first. Reaching it proves that the two processes share a host,
    which equal host names do not.
    """
    peer = f"{peer} at {endpoint}" if peer else str(endpoint)
    deadline = Deadline(timeout_s)
    sock = None
    try:
        if endpoint.local_name and not force_tcp:
            sock = _connect_locally(endpoint.local_name, timeout_s)
        sock = sock or socket.create_connection((endpoint.address, endpoint.port), timeout_s)
        close_in_children(sock).settimeout(max(deadline.left_s, 0.01))
        handshake.introduce(sock, secret, generation, peer)
        return Connection(sock, peer, limits or Limits())
    except BaseException as error:
        if sock is not None:
            sock.close()
        if isinstance(error, TimeoutError):
            raise DeadlineError(f"{peer} did not answer within {timeout_s:g} s") from None
        if isinstance(error, OSError):
            raise PeerError(f"cannot reach {peer}: {error.strerror or error}") from None
        raise


def _connect_locally(name: str, timeout_s: float) -> socket.socket | None:
    sock = socket.socket(socket.AF_UNIX)
    sock.settimeout(timeout_s)
    try:
        sock.connect(f"\0{name}")
    except OSError:
        sock.close()
        return None
    return sock
