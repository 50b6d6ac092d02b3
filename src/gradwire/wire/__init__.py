"""Authenticated frames between processes, and shared memory within a host. For every process; no torch."""

from gradwire.wire.connection import Connection
from gradwire.wire.endpoint import Endpoint, connect
from gradwire.wire.frames import Buffer, Frame, Head, Limits
from gradwire.wire.listener import Listener
from gradwire.wire.shared_memory import SharedMemory

__all__ = [
    "Buffer",
    "Connection",
    "Endpoint",
    "Frame",
    "Head",
    "Limits",
    "Listener",
    "SharedMemory",
    "connect",
]
