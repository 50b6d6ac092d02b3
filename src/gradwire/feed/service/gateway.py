"""The service's gRPC API, as `proto/feed.proto` defines it."""

import hmac
import secrets
import socket
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence

import grpc

from gradwire.feed.proto import feed_pb2, feed_pb2_grpc
from gradwire.feed.protocol.control import chunks_from, pour_into
from gradwire.feed.protocol.credentials import NONCE_KEY, PROOF_KEY, proof
from gradwire.feed.service.feeder_pool import FeederPool

_NONCES_KEPT = 4096
_CONNECT_TIMEOUT_S = 10.0


class Gateway(feed_pb2_grpc.FeedServiceServicer):
    def __init__(self, pool: FeederPool, sources: Sequence[str], secret: bytes, grpc_only: bool) -> None:
        self._pool = pool
        self._sources = sources
        self._secret = secret
        self._grpc_only = grpc_only
        self._nonces: OrderedDict[bytes, bool] = OrderedDict()
        self._lock = threading.Lock()

    def Challenge(self, request: feed_pb2.ChallengeRequest, context: grpc.ServicerContext) -> feed_pb2.Nonce:
        nonce = secrets.token_bytes(32)
        with self._lock:
            self._nonces[nonce] = True
            if len(self._nonces) > _NONCES_KEPT:
                self._nonces.popitem(last=False)
        return feed_pb2.Nonce(value=nonce)

    def Watch(
        self, request: feed_pb2.WatchRequest, context: grpc.ServicerContext
    ) -> Iterator[feed_pb2.Roster]:
        self._authenticate(context)
        changed = threading.Event()
        unwatch = self._pool.watch(changed.set)
        try:
            context.add_callback(changed.set)
            while context.is_active():
                changed.clear()
                yield self._describe()
                if context.is_active():
                    changed.wait()
        finally:
            unwatch()

    def Tunnel(
        self, chunks: Iterator[feed_pb2.Chunk], context: grpc.ServicerContext
    ) -> Iterator[feed_pb2.Chunk]:
        self._authenticate(context)
        port = next(chunks, feed_pb2.Chunk()).port
        # Only our own feeders: this is no proxy.
        endpoints = [p.endpoint for p in self._pool.feeders.values() if p.endpoint.port == port]
        if not endpoints:
            context.abort(grpc.StatusCode.NOT_FOUND, f"no feeder listens on port {port}")
        try:
            sock = socket.create_connection((endpoints[0].address, port), _CONNECT_TIMEOUT_S)
        except OSError as error:
            context.abort(grpc.StatusCode.UNAVAILABLE, f"the feeder on port {port} is restarting ({error})")
        with sock:
            sock.settimeout(None)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=pour_into, args=(sock, chunks), daemon=True).start()
            yield from chunks_from(sock)

    def _authenticate(self, context: grpc.ServicerContext) -> None:
        metadata = dict(context.invocation_metadata())
        nonce, offered = metadata.get(NONCE_KEY, b""), metadata.get(PROOF_KEY, b"")
        if not hmac.compare_digest(offered, proof(self._secret, nonce)):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "this call does not prove the service's secret")
        with self._lock:
            fresh = self._nonces.pop(nonce, False)
        if not fresh:
            context.abort(grpc.StatusCode.ABORTED, "this nonce is used or stale; ask for another")

    def _describe(self) -> feed_pb2.Roster:
        feeders = [
            feed_pb2.Feeder(
                port=info.endpoint.port,
                local_name=info.endpoint.local_name,
                crashes=[feed_pb2.Crash(**crash._asdict()) for crash in info.crashes],
            )
            for _, info in sorted(self._pool.feeders.items())
        ]
        return feed_pb2.Roster(sources=self._sources, feeders=feeders, grpc_only=self._grpc_only)
