"""How the workers of one `init` find and call each other."""

import threading
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from gradwire.errors import DeadlineError, Error, PeerError
from gradwire.job import Role
from gradwire.membership import Member
from gradwire.membership.network import limit_unacknowledged_time
from gradwire.runtime.threads import Background
from gradwire.wire import Connection, Endpoint, Listener, connect

CHECK_INTERVAL_S = 0.1

T = TypeVar("T")


class PeerDirectory:
    """Publishes this worker's endpoint, and opens one connection per group and pair of workers.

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
        while True:
            endpoint = self._look_up(peer)
            if endpoint is not None:
                mine_to_call = peer < self._settings.rank
                connection = (
                    self._call(group_key, peer, endpoint) if mine_to_call else self._claim(group_key, peer)
                )
                if connection is not None:
                    connection.peer = f"worker {peer}"
                    # A round sends before it waits, so keepalive alone would miss a host that has vanished.
                    limit_unacknowledged_time(connection, self._settings.evict_after_s)
                    return connection
            check()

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

    def _look_up(self, peer: int) -> Endpoint | None:
        try:
            published = self.member.get(f"{self.prefix}/{peer}", CHECK_INTERVAL_S, owner=(Role.WORKER, peer))
        except DeadlineError:
            return None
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
