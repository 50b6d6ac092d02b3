"""The exchange of a group of any size: through one leader for each host, in a tree.

A host's first rank leads it. Every `FAN_OUT` leaders have the first of them as their leader in turn, until
few enough are left to tell each other directly. A round goes up, across the top, and down again. So a rank
has a few links and messages for each level that it leads, and a small group takes a single hop.

Equal messages of neighbouring ranks travel as one. While ranks make the same calls, a round's bytes
therefore do not grow with the group.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import msgpack

from gradwire.collectives.mesh.exchange import Exchange, SocketExchange
from gradwire.collectives.mesh.links import PeerLinks
from gradwire.errors import UsageError

FAN_OUT = 4

Hosts = Sequence[Sequence[int]]  # the group's positions, by host


class Place(NamedTuple):
    parent: int | None
    children: list[int]  # in the order of the hosts, so a subtree is one run of that order
    top: list[int]  # those that have no parent, if this rank is one of them

    @classmethod
    def of(cls, position: int, hosts: Hosts) -> "Place":
        children: list[int] = []
        teams = hosts
        while True:
            leader, *led = next(team for team in teams if position in team)
            if leader != position:
                return cls(leader, children, [])
            children += led
            leaders = [team[0] for team in teams]
            if len(leaders) <= FAN_OUT:
                return cls(None, children, leaders)
            teams = [leaders[first : first + FAN_OUT] for first in range(0, len(leaders), FAN_OUT)]

    @property
    def above(self) -> list[int]:
        return self.top if self.parent is None else [self.parent]


class TreeExchange(Exchange):
    def __init__(self, links: PeerLinks, hosts: Hosts, place: Place) -> None:
        self._links, self._place = links, place
        order = [position for host in hosts for position in host]
        self._by_position = sorted(range(len(order)), key=order.__getitem__)
        self._neighbours = [peer for peer in (*place.above, *place.children) if peer != links.position]
        self._top = SocketExchange(links, place.top, place.children) if place.top else None

    def exchange(self, message: bytes) -> list[bytes]:
        links, (parent, children, _) = self._links, self._place
        below = [frame.payloads[0] for frame in links.receive(children, self._neighbours)]
        packed = msgpack.packb(_merged([(message, 1)], below))
        if self._top is not None:
            packed = msgpack.packb(_merged([], self._top.exchange(packed)))
        else:
            assert parent is not None
            links.send(parent, None, [packed])
            packed = links.receive([parent], children)[0].payloads[0]
        for child in reversed(children):  # the largest subtrees first
            links.send(child, None, [packed])
        runs = msgpack.unpackb(packed)
        if len(runs) == 1:
            return [message] * len(self._by_position)
        in_order = [theirs for theirs, count in runs for _ in range(count)]
        return [in_order[at] for at in self._by_position]


def connect_tree(links: PeerLinks, hosts: Hosts) -> Exchange:
    """All of these positions call this together. Links that exist are used again."""
    place = Place.of(links.position, hosts)
    links.connect([*place.above, *place.children])
    if len(place.top) == sum(map(len, hosts)):
        return SocketExchange(links, place.top)
    return TreeExchange(links, hosts, place)


def form_group(links: PeerLinks, transport: str) -> tuple[Hosts, Exchange]:
    """Finds out which ranks share a host, and links them. Under Gloo each counts as a host of its own."""
    everyone = range(len(links.ranks))
    by_rank = connect_tree(links, [[position] for position in everyone])
    locations = by_rank.share(links.directory.location)
    links.note_formed()
    first_neighbour = next(peer for peer in everyone if links.is_local(peer, locations[peer]))
    firsts, choices = zip(*by_rank.share((first_neighbour, transport)), strict=True)
    if len(set(choices)) > 1:
        found = ", ".join(dict.fromkeys(choices))
        raise UsageError(f"GRADWIRE_TRANSPORT must be equal on all ranks, but is {found}")
    by_first: dict[int, list[int]] = {}
    for position, first in enumerate(firsts):
        by_first.setdefault(position if transport == "gloo" else first, []).append(position)
    hosts = list(by_first.values())
    # Ranks that wait for each other in shared memory must each see the other leave.
    links.connect(next(host for host in hosts if links.position in host))
    return hosts, connect_tree(links, hosts)


def _merged(runs: list[tuple[bytes, int]], following: Iterable[Any]) -> list[tuple[bytes, int]]:
    """A run is a message, and how many ranks in a row have sent it. `following` are packed lists of runs."""
    for packed in following:
        for message, count in msgpack.unpackb(packed):
            if runs and runs[-1][0] == message:
                count += runs.pop()[1]
            runs.append((message, count))
    return runs
