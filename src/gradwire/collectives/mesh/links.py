"""A group's connections to the few peers that this rank talks to. They also tell who is still there."""

import contextlib
import select
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from gradwire.collectives.mesh.directory import CHECK_INTERVAL_S, Backoff, PeerDirectory
from gradwire.errors import Error, PeerError
from gradwire.runtime import clock
from gradwire.wire import Buffer, Connection, Frame

# A peer may finish an operation and vanish with no goodbye (`os._exit`) while we still wait for the others.
_GRACE_S = 2.0
_SPIN_S = 100e-6
_GOODBYE_S = 1.0
_NAMES_IN_A_NOTICE = 16


class _Ending(NamedTuple):
    orderly: bool
    cause: str | None  # why the peer gave up, or whose loss it passes on, if it could still tell us
    noticed_at: float  # by the first rank that did, so that the grace does not add up along the tree


class PeerLinks:
    """Peers are numbered by their position in the group. Only the thread that leads the engine calls this.

    `on_wait` is told ten times a second which positions a wait is for, and may raise to end it.

    Most ranks have no link to the one that is late or lost, so both kinds of news are passed on. A rank that
    has to wait tells its neighbours for whom. One that gives up tells them why, and they give up in turn.
    The coordinator reports a death too, in case the ranks in between are busy.
    """

    def __init__(self, directory: PeerDirectory, key: str, ranks: Sequence[int], position: int) -> None:
        self.directory, self.member = directory, directory.member
        self.key, self.ranks, self.position = key, ranks, position
        self.on_wait: Callable[[Sequence[int]], None] = lambda missing: None
        self._connections: dict[int, Connection] = {}
        # A peer is at most one message ahead of us, which bounds these.
        self._inboxes: dict[int, deque[Frame]] = {}
        self._endings: dict[int, _Ending] = {}
        self._casualty: _Ending | None = None  # as the coordinator has it
        self._blamed: _Ending | None = None
        # For whom each peer waits, and for whom we have told it that we do. The next message ends a notice.
        self._notices: dict[int, list[int]] = {}
        self._told: dict[int, list[int]] = {}
        self._is_connecting = False
        self._until_formed: Backoff | None = Backoff()

    def connect(self, peers: Iterable[int]) -> None:
        """Links these peers, each of which must ask for us too. Calls come first, since they never wait."""
        unlinked = sorted(set(peers) - {self.position, *self._connections})

        def check() -> None:
            for peer in unlinked:
                if departure := self.directory.departure(self.ranks[peer]):
                    raise PeerError(f"worker {self.ranks[peer]} {departure}")
            self.check(lambda: unlinked[:1])

        while unlinked:
            self._is_connecting = self._until_formed is not None
            connection = self.directory.link(self.key, self.ranks[unlinked[0]], check)
            peer = unlinked.pop(0)
            connection.liveness_check = partial(self.check, [peer].copy)
            self._connections[peer], self._inboxes[peer] = connection, deque()

    def note_formed(self) -> None:
        """The links now join all ranks, so from here on a goodbye reaches everybody."""
        self._is_connecting, self._until_formed = False, None

    def is_local(self, peer: int, location: Sequence[Any]) -> bool:
        return peer == self.position or self.directory.is_local(location)

    def send(
        self, peer: int, header: Any, payloads: Sequence[Buffer] = (), descriptors: Sequence[int] = ()
    ) -> None:
        """Blocks only if the message exceeds the socket's buffer. Its header must not be a dict."""
        if self._told:
            self._told.pop(peer, None)
        try:
            self._connections[peer].send(header, payloads, descriptors=descriptors)
        except PeerError:
            self.check()  # in case it came from there. Otherwise the next wait finds out why, and says so

    def receive(self, peers: Sequence[int], dependants: Sequence[int] = ()) -> list[Frame]:
        """The next message of each of these peers. If they are slow, `dependants` hear for whom we wait."""
        started = checked = time.monotonic()
        while missing := [peer for peer in peers if not self._inboxes[peer] and not self._read(peer)]:
            now = time.monotonic()
            if now - started < _SPIN_S:
                continue
            if now - checked > CHECK_INTERVAL_S or any(peer in self._endings for peer in missing):
                checked = now
                self.check(lambda: [peer for peer in peers if not self._inboxes[peer]], dependants)
                continue
            poller = select.poll()
            for peer in missing:
                poller.register(self._connections[peer], select.POLLIN)
            poller.poll(1000 * CHECK_INTERVAL_S)
        return [self._inboxes[peer].popleft() for peer in peers]

    def check(
        self, find_missing: Callable[[], Sequence[int]] = tuple, dependants: Sequence[int] = ()
    ) -> None:
        """Raises if the current wait cannot end. `find_missing` gives the peers that it still needs.

        Endings are read first: a peer that did its part and then left is never taken for a missing one.
        """
        self._read_all()
        missing = find_missing()
        for peer, ending in self._endings.items():
            if peer in missing or (not ending.orderly and clock.since(ending.noticed_at) > _GRACE_S):
                raise self._blame(peer)
        if disruption := self.member.disruption:  # a frozen peer's connection never ends
            raise PeerError(disruption)
        if (casualty := self._find_casualty()) and clock.since(casualty.noticed_at) > _GRACE_S:
            raise self._pass_on(casualty)
        is_due = self._until_formed is not None and self._until_formed.is_due()
        if is_due and (cause := self.directory.find_failure(self.key)):
            raise self._pass_on(_Ending(False, cause, 0.0))
        for dependant in dependants:
            silent = self._silent([peer for peer in missing if peer != dependant])[:_NAMES_IN_A_NOTICE]
            if silent != self._told.get(dependant, []):
                self.send(dependant, {"waits for": silent})
                self._told[dependant] = silent
        self.on_wait(self._silent(missing))

    def explain(self, error: Exception) -> Error:
        """Our error for a failure that Gloo or NCCL reported, with the lost peer if there is one."""
        deadline = clock.Deadline(_GRACE_S)
        while not (self._endings or self.member.disruption or deadline.has_passed):
            time.sleep(0.02)
            self._read_all()
        if self._endings:
            return self._blame(next(iter(self._endings)))
        if self.member.disruption:
            return PeerError(self.member.disruption)
        if casualty := self._find_casualty():
            return self._pass_on(casualty)
        return PeerError(f"the transport failed, though all peers are alive; check the network: {error}")

    def close(self, cause: str | None) -> None:
        age_s = 0.0
        if cause and self._blamed is not None:
            cause, age_s = self._blamed.cause, time.monotonic() - self._blamed.noticed_at
        elif cause:
            cause = f"worker {self.ranks[self.position]} gave up ({cause[:2000]})"
        if self._is_connecting and not self.member.disruption:  # a peer may have a link that we never took
            left = f"worker {self.ranks[self.position]} has left the job"
            self.directory.publish_failure(self.key, cause or left)
        for connection in self._connections.values():
            connection.liveness_check = None
            with connection, contextlib.suppress(Error):
                connection.send({"goodbye": cause, "age_s": age_s}, timeout_s=_GOODBYE_S)

    def _read_all(self) -> None:
        for peer in self._connections:
            while self._read(peer):
                pass

    def _read(self, peer: int) -> bool:
        while peer not in self._endings:
            try:
                frame = self._connections[peer].receive_nowait()
            except PeerError:
                self._endings[peer] = _Ending(False, None, time.monotonic())
                break
            if frame is None:
                break
            if not isinstance(header := frame.header, dict):
                self._inboxes[peer].append(frame)
                self._notices.pop(peer, None)
                return True
            if "goodbye" in header:
                cause = header["goodbye"]
                self._endings[peer] = _Ending(cause is None, cause, time.monotonic() - header["age_s"])
            else:
                self._notices[peer] = header["waits for"]
        return False

    def _silent(self, missing: Sequence[int]) -> list[int]:
        """Those that hold these peers up, as far as we know."""
        return sorted({at for peer in missing for at in self._notices.get(peer) or [peer]})

    def _find_casualty(self) -> _Ending | None:
        """A linked peer has its ending instead, which tells more."""
        if self._casualty is None:
            linked = {self.ranks[peer] for peer in (self.position, *self._connections)}
            for rank, how in self.member.casualties():
                if rank not in linked and rank in self.ranks:
                    self._casualty = _Ending(False, f"worker {rank} {how}", time.monotonic())
                    break
        return self._casualty

    def _blame(self, peer: int) -> PeerError:
        # Those who only gave up because of another's death come last.
        peer = next((other for other, ending in self._endings.items() if ending[:2] == (False, None)), peer)
        rank, ending = self.ranks[peer], self._endings[peer]
        fallback = "has left the job" if ending.orderly else "died or cannot be reached"
        cause = ending.cause or f"worker {rank} {self.directory.departure(rank) or fallback}"
        return self._pass_on(ending._replace(cause=cause))

    def _pass_on(self, ending: _Ending) -> PeerError:
        self._blamed = ending
        return PeerError(ending.cause)
