"""The gRPC client of one service: finds its feeders, and tunnels to them if need be."""

import itertools
import logging
import socket
import threading
import time

import grpc

from gradwire.errors import AuthenticationError, Error, PeerError, ProtocolError, UsageError
from gradwire.feed.client.directory import FeederDirectory, Notice
from gradwire.feed.proto.feed_pb2 import ChallengeRequest, Chunk, Roster, WatchRequest
from gradwire.feed.protocol import rpc
from gradwire.feed.protocol.credentials import NONCE_KEY, PROOF_KEY, proof
from gradwire.feed.protocol.messages import READER_LIMITS, FeederCrash, FeederInfo
from gradwire.runtime import clock
from gradwire.runtime.threads import Background
from gradwire.wire import Connection, Endpoint, handshake
from gradwire.wire.forks import close_in_children

_RETRY_S = 0.2
_CALL_TIMEOUT_S = 30.0
_DIRECT_TIMEOUT_S = 10.0
_BACKOFF = (("grpc.initial_reconnect_backoff_ms", 100), ("grpc.max_reconnect_backoff_ms", 1000))

_log = logging.getLogger("gradwire.feed")


class ServiceDirectory(FeederDirectory):
    """Follows the service's roster on a thread, through restarts of the service."""

    def __init__(
        self,
        endpoint: Endpoint,
        force_tcp: bool,
        *,
        secret: bytes,
        name: str | None,
        grpc_only: bool,
        authority: bytes | None,
        connect_timeout_s: float,
    ) -> None:
        super().__init__(name or "", secret, force_tcp)
        self._endpoint = endpoint
        self._name = name
        self._wants_tunnel = self._tunnels = grpc_only
        self._connect_timeout_s = connect_timeout_s
        options = (*rpc.KEEPALIVE, *_BACKOFF)
        if authority is None:
            self._channel = grpc.insecure_channel(str(endpoint), options)
        else:
            credentials = grpc.ssl_channel_credentials(authority)
            self._channel = grpc.secure_channel(str(endpoint), credentials, options)
        self._closed = threading.Event()
        self._refusal: Error | None = None
        self._names: set[str] = set()
        self._trouble = "no answer"
        self._out_of_reach_since: float | None = time.monotonic()

    def watch(self, notice: Notice) -> None:
        Background("feed-roster", self._follow, notice)

    def connect(self, name: str, endpoint: Endpoint, timeout_s: float = _DIRECT_TIMEOUT_S) -> Connection:
        if self._tunnels:
            return self._tunnel(name, endpoint.port)
        try:
            return super().connect(name, endpoint, timeout_s)
        except Error as error:  # a firewall, or a forwarded port with something else beside it
            connection = self._tunnel(name, endpoint.port)
            _log.warning("%s, so its batches take the slower way through gRPC", error)
            return connection

    def absence(self) -> str | None:
        if self._refusal is not None:
            raise self._refusal
        since = self._out_of_reach_since
        if since is None or clock.since(since) < self._connect_timeout_s:
            return None
        return (
            f"the service at {self._endpoint} has been out of reach for {self._connect_timeout_s:g} s "
            f"({self._trouble}); check that it runs, its --bind, and that both ends agree on TLS"
        )

    def close(self) -> None:
        self._closed.set()
        self._channel.close()

    def _follow(self, notice: Notice) -> None:
        while not self._closed.is_set() and self._refusal is None:
            try:
                for roster in rpc.WATCH.call(self._channel, WatchRequest(), metadata=self._credentials()):
                    self._learn(roster, notice)
            except grpc.RpcError as error:
                self._trouble = error.details()
                if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                    self._refusal = AuthenticationError(
                        f"the service at {self._endpoint} refused our secret; use its --secret-file"
                    )
                elif error.code() == grpc.StatusCode.UNIMPLEMENTED:
                    self._refusal = ProtocolError(
                        f"{self._endpoint} is no feed service of ours; for AWS's, use gw.feed.AwsReader"
                    )
            except UsageError as error:
                self._refusal = error
            except ValueError:  # the channel was closed
                return
            self._out_of_reach_since = self._out_of_reach_since or time.monotonic()
            self._closed.wait(_RETRY_S)

    def _learn(self, roster: Roster, notice: Notice) -> None:
        source = self._name or (roster.sources[0] if len(roster.sources) == 1 else None)
        if source is None or source not in roster.sources:
            raise UsageError(
                f"the service at {self._endpoint} serves {', '.join(roster.sources)}: "
                f"pass one of them as name, not {self._name!r}"
            )
        self.source = source
        self._tunnels = self._wants_tunnel or roster.grpc_only
        self._out_of_reach_since = None
        names = set()
        for number, feeder in enumerate(roster.feeders):
            crashes = tuple(FeederCrash(c.pid, c.how, c.reader, c.ticket, c.sample) for c in feeder.crashes)
            names.add(name := f"feeder {number} of {self._endpoint}")
            endpoint = Endpoint(self._endpoint.address, feeder.port, feeder.local_name)
            notice(name, FeederInfo(endpoint, crashes))
        for name in self._names - names:
            notice(name, None)
        self._names = names

    def _credentials(self) -> tuple[tuple[str, bytes], ...]:
        nonce = rpc.CHALLENGE.call(self._channel, ChallengeRequest(), timeout=_CALL_TIMEOUT_S).value
        return (NONCE_KEY, nonce), (PROOF_KEY, proof(self._secret, nonce))

    def _tunnel(self, name: str, port: int) -> Connection:
        ours, theirs = map(close_in_children, socket.socketpair())
        try:
            requests = itertools.chain([Chunk(port=port)], rpc.chunks_from(theirs))
            call = rpc.TUNNEL.call(self._channel, requests, metadata=self._credentials())

            def pour() -> None:
                with theirs:
                    rpc.pour_into(theirs, call)
                call.cancel()

            Background("feed-tunnel", pour)
            # The feeder itself proves the secret to us, so a false service gains nothing from the tunnel.
            ours.settimeout(_CALL_TIMEOUT_S)
            handshake.introduce(ours, self._secret, 0, name)
        except BaseException as error:
            ours.close()
            if isinstance(error, (grpc.RpcError, OSError, ValueError)):
                raise PeerError(f"cannot reach {name} through gRPC") from None
            raise
        return Connection(ours, name, READER_LIMITS)
