"""What the coordinator and its clients say to each other.

A request is `{"op", "id", ...}`, and the registry has a `_do_<op>` for each, but for those about
the status and stalls. Its one reply, which may come much later, is `{"id", "value"}` or
`{"id", "error": [class name, message]}`. A request without an id gets no reply.
An event is `{"event", ...}`, and the member has an `_on_<event>` for each.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradwire.job import Role

Identity = tuple[Role, int]
Message = dict[str, Any]

HEARTBEAT_INTERVAL_S = 2.0
# A key of the store that starts with this lasts as long as the job.
LASTING = "job/"
# EX_TEMPFAIL: the job stopped at a checkpoint, and the same command resumes it.
CHECKPOINTED_STATUS = 75
# How long each may outlive the last worker. A server may still be writing its part of a checkpoint.
EXIT_GRACE_S = {Role.SERVER: 60.0, Role.FEEDER: 1.0}


class WorkerReport(NamedTuple):
    # In the generation before. None for a process that was not in it.
    previous_rank: int | None
    # What it passed to `regroup`.
    report: Any


@dataclass(frozen=True)
class Generation:
    """One membership of a job, as each process is told it."""

    number: int
    workers: tuple[WorkerReport, ...]  # by rank
    previous_size: int
    # The ranks of servers that are new, and so blank, since the generation before.
    replaced_servers: tuple[int, ...]
    cause: str

    @classmethod
    def unpack(cls, packed: Sequence[Any]) -> "Generation":
        number, workers, previous_size, replaced_servers, cause = packed
        return cls(
            number, tuple(WorkerReport(*w) for w in workers), previous_size, tuple(replaced_servers), cause
        )
