"""What a worker tells the launcher about its run so far, through the coordinator's store."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from gradwire.trace.records import Window

KEY_PREFIX = "records/progress/"


@dataclass
class Progress:
    """One process's totals. Its replacement has another `identity`, and starts from nothing."""

    identity: str
    rank: int
    host: str
    total: Window = field(default_factory=Window)
    facts: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)  # the latest values
    recoveries: int = 0
    folder: str | None = None  # None where the records could not be written

    def pack(self) -> dict[str, Any]:
        return {**vars(self), "total": replace(self.total, spans=()).pack()}

    @classmethod
    def unpack(cls, packed: Mapping[str, Any]) -> "Progress":
        return cls(**{**packed, "total": Window.unpack(packed["total"])})
