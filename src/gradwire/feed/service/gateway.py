"""The service's gRPC API, as `proto/feed.proto` defines it."""

import hmac
import secrets
import socket
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence

import grpc

from gradwire.feed.client.feeder_pool import FeederPool
from gradwire.feed.proto.feed_pb2 import ChallengeRequest, Chunk, Crash, Feeder, Nonce, Roster, WatchRequest
from gradwire.feed.protocol.credentials import NONCE_KEY, PROOF_KEY, proof
from gradwire.feed.protocol.rpc import CHALLENGE, TUNNEL, WATCH, chunks_from, pour_into
from gradwire.runtime.threads import Background

_NONCES_KEPT = 4096
_CONNECT_TIMEOUT_S = 10.0


class Gateway:
    def __init__(self, pool: FeederPool, sources: Sequence[str], secret: bytes, grpc_only: bool) -> None:
        self._pool = pool
        self._sources = sources
        self._secret = secret
        self._grpc_only = grpc_only
        self._nonces: OrderedDict[bytes, bool] = OrderedDict()
        self._lock = threading.Lock()

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        return [CHALLENGE.handler(self._challenge), WATCH.handler(self._watch), TUNNEL.handler(self._tunnel)]

    def _challenge(self, request: ChallengeRequest, context: grpc.ServicerContext) -> Nonce:
        nonce = secrets.token_bytes(32)
        with self._lock:
            self._nonces[nonce] = True
            if len(self._nonces) > _NONCES_KEPT:
                self._nonces.popitem(last=False)
        return Nonce(value=nonce)

    def _watch(self, request: WatchRequest, context: grpc.ServicerContext) -> Iterator[Roster]:
        self._authenticate(context)
        changed = threading.Event()
        self._pool.watch(notice := lambda name, info: changed.set())
        try:
            context.add_callback(changed.set)
            while context.is_active():
                changed.clear()
                yield self._describe()
                if context.is_active():
                    changed.wait()
        finally:
            self._pool.unwatch(notice)

    def _tunnel(self, chunks: Iterator[Chunk], context: grpc.ServicerContext) -> Iterator[Chunk]:
        self._authenticate(context)
        port = next(chunks, Chunk()).port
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
            Background("feed-tunnel", pour_into, sock, chunks)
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

    def _describe(self) -> Roster:
        feeders = [
            Feeder(
                port=info.endpoint.port,
                local_name=info.endpoint.local_name,
                crashes=[Crash(**crash._asdict()) for crash in info.crashes],
            )
            for _, info in sorted(self._pool.feeders.items())
        ]
        return Roster(sources=self._sources, feeders=feeders, grpc_only=self._grpc_only)
