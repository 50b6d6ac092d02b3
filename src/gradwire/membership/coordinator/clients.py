"""What the registry knows about one connected process."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gradwire.errors import Error
from gradwire.job import Role
from gradwire.membership.protocol import Identity, Message
from gradwire.membership.records import MemberRecord

# What a request's handler returns when the reply has to wait.
LATER = object()
_NOBODY = MemberRecord(Role.WORKER, -1, "", 0)


@dataclass(eq=False)
class ClientState:
    send: Callable[[Message], None]
    record: MemberRecord = _NOBODY
    # The launcher's number for the process.
    process_id: int | None = None
    # False for a newcomer, and again once a generation has formed without it.
    is_member: bool = False
    # Our address as the member dialled it, and the member's own.
    dialled: str = ""
    address: str = ""
    last_heard: float = field(default_factory=time.monotonic)
    step: int | None = None
    is_in_loop: bool = False
    # The request that waits for the next generation, and its report.
    regroup_id: int | None = None
    report: Any = None

    @property
    def has_joined(self) -> bool:
        return self.record is not _NOBODY

    @property
    def identity(self) -> Identity:
        return self.record.role, self.record.rank

    def answer(self, request_id: int | None, value: Any = None) -> None:
        if request_id is not None:
            self.send({"id": request_id, "value": value})

    def refuse(self, request_id: int | None, error: Error) -> None:
        if request_id is not None:
            self.send({"id": request_id, "error": [type(error).__name__, str(error)]})

    def describe(self) -> Message:
        """A row of `gradwire status`."""
        record = self.record
        if record.departure is not None:
            state = "ended"
        elif not self.is_member:
            state = "joining"
        elif self.regroup_id is not None:
            state = "regrouping"
        else:
            state = "elastic" if self.is_in_loop else "running"
        return {
            "role": record.role.value,
            "rank": record.rank,
            "host": record.host,
            "pid": record.pid,
            "step": self.step,
            "heartbeat_age_s": round(time.monotonic() - self.last_heard, 3),
            "state": state,
        }
