"""How the workers of one `init` find and call each other."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from gradwire.errors import DeadlineError, Error, PeerError
from gradwire.job import Role
from gradwire.membership import Member
from gradwire.membership.network import limit_unacknowledged_time
from gradwire.runtime.threads import Background
from gradwire.wire import Connection, Endpoint, Listener, connect

CHECK_INTERVAL_S = 0.1
_LONGEST_PAUSE_S = 3.0

T = TypeVar("T")


class Backoff:
    """Spaces out the questions that a waiting worker puts to the coordinator, which all workers share."""

    def __init__(self) -> None:
        self._pause_s, self._due_at = 2 * CHECK_INTERVAL_S, 0.0

    def is_due(self) -> bool:
        """The first call starts the clock."""
        now, due_at = time.monotonic(), self._due_at
        if now >= due_at:
            self._due_at, self._pause_s = now + self._pause_s, min(2 * self._pause_s, _LONGEST_PAUSE_S)
        return 0 < due_at <= now


class PeerDirectory:
    """Publishes this worker's endpoint, and opens a connection for each group and peer that needs one.

    The higher rank of a pair calls the lower. Workers count their own calls of `init`, and only equal counts
    meet, so a connection never joins two sides of a `shutdown`.
    """

    def __init__(self, member: Member, init_count: int) -> None:
        self.member = member
        self.prefix = f"collectives/{init_count}"
        self._settings = settings = member.settings
        self._arrivals = threading.Lock()
        self._unclaimed: dict[tuple[str, int], Connection] = {}
        self._listener = Listener(
            settings.secret, address=settings.bind_address, generation=member.generation
        )
        member.put(f"{self.prefix}/{settings.rank}", self._listener.endpoint)

    def link(self, group_key: str, peer: int, check: Callable[[], None]) -> Connection:
        """Waits for the connection to one peer, as long as the peer lives and `check` does not raise."""
        if peer < self._settings.rank:
            connection = self._call(group_key, peer, self._look_up(peer, None, check))
        else:
            backoff = Backoff()
            while (claimed := self._claim(group_key, peer)) is None:
                if self.departure(peer) or backoff.is_due():
                    with suppress(DeadlineError):
                        self._look_up(peer, 0)  # it may have left without calling
                check()
            connection = claimed
        connection.peer = f"worker {peer}"
        # A round sends before it waits, so keepalive alone would miss a host that has vanished.
        limit_unacknowledged_time(connection, self._settings.evict_after_s)
        return connection

    @property
    def location(self) -> tuple[Any, ...]:
        """Plain data, for the peers' `is_local`."""
        return self._settings.host, *self._listener.endpoint

    def is_local(self, location: Sequence[Any]) -> bool:
        """Whether a peer is on this host. Only one with our host's name or address is put to the proof."""
        host, address, *rest = location
        is_likely = host == self._settings.host or address == self._listener.endpoint.address
        return is_likely and Endpoint(address, *rest).is_local()

    def publish_failure(self, group_key: str, cause: str) -> None:
        """For a group that has failed before its members were linked."""
        with suppress(Error):
            self.member.put(f"{self.prefix}/{group_key}/failure", cause)

    def find_failure(self, group_key: str) -> str | None:
        with suppress(Error):
            return self.member.get(f"{self.prefix}/{group_key}/failure", 0)
        return None

    def departure(self, peer: int) -> str | None:
        return self.member.departure(Role.WORKER, peer)

    def unless_disrupted(self, blocking: Callable[[], T]) -> T:
        """For a call that a cut-off peer holds up until its deadline. A recovery leaves it behind."""
        if not self._settings.elastic:
            return blocking()
        call = Background("connect", blocking, awaits_result=True)
        while not call.join(CHECK_INTERVAL_S):
            if disruption := self.member.disruption:
                raise PeerError(disruption)
        return call.result()

    def close(self) -> None:
        try:
            self.member.put(f"{self.prefix}/{self._settings.rank}", False)
        except Error:
            pass  # the coordinator is gone, and the peers learn that by themselves
        finally:
            self._listener.close()
            for connection in self._unclaimed.values():
                connection.close()

    def _look_up(
        self, peer: int, timeout_s: float | None, check: Callable[[], None] | None = None
    ) -> Endpoint:
        published = self.member.get(f"{self.prefix}/{peer}", timeout_s, (Role.WORKER, peer), check)
        if not published or self.departure(peer):
            raise PeerError(f"worker {peer} {self.departure(peer) or 'has left the job'}")
        return Endpoint(*published)

    def _call(self, group_key: str, peer: int, endpoint: Endpoint) -> Connection:
        dial = partial(
            connect,
            endpoint,
            self._settings.secret,
            generation=self._settings.generation,
            peer=f"worker {peer}",
            timeout_s=self._settings.start_timeout_s,
        )
        connection = self.unless_disrupted(dial)
        connection.send((group_key, self._settings.rank))
        return connection

    def _claim(self, group_key: str, peer: int) -> Connection | None:
        with self._arrivals:
            if (group_key, peer) not in self._unclaimed:
                try:
                    connection = self._listener.accept(CHECK_INTERVAL_S)
                except DeadlineError:
                    return None
                greeting = partial(connection.receive, self._settings.start_timeout_s)
                their_key, their_rank = self.unless_disrupted(greeting).header
                self._unclaimed[their_key, their_rank] = connection
            return self._unclaimed.pop((group_key, peer), None)
