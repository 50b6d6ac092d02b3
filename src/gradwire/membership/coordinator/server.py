"""Serves the registry to a job's processes, from one thread that never blocks on any of them."""

import contextlib
import os
import resource
import selectors
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from gradwire.errors import Error
from gradwire.job import LOOPBACK, Role
from gradwire.membership.coordinator.clients import ClientState
from gradwire.membership.coordinator.registry import GenerationPlan, Registry
from gradwire.membership.coordinator.stalls import StallInvestigator
from gradwire.membership.network import limit_unacknowledged_time
from gradwire.membership.protocol import Identity, Message
from gradwire.runtime.clock import Deadline
from gradwire.runtime.threads import Background
from gradwire.trace.progress import KEY_PREFIX, Progress
from gradwire.wire import Connection, Listener
from gradwire.wire.forks import close_in_children
from gradwire.wire.frames import encode_head

_ANNOUNCE_INTERVAL_S = 0.02
# How long a supervisor has to say how a process ended, once its connection has closed.
_SUPERVISOR_DELAY_S = 0.5
_MAX_UNSENT_BYTES = 256 << 20
_VANISHED = "ended without notice (it was killed, it crashed, or its host is cut off)"


class _ClientSocket:
    def __init__(self, connection: Connection, send: Callable[["_ClientSocket", Message], None]) -> None:
        self.connection = connection
        self.client = ClientState(partial(send, self))
        self.unsent = bytearray()
        self.wants_to_write = False
        self.dropped = False


