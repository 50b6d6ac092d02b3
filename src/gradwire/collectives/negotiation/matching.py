"""Pairs the headers that ranks announce. Every rank feeds it the same headers, and gets the same answers."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence

from gradwire.collectives.header import JOIN, CallHeader, describe

_RANKS_NAMED = 32


class Matcher:
    """Headers pair by name. Those of one name, and those with none, pair in the order of each rank's calls.

    A rank that announces a join counts as present for all operations until every rank has joined.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self.unmatched: dict[str | None, dict[int, deque[CallHeader]]] = {}  # no queue is empty
        self.joined: dict[int, CallHeader] = {}  # in order of arrival

    def add(self, position: int, header: CallHeader) -> Iterator[dict[int, CallHeader]]:
        """Yields each operation that this header completes, as its headers by position."""
        if header.signature["kind"] == JOIN:
            self.joined[position] = header
            names = list(self.unmatched)
        else:
            self.unmatched.setdefault(header.name, {}).setdefault(position, deque()).append(header)
            names = [header.name]
        for name in names:
            while self._is_complete(name):
                queues = self.unmatched[name]
                headers = {position: queues[position].popleft() for position in sorted(queues)}
                if rest := {position: queue for position, queue in queues.items() if queue}:
                    self.unmatched[name] = rest
                else:
                    del self.unmatched[name]
                yield headers
        if len(self.joined) == self._size:
            joins, self.joined = self.joined, {}
            yield joins

    def missing(self, name: str | None) -> list[int]:
        queues = self.unmatched.get(name, ())
        return [at for at in range(self._size) if at not in queues and at not in self.joined]

    def _is_complete(self, name: str | None) -> bool:
        """Counting first keeps a round's cost linear in the group's size."""
        queues = self.unmatched.get(name)
        return bool(queues and len(queues) + len(self.joined) >= self._size and not self.missing(name))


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
    more = f" and {len(ranks) - _RANKS_NAMED} more" if len(ranks) > _RANKS_NAMED else ""
    return (
        f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks[:_RANKS_NAMED]))}{more}"
    )
