"""The gRPC methods of `proto/feed.proto`, and the tunnel that one of them carries."""

import contextlib
import socket
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import grpc

from gradwire.feed.proto.feed_pb2 import ChallengeRequest, Chunk, Nonce, Roster, WatchRequest

_CHUNK_BYTES = 1 << 20

# Pings find a host that has vanished without closing its connections.
KEEPALIVE = (
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
)


class Method(NamedTuple):
    service: str
    name: str
    arity: str  # as gRPC spells it
    request: Any
    response: Any

    def call(self, channel: grpc.Channel, request: Any, **options: Any) -> Any:
        path, bind = f"/{self.service}/{self.name}", getattr(channel, self.arity)
        return bind(path, self.request.SerializeToString, self.response.FromString)(request, **options)

    def handler(self, answer: Callable[[Any, grpc.ServicerContext], Any]) -> grpc.GenericRpcHandler:
        wrap = getattr(grpc, f"{self.arity}_rpc_method_handler")
        handler = wrap(answer, self.request.FromString, self.response.SerializeToString)
        return grpc.method_handlers_generic_handler(self.service, {self.name: handler})


SERVICE = "gradwire.feed.v1.FeedService"
CHALLENGE = Method(SERVICE, "Challenge", "unary_unary", ChallengeRequest, Nonce)
WATCH = Method(SERVICE, "Watch", "unary_stream", WatchRequest, Roster)
TUNNEL = Method(SERVICE, "Tunnel", "stream_stream", Chunk, Chunk)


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
