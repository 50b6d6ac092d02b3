"""One membership of a job: what the launcher plans, and what each process is then told."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradwire.job.hosts import Slot

# EX_TEMPFAIL: the job stopped at a checkpoint, and the same command resumes it.
CHECKPOINTED_STATUS = 75


class Peer(NamedTuple):
    # In the generation before. None for a process that was not in it.
    previous_rank: int | None
    # What it passed to `regroup`.
    report: Any


@dataclass(frozen=True)
class Generation:
    number: int
    workers: tuple[Peer, ...]  # by rank
    previous_size: int
    # The ranks of servers that are new, and so blank, since the generation before.
    replaced_servers: tuple[int, ...]
    cause: str

    @classmethod
    def unpack(cls, packed: Sequence[Any]) -> "Generation":
        number, workers, previous_size, replaced_servers, cause = packed
        return cls(number, tuple(Peer(*w) for w in workers), previous_size, tuple(replaced_servers), cause)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The launcher's decision. Processes go by their ids, which outlast ranks."""

    workers: dict[int, Slot]  # in order of rank
    new_servers: Sequence[int] = ()
    retired: Sequence[int] = ()
    cause: str = ""
