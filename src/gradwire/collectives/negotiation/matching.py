"""Pairs the headers that ranks announce. Every rank feeds it the same headers, and gets the same answers."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gradwire.collectives.operation import describe

JOIN = "join"


class CallHeader(NamedTuple):
    name: str | None
    signature: Mapping[str, Any]
    note: Any
    joinable: bool


class Matcher:
    """Headers pair by name. Those of one name, and those with none, pair in the order of each rank's calls.

    A rank that announces a join counts as present for all operations until every rank has joined.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self.unmatched: dict[str | None, list[deque[CallHeader]]] = {}
        self.joined: dict[int, CallHeader] = {}  # in order of arrival

    def add(self, position: int, header: CallHeader) -> Iterator[dict[int, CallHeader]]:
        """Yields each operation that this header completes, as its headers by position."""
        if header.signature["kind"] == JOIN:
            self.joined[position] = header
            names = list(self.unmatched)
        else:
            if header.name not in self.unmatched:
                self.unmatched[header.name] = [deque() for _ in range(self._size)]
            self.unmatched[header.name][position].append(header)
            names = [header.name]
        for name in names:
            while name in self.unmatched and not self.missing(name):
                queues = self.unmatched[name]
                headers = {position: queue.popleft() for position, queue in enumerate(queues) if queue}
                if not any(queues):
                    del self.unmatched[name]
                yield headers
        if len(self.joined) == self._size:
            joins, self.joined = self.joined, {}
            yield joins

    def missing(self, name: str | None) -> list[int]:
        queues = self.unmatched.get(name) or [deque()] * self._size
        return [
            position for position, queue in enumerate(queues) if not queue and position not in self.joined
        ]


def disagreement(headers: Mapping[int, CallHeader], ranks: Sequence[int]) -> str | None:
    """Why these headers cannot run together, saying who sent what; None if they can."""
    first = next(iter(headers.values()))
    if any(header.signature != first.signature for header in headers.values()):
        senders: dict[str, list[int]] = {}
        for position, header in headers.items():
            details = ", ".join(f"{key}={value}" for key, value in header.signature.items() if key != "kind")
            senders.setdefault(f"{header.signature['kind']}({details})", []).append(ranks[position])
        sent = "; ".join(f"{name_ranks(who)} sent {what}" for what, who in senders.items())
        remedy = "Make the calls agree" + (", or pair them with name=" if first.name is None else "")
        return f"ranks disagree about {describe(first.name, first.signature)}: {sent}. {remedy}."
    if len(headers) < len(ranks) and not all(header.joinable for header in headers.values()):
        absent = [rank for position, rank in enumerate(ranks) if position not in headers]
        return (
            f"{describe(first.name, first.signature)} needs every rank, but {name_ranks(absent)} ran out of "
            "data and joined. Move the call after the join."
        )
    return None


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks))}"