class Coordinator:
    """Listens from construction until `close`. Every method is thread-safe.

    `supervised` promises a call of `report_exit` for each process. `on_news` is the registry's.
    `on_guest` takes over each connection that opens with `{"op": "guest"}`, and gets that
    header. Both run on the coordinator's thread, and must return promptly.
    """

    def __init__(
        self,
        secret: bytes,
        counts: Mapping[Role, int],
        *,
        address: str = LOOPBACK,
        port: int = 0,
        supervised: bool = False,
        evict_after_s: float | None = None,
        on_news: Callable[[Message], None] | None = None,
        on_guest: Callable[[Connection, Message], None] | None = None,
    ) -> None:
        _allow_descriptors(2 * sum(counts.values()) + 256)
        # Set when the last worker has gone.
        self.ended = threading.Event()
        # For `gradwire status`. The launcher appends to it.
        self.recoveries: list[Message] = []
        # Likewise, by process id. The launcher replaces it whole.
        self.spares: dict[int, Message] = {}
        self._evict_after_s = evict_after_s
        self._new_registry = partial(Registry, on_news=on_news)
        self._registry = self._new_registry(counts)
        self._on_news, self._on_guest = on_news, on_guest
        self._stalls = StallInvestigator(self._registry, on_news)
        self._vanish_delay_s = _SUPERVISOR_DELAY_S if supervised else 0.0
        self._vanishing: deque[tuple[Deadline, ClientState]] = deque()
        self._peers: dict[ClientState, _ClientSocket] = {}
        self._overflowing: set[_ClientSocket] = set()
        self._calls: deque[Callable[[], None]] = deque()
        self._last_encoded: tuple[Message, bytes] = ({}, b"")
        self._closing = False
        self._wake, self._woken = map(close_in_children, socket.socketpair())
        self._wake.setblocking(False)
        # Any generation gets past the listener, so that the registry can refuse a stale one by name.
        self._listener = Listener(secret, address=address, port=port, on_connection=self._adopt_soon)
        self.endpoint = self._listener.endpoint
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._woken, selectors.EVENT_READ)
        self._thread = Background("coordinator", self._serve)

    def __enter__(self) -> "Coordinator":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def generation(self) -> int:
        return self._registry.generation

    @property
    def is_looping(self) -> bool:
        """Whether workers are in the elastic loop, where `request_stop` reaches them."""
        return self._registry.is_looping

    @property
    def has_everybody(self) -> bool:
        """Whether every process has joined, even if some have left since."""
        return all(len(self._registry.members[role]) >= n for role, n in self._registry.counts.items())

    def report_exit(self, role: Role, rank: int, how: str) -> None:
        """Say how a process ended, whether or not it had joined."""
        self._call_soon(lambda: self._registry.depart((role, rank), how))

    def dismiss(self, process_id: int, how: str) -> None:
        """Count a process as ended, close its connection, and refuse it should it come back."""

        def dismiss() -> None:
            client = self._registry.dismiss(process_id, how)
            if client is not None and client in self._peers:
                self._drop(self._peers[client])

        self._call_soon(dismiss)

    def disrupt(self, cause: str) -> None:
        """Break the generation, so that the workers regroup."""
        self._call_soon(lambda: self._registry.disrupt(cause))

    def request_resize(self) -> None:
        self._call_soon(lambda: self._registry.request_resize())

    def request_stop(self) -> None:
        self._call_soon(lambda: self._registry.request_stop())

    def abandon_feeder(self, rank: int) -> None:
        """Say that a feeder will not be replaced."""
        self._call_soon(lambda: self._registry.abandon_feeder(rank))

    def refuse_recovery(self, reason: str) -> None:
        self._call_soon(lambda: self._registry.refuse_recovery(reason))

    def form(self, plan: GenerationPlan) -> int:
        """Start the next generation, of workers that all wait in `regroup`. Returns its number."""
        self._call_and_wait(lambda: self._registry.form(plan))
        return self.generation

    def start_afresh(self, counts: Mapping[Role, int]) -> int:
        """Disconnect all members, forget all keys, and from now on admit only the returned generation."""

        def switch() -> None:
            for peer in list(self._peers.values()):
                self._drop(peer)
            self._vanishing.clear()
            self._registry = self._new_registry(counts, self.generation + 1)
            self._stalls = StallInvestigator(self._registry, self._on_news)
            self.ended.clear()

        self._call_and_wait(switch)
        return self.generation

    def silences_s(self) -> dict[Identity, float]:
        """How long ago each connected member was last heard."""
        now = time.monotonic()
        return {c.identity: now - c.last_heard for c in self._registry.connected.copy() if c.is_member}

    def last_heard(self, process_id: int) -> float | None:
        """On the monotonic clock. None for a process that is not connected."""
        client = self._registry.by_process.get(process_id)
        return client.last_heard if client and client in self._registry.connected else None

    def peek(self, prefix: str) -> list[Any]:
        """The values of the keys that start with `prefix`. Does not wait, and works after `close`."""
        return self._registry.store.peek(prefix)

    def last_step(self, process_id: int) -> int | None:
        client = self._registry.by_process.get(process_id)
        return None if client is None else client.step

    def close(self) -> None:
        self._listener.close()
        self._call_soon(partial(setattr, self, "_closing", True))
        self._thread.join(10)
        self._wake.close()

    def _call_soon(self, call: Callable[[], None]) -> None:
        self._calls.append(call)
        with contextlib.suppress(OSError):  # full, so the loop is about to wake; or closed
            self._wake.send(b"!")

    def _call_and_wait(self, call: Callable[[], None]) -> None:
        done = threading.Event()
        self._call_soon(call)
        self._call_soon(done.set)
        if not Deadline(60).wait(done.wait):
            raise Error("the coordinator has stopped, and cannot start another generation")

    def _adopt_soon(self, connection: Connection) -> None:
        self._call_soon(partial(self._adopt, connection))

    def _adopt(self, connection: Connection) -> None:
        limit_unacknowledged_time(connection, self._evict_after_s)
        peer = _ClientSocket(connection, self._send)
        self._peers[peer.client] = peer
        self._selector.register(connection.fileno(), selectors.EVENT_READ, peer)

    def _serve(self) -> None:
        next_announcement = 0.0
        try:
            while not self._closing:
                busy = self._vanishing or self._registry.has_news or self._stalls.is_busy
                for key, events in self._selector.select(_ANNOUNCE_INTERVAL_S if busy else None):
                    if key.data is None:
                        self._woken.recv(65536)
                    elif not key.data.dropped:
                        if events & selectors.EVENT_WRITE:
                            self._flush(key.data)
                        if events & selectors.EVENT_READ:
                            self._read(key.data, key.fd)
                while self._calls:
                    self._calls.popleft()()
                while self._overflowing:
                    self._drop(self._overflowing.pop())
                self._stalls.advance()
                now = time.monotonic()
                while self._vanishing and self._vanishing[0][0].has_passed:
                    self._registry.vanish(self._vanishing.popleft()[1], _VANISHED)
                if self._registry.has_news and (now >= next_announcement or self._closing):
                    self._registry.announce()
                    next_announcement = now + _ANNOUNCE_INTERVAL_S
                if self._registry.ended:
                    self.ended.set()
        finally:
            for peer in self._peers.values():
                peer.connection.close()
            self._selector.close()
            self._woken.close()
            self.ended.set()

    def _read(self, peer: _ClientSocket, descriptor: int) -> None:
        try:
            while (frame := peer.connection.receive_nowait()) is not None:
                request = frame.header
                if not isinstance(request, dict):
                    raise Error("not a request")
                if request.get("op") == "guest" and not peer.client.has_joined and self._on_guest:
                    self._release(peer, descriptor)
                    self._on_guest(peer.connection, request)
                    return
                if request.get("op") == "status":
                    peer.client.answer(request.get("id"), self._status())
                elif request.get("op") == "complain" and peer.client.has_joined:
                    self._stalls.complain(peer.client, request)
                elif request.get("op") == "report_survey":
                    self._stalls.take_survey(peer.client, request)
                else:
                    self._registry.handle(peer.client, request)
        except (Error, KeyError, TypeError, ValueError):
            self._drop(peer, descriptor)

    def _status(self) -> Message:
        # A worker that makes no commits still reports the optimizer steps that it has recorded.
        steps = {report.rank: report.total.step for report in map(Progress.unpack, self.peek(KEY_PREFIX))}
        members = self._registry.describe(self.spares)
        for member in members:
            if member["role"] == Role.WORKER and member["step"] is None and member["state"] != "joining":
                member["step"] = steps.get(member["rank"])
        return {
            "generation": self.generation,
            "members": members,
            "spares": list(self.spares.values()),
            "recoveries": self.recoveries,
        }

    def _send(self, peer: _ClientSocket, message: Message) -> None:
        if peer.dropped:
            return
        # A broadcast hands us one object many times in a row.
        if self._last_encoded[0] is not message:
            self._last_encoded = (message, encode_head(message))
        peer.unsent += self._last_encoded[1]
        if len(peer.unsent) > _MAX_UNSENT_BYTES:
            self._overflowing.add(peer)
        elif not peer.wants_to_write:
            self._flush(peer)

    def _flush(self, peer: _ClientSocket) -> None:
        """Writes what fits. `Connection.send` would wait, and one frozen member would stop the job."""
        descriptor = peer.connection.fileno()
        try:
            del peer.unsent[: os.write(descriptor, peer.unsent)]
        except BlockingIOError:
            pass
        except OSError:
            peer.unsent.clear()  # the next read meets the same error, after the member's last requests
        if peer.wants_to_write != bool(peer.unsent):
            peer.wants_to_write = bool(peer.unsent)
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if peer.unsent else 0)
            self._selector.modify(descriptor, events, peer)

    def _release(self, peer: _ClientSocket, descriptor: int) -> None:
        peer.dropped = True
        del self._peers[peer.client]
        self._selector.unregister(descriptor)

    def _drop(self, peer: _ClientSocket, descriptor: int | None = None) -> None:
        """A connection that refused a frame has closed itself, so the reader passes its old descriptor."""
        if peer.dropped:
            return
        self._release(peer, peer.connection.fileno() if descriptor is None else descriptor)
        peer.connection.close()
        self._registry.disconnect(peer.client)
        if peer.client.has_joined:
            self._vanishing.append((Deadline(self._vanish_delay_s), peer.client))


def _allow_descriptors(count: int) -> None:
    """The usual soft limit of 1,024 open files is too few for a large job."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < count:
        allowed = count if hard == resource.RLIM_INFINITY else min(count, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
