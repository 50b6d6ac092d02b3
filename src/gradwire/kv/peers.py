"""What both ends of a shard's connection do: find the other, tune the socket, and learn of its end."""

import contextlib
import errno
import os
import resource
import select
import socket
import time

from gradwire.errors import Error
from gradwire.job import Role
from gradwire.membership import Member
from gradwire.runtime.clock import Deadline
from gradwire.wire import Connection

_WAIT_MS = 200
_NEWS_TIMEOUT_S = 1.5
_LOOPBACK_BUFFER_BYTES = 512 << 10
_UNIX_BUFFER_BYTES = 4 << 20
# A connection takes up to five at each end. The rest are for others that arrive at the same moment.
_SPARE_DESCRIPTORS = 24
FEWER_STORES = "or create fewer stores: tables need none of their own, and one store holds any number of keys"


def address_key(role: Role, rank: int) -> str:
    return f"kv/{role}/{rank}"


def require_descriptors(label: str) -> None:
    """Call before taking on a connection. Half way through, the lack would look like a lost peer."""
    taken: list[int] = []
    try:
        while len(taken) < _SPARE_DESCRIPTORS:
            taken.append(os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
            raise Error(
                f"{label} is running out of file descriptors, of which it may have {limit}; "
                f"raise `ulimit -n`, {FEWER_STORES}"
            ) from None
    finally:
        for descriptor in taken:
            os.close(descriptor)


def await_departure(member: Member, role: Role, rank: int) -> str | None:
    """How a process ended. The news can trail the end of its connection."""
    deadline = Deadline(_NEWS_TIMEOUT_S)
    while not (how := member.departure(role, rank)) and not deadline.has_passed:
        if member.settings.elastic and member.disruption:
            break
        time.sleep(0.02)
    return how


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


def widen(connection: Connection) -> None:
    """For a Unix socket that carries rows: with the default buffer, its ends take turns every 200 KB."""
    if connection.is_local:
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(connection.fileno())) as sock:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _UNIX_BUFFER_BYTES)
