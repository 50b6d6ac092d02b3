"""Keeps our sockets out of forked children.

A peer learns of a death from the end of its connection. A DataLoader's child that held a copy of the socket
would keep a dead worker looking alive.
"""

import socket
import weakref

from gradwire.runtime.context import context


class _OpenSockets(weakref.WeakSet[socket.socket]):
    """The process's own, in `context`."""


def close_in_children(sock: socket.socket) -> socket.socket:
    context.part(_OpenSockets).add(sock)
    context.on_fork(_close_inherited)
    return sock


def _close_inherited() -> None:
    for sock in list(context.part(_OpenSockets)):
        sock.close()
