"""What ranks tell each other about an operation, and what they know once they have paired it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

JOIN = "join"


class CallHeader(NamedTuple):
    name: str | None
    signature: Mapping[str, Any]
    note: Any
    joinable: bool
    has_data: bool = False  # in the sender's slot, for peers that have the same plan


class Match(NamedTuple):
    notes: Sequence[Any]  # by position in the group; None for the absent
    absent: Sequence[int]  # the positions that have joined, and only stand in


def describe(name: str | None, signature: Mapping[str, Any]) -> str:
    return str(signature["kind"]) if name is None else f"{signature['kind']} {name!r}"
