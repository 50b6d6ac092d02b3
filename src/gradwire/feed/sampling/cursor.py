"""A feed's `state_dict()`: a stored format."""

import operator
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from gradwire.errors import UsageError

VERSION = 1
UNKNOWN_SIZE = -1

_OPTIONAL = ("tells_epoch", "fingerprint", "order")


@dataclass(frozen=True)
class Cursor:
    """`position` counts the samples of `epoch` that all workers together have been handed.

    The other fields say which order it points into. None depends on a batch size or on the cluster.
    `tells_epoch` says that `set_epoch` has been called, so that the dataset is told each epoch.
    `fingerprint` is that of the source, and `order` that of a sampler's epoch. These three are stored only
    when set, and the first release passes over them.
    """

    epoch: int
    position: int
    seed: int
    shuffle: int
    size: int
    tells_epoch: int = 0
    fingerprint: int = 0
    order: int = 0

    def to_dict(self) -> dict[str, int]:
        state = {"version": VERSION, **asdict(self)}
        return {name: value for name, value in state.items() if value or name not in _OPTIONAL}

    @classmethod
    def from_dict(cls, state: Mapping[str, Any]) -> "Cursor":
        try:
            version = operator.index(state["version"])
            if version == VERSION:
                whole = {**dict.fromkeys(_OPTIONAL, 0), **state}
                cursor = cls(*(operator.index(whole[field.name]) for field in fields(cls)))
        except (KeyError, TypeError, IndexError) as error:
            raise UsageError(f"this is not the state_dict() of a gw.Feed ({error!r})") from None
        if version != VERSION:
            raise UsageError(f"the feed's state has version {version}, not {VERSION}: upgrade gradwire")
        if not (
            0 <= cursor.epoch < 1 << 63
            and 0 <= cursor.seed < 1 << 64
            and cursor.size >= UNKNOWN_SIZE
            and 0 <= cursor.position <= max(cursor.size, 0)
        ):
            raise UsageError(f"the feed's state is damaged: {dict(state)}")
        return cursor
