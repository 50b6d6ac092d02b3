"""What a job's processes are told about one another, and the words for how one ended."""

import signal
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradwire.errors import PeerError
from gradwire.job import Role, label

# How a process has ended if all was well.
ORDERLY = "exited"
_MAX_TRACEBACK_CHARACTERS = 1 << 16


@dataclass(frozen=True)
class MemberRecord:
    role: Role
    rank: int
    host: str
    pid: int
    info: Any = None
    # How it ended, in words that follow its label: "was killed by SIGKILL". None while it runs.
    departure: str | None = None

    @property
    def label(self) -> str:
        return label(self.role, self.rank)

    def pack(self) -> list[Any]:
        return [self.role.value, self.rank, self.host, self.pid, self.info, self.departure]

    @classmethod
    def unpack(cls, packed: Sequence[Any]) -> "MemberRecord":
        return cls(Role(packed[0]), *packed[1:])


class Crash(NamedTuple):
    """An exception that nobody caught."""

    summary: str
    traceback: str
    # Whether it merely followed from the loss of a peer.
    follow_on: bool

    @classmethod
    def of(cls, error: BaseException, hint: str | None = None) -> "Crash":
        """`hint` is a sentence on a likely cause. An error that follows from a peer's loss needs none."""
        text = "".join(traceback.format_exception(error))[-_MAX_TRACEBACK_CHARACTERS:]
        summary = "".join(traceback.format_exception_only(error)).strip().partition("\n")[0][:300]
        follow_on = _follows_peer_error(error)
        if hint and not follow_on:
            summary, text = f"{summary} ({hint})", f"{text}{hint}\n"
        return cls(_encodable(summary), _encodable(text), follow_on)


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _follows_peer_error(error: BaseException | None) -> bool:
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, PeerError):
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False


def describe_exit(returncode: int) -> str:
    """Words for a process's return code, which is negative for a signal."""
    if returncode >= 0:
        return f"exited with status {returncode}" if returncode else ORDERLY
    try:
        return f"was killed by {signal.Signals(-returncode).name}"
    except ValueError:
        return f"was killed by signal {-returncode}"


def list_ranks(role: Role, ranks: Sequence[int]) -> str:
    """As in "workers 1, 3", cut short for large jobs."""
    more = f" and {len(ranks) - 16} more" if len(ranks) > 16 else ""
    return f"{role}{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks[:16]))}{more}"
