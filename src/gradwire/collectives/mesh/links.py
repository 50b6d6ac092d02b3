"""A group's connections, one to each peer. They carry small messages, and tell who is still there."""

import contextlib
import select
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gradwire.collectives.mesh.directory import CHECK_INTERVAL_S, PeerDirectory
from gradwire.errors import Error, PeerError
from gradwire.runtime import clock
from gradwire.wire import Connection, Frame

# A peer may finish an operation and vanish with no goodbye (`os._exit`) while we still wait for the others.
_GRACE_S = 2.0
_SPIN_S = 100e-6


class _Ending(NamedTuple):
    orderly: bool
    cause: str | None  # the error that made the peer give up, if it could still tell us
    noticed_at: float


class PeerLinks:
    """Peers are numbered by their position in the group. Only the thread that leads the engine calls this.

    `on_wait` is told ten times a second which positions a wait is for, and may raise to end it.
    """

    def __init__(self, directory: PeerDirectory, key: str, ranks: Sequence[int], position: int) -> None:
        self.directory, self.member = directory, directory.member
        self.key, self.ranks, self.position = key, ranks, position
        self.on_wait: Callable[[Sequence[int]], None] = lambda missing: None
        self._connections: dict[int, Connection] = {}
        # A peer is at most one message ahead of us, which bounds these.
        self._inboxes: list[deque[Frame]] = [deque() for _ in ranks]
        self._endings: dict[int, _Ending] = {}

    def open(self) -> None:
        unlinked = [peer for peer in range(len(self.ranks)) if peer != self.position]

        def check() -> None:
            for peer in unlinked:
                if departure := self.directory.departure(self.ranks[peer]):
                    raise PeerError(f"worker {self.ranks[peer]} {departure}")
            self.check(lambda: unlinked[:1])

        while unlinked:
            connection = self.directory.link(self.key, self.ranks[unlinked[0]], check)
            self._connections[unlinked.pop(0)] = connection

    def is_local(self, peer: int) -> bool:
        return peer == self.position or self._connections[peer].is_local

    def send(self, peer: int, header: Any, descriptors: Sequence[int] = ()) -> None:
        """Never blocks, because messages are far smaller than a socket's buffer. Goodbyes alone are dicts."""
        with contextlib.suppress(PeerError):  # the next wait finds out why, and says so
            self._connections[peer].send(header, descriptors=descriptors)

    def receive(self, peers: Sequence[int]) -> list[Frame]:
        """The next message of each of these peers."""
        started = checked = time.monotonic()
        while missing := [peer for peer in peers if not self._inboxes[peer] and not self._read(peer)]:
            now = time.monotonic()
            if now - started < _SPIN_S:
                continue
            if now - checked > CHECK_INTERVAL_S or any(peer in self._endings for peer in missing):
                checked = now
                self.check(lambda: [peer for peer in peers if not self._inboxes[peer]])
                continue
            poller = select.poll()
            for peer in missing:
                poller.register(self._connections[peer], select.POLLIN)
            poller.poll(1000 * CHECK_INTERVAL_S)
        return [self._inboxes[peer].popleft() for peer in peers]

    def check(self, find_missing: Callable[[], Sequence[int]] = tuple) -> None:
        """Raises if the current wait cannot end. `find_missing` gives the peers that it still needs.

        Endings are read first: a peer that did its part and then left is never taken for a missing one.
        """
        for peer in self._connections:
            while self._read(peer):
                pass
        missing = find_missing()
        for peer, ending in self._endings.items():
            if peer in missing or (not ending.orderly and clock.since(ending.noticed_at) > _GRACE_S):
                raise self._blame(peer)
        if disruption := self.member.disruption:  # a frozen peer's connection never ends
            raise PeerError(disruption)
        self.on_wait(missing)

    def explain(self, error: Exception) -> Error:
        """Our error for a failure that Gloo or NCCL reported, with the lost peer if there is one."""
        deadline = clock.Deadline(_GRACE_S)
        while not (self._endings or self.member.disruption or deadline.has_passed):
            time.sleep(0.02)
            for peer in self._connections:
                self._read(peer)
        if self._endings:
            return self._blame(next(iter(self._endings)))
        if self.member.disruption:
            return PeerError(self.member.disruption)
        return PeerError(f"the transport failed, though all peers are alive; check the network: {error}")

    def close(self, cause: str | None) -> None:
        for peer, connection in self._connections.items():
            self.send(peer, {"goodbye": cause and cause[:2000]})
            connection.close()

    def _read(self, peer: int) -> bool:
        if peer in self._endings:
            return False
        try:
            frame = self._connections[peer].receive_nowait()
        except PeerError:
            self._endings[peer] = _Ending(False, None, time.monotonic())
            return False
        if frame is None:
            return False
        if isinstance(frame.header, dict):
            cause = frame.header["goodbye"]
            self._endings[peer] = _Ending(cause is None, cause, time.monotonic())
            return False
        self._inboxes[peer].append(frame)
        return True

    def _blame(self, peer: int) -> PeerError:
        # Those who only gave up because of another's death come last.
        peer = next((other for other, ending in self._endings.items() if ending[:2] == (False, None)), peer)
        rank, ending = self.ranks[peer], self._endings[peer]
        if ending.cause:
            return PeerError(f"worker {rank} gave up ({ending.cause})")
        fallback = "has left the job" if ending.orderly else "died or cannot be reached"
        return PeerError(f"worker {rank} {self.directory.departure(rank) or fallback}")
