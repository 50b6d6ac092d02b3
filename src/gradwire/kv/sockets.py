"""Two economies on a shard's connections."""

import contextlib
import os
import select
import socket

from gradwire.wire import Connection

_WAIT_MS = 200
_LOOPBACK_BUFFER_BYTES = 512 << 10


def new_poller(connection: Connection) -> select.poll:
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return poller


def await_input(connection: Connection, poller: select.poll) -> None:
    """A frame is seldom there already, so this spares the read that would find nothing. May return early."""
    if not connection.has_buffered:
        poller.poll(_WAIT_MS)


def tune(connection: Connection) -> None:
    """TCP within a host has no network to pace for, and a small window keeps its bytes in cache."""
    if connection.is_local:
        return
    with contextlib.suppress(OSError), socket.socket(fileno=os.dup(connection.fileno())) as sock:
        if sock.getsockname()[0] == sock.getpeername()[0]:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _LOOPBACK_BUFFER_BYTES)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
