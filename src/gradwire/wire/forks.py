"""Keeps our sockets out of forked children.

A peer learns of a death from the end of its connection. A DataLoader's child that held a copy of the socket
would keep a dead worker looking alive.
"""

import os
import socket
import weakref
from functools import cache


@cache
def _tracked() -> "weakref.WeakSet[socket.socket]":
    sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()

    def close_copies() -> None:
        for inherited in list(sockets):
            inherited.close()

    os.register_at_fork(after_in_child=close_copies)
    return sockets


def close_in_children(sock: socket.socket) -> socket.socket:
    _tracked().add(sock)
    return sock
