"""A shard's way to the keepers."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from gradwire.errors import PeerError
from gradwire.job import label
from gradwire.kv.peers import await_departure, await_input, new_poller, tune, widen
from gradwire.kv.server.replicas.deltas import LIMITS, Outline
from gradwire.kv.server.replicas.keeper import keeper_address_key
from gradwire.membership import Member
from gradwire.runtime.blocked import Line
from gradwire.runtime.stalls import Holdup
from gradwire.runtime.waiting import Wait
from gradwire.wire import Endpoint, connect


def choose_keepers(hosts: Sequence[str], replicas: int) -> list[list[int]]:
    """For each shard, the ranks that keep its copies: on as many hosts as can be, and then evenly."""
    count = len(hosts)
    holders = [[shard] for shard in range(count)]
    load = [0] * count
    for _ in range(min(replicas, count) - 1):
        for shard, own in enumerate(holders):
            used = Counter(hosts[rank] for rank in own)
            others = (rank for rank in (*range(shard + 1, count), *range(shard)) if rank not in own)
            keeper = min(others, key=lambda rank: (used[hosts[rank]], load[rank]))
            own.append(keeper)
            load[keeper] += 1
    return [own[1:] for own in holders]


class KeeperLink:
    """One request at a time. A wait ends with `PeerError` as soon as the job has lost any process."""

    def __init__(self, member: Member, rank: int) -> None:
        settings = self._settings = member.settings
        self._member, self._rank, self._label = member, rank, label(settings.role, rank)
        self._wait: Wait | None = None
        self._line = Line()
        key, owner = keeper_address_key(settings.role, rank), (settings.role, rank)
        with self._explaining():
            self._connection = connect(
                Endpoint(*member.get_address(key, owner)),
                settings.secret,
                generation=settings.generation,
                peer=self._label,
                force_tcp=settings.force_tcp,
                limits=LIMITS,
            )
            self._connection.liveness_check = self._check_liveness
            tune(self._connection)
            widen(self._connection)
            self._poller = new_poller(self._connection)
            self._connection.send([settings.generation, settings.label, self._line.key])

    def send(self, request: Sequence[Any], payloads: Sequence[np.ndarray] = ()) -> None:
        self._wait = None
        self._line.messages += 1
        with self._explaining():
            self._connection.send(request, payloads)

    def receive(self) -> Any:
        with self._explaining():
            await_input(self._connection, self._poller)
            reply = self._connection.receive_head().header
        self._line.messages += 1
        return reply

    def receive_shard(self) -> tuple[Outline, Iterator[tuple[str, np.ndarray]]]:
        """The arrays arrive as they are asked for. Close the link after them."""
        with self._explaining():
            head = self._connection.receive_head()
        outline = Outline.parse(head.header)

        def arrays() -> Iterator[tuple[str, np.ndarray]]:
            with self._explaining():
                yield from outline.receive_arrays(self._connection, head.sizes)

        return outline, arrays()

    def close(self) -> None:
        """Any thread may call this, which ends a wait."""
        self._line.close()
        self._connection.close()

    def _check_liveness(self) -> None:
        member = self._member
        if member.disruption or member.generation != self._settings.generation:
            raise PeerError(member.disruption or f"generation {self._settings.generation} has ended")
        self._wait = self._wait or Wait.for_peers(self._settings)
        holdup = Holdup([(self._settings.role, self._rank)])
        self._wait.check(lambda: f"{self._label}, which keeps a copy of a shard and does not answer", holdup)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """Also lets the launcher hear of a loss before the workers ask it for a recovery."""
        try:
            yield
        except PeerError as error:
            member, settings = self._member, self._settings
            if member.generation != settings.generation:
                raise
            how = await_departure(member, settings.role, self._rank)
            cause = f"{self._label} {how}" if how else member.disruption or f"{error}; its log has the cause"
            raise PeerError(f"{settings.label} cannot reach a copy of a shard: {cause}") from None


class KeeperLinks:
    """One process's links in one generation, for all its stores. Thread-safe."""

    def __init__(self, member: Member) -> None:
        self._member, self._settings = member, member.settings
        self._lock = threading.Lock()
        self._open: set[KeeperLink] = set()
        self._is_closed = False
        self._turn = threading.Lock()
        self._own: list[KeeperLink] | None = None

    @contextmanager
    def own(self) -> Iterator[list[KeeperLink]]:
        """The links to the keepers of this process's shards, for one shard at a time."""
        settings = self._settings
        with self._turn:
            if self._own is None:
                hosts = [record.host for record in self._member.members(settings.role)]
                ranks = choose_keepers(hosts, settings.replicas)[settings.rank]
                self._own = [self._connect(rank) for rank in ranks]
            try:
                yield self._own
            except BaseException:  # a late reply would pass for that of the next request
                for link in self._own:
                    link.close()
                raise

    @contextmanager
    def visit(self, rank: int) -> Iterator[KeeperLink]:
        """A link to any keeper, this process's own included."""
        link = self._connect(rank)
        try:
            yield link
        finally:
            link.close()
            with self._lock:
                self._open.discard(link)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for link in self._open:
                link.close()

    def _connect(self, rank: int) -> KeeperLink:
        link = KeeperLink(self._member, rank)
        with self._lock:
            if self._is_closed:
                link.close()
                raise PeerError(f"generation {self._settings.generation} has ended")
            self._open.add(link)
        return link
