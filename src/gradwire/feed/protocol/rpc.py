"""Both ends of a tunnel copy bytes between a socket and a gRPC stream."""

import contextlib
import socket
from collections.abc import Iterable, Iterator

import grpc

from gradwire.feed.proto.feed_pb2 import Chunk

_CHUNK_BYTES = 1 << 20

# Pings find a host that has vanished without closing its connections.
KEEPALIVE = (
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
)


def chunks_from(sock: socket.socket) -> Iterator[Chunk]:
    with contextlib.suppress(OSError):
        while data := sock.recv(_CHUNK_BYTES):
            yield Chunk(data=data)


def pour_into(sock: socket.socket, chunks: Iterable[Chunk]) -> None:
    """Returns when either side has ended, and then ends `chunks_from(sock)` too."""
    with contextlib.suppress(OSError, grpc.RpcError):
        for chunk in chunks:
            sock.sendall(chunk.data)
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
