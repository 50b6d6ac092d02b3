"""Finds the first cause of a job's failure among the errors that followed from it."""

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from gradwire.errors import Error
from gradwire.job import Role
from gradwire.job.hosts import Slot
from gradwire.launch.output import Source
from gradwire.membership.records import Crash, describe_exit

if TYPE_CHECKING:
    from gradwire.launch.agents import HostAgent

# Gloo and NCCL abort when a peer goes, so these two signals prove nothing about who was first.
_FOLLOW_ON_SIGNALS = (-signal.SIGABRT, -signal.SIGPIPE)
_TRACE_OPENINGS = ("Traceback (most recent call last)", "Fatal Python error")
_LAST_WORDS_LINES = 10


class JobError(Error, RuntimeError):
    """A launched job failed or was stopped. The message ends with the first cause."""

    def __init__(self, message: str, exit_status: int = 1, slot: Slot | None = None) -> None:
        super().__init__(message)
        self.exit_status = exit_status
        self.slot = slot


@dataclass(eq=False)
class Process:
    """What the launcher knows about one process."""

    id: int
    # Changes with the generation.
    slot: Slot
    seat: int = 0
    agent: "HostAgent | None" = None
    sources: dict[str, Source] = field(default_factory=dict)
    pid: int | None = None
    # Of the process that joined the job, which may be a descendant.
    joined_pid: int | None = None
    step: int | None = None
    # When it said that it was leaving, or else when it exited.
    ended_at: float | None = None
    crash: Crash | None = None
    returncode: int | None = None
    # An account that a return code cannot give, such as "could not be started".
    how: str | None = None
    # Whether the launcher signalled it while it still ran. What it does afterwards is no cause.
    stopped: bool = False

    # Started into a running job, and in no generation yet.
    is_newcomer: bool = False
    # A newcomer in a lost worker's place, for which the survivors wait.
    is_replacement: bool = False
    # Placed on a host that had no slot for it.
    is_crowding: bool = False
    is_in_loop: bool = False
    # Whether its loop answers SIGTERM with a checkpoint.
    stops_at_commit: bool = False
    # Whether its connection to the coordinator ended while it still ran.
    has_vanished: bool = False
    # Whether it has left the elastic loop, and not entered another.
    has_finished: bool = False
    # Since when it waits for the next generation, and the error that made it.
    arrived_at: float | None = None
    error: Crash | None = None
    # Lost or retired: the job expects nothing more of it.
    is_dismissed: bool = False
    # The job has recovered from its loss, so it is the cause of nothing.
    is_forgiven: bool = False

    @property
    def has_failed(self) -> bool:
        return not self.stopped and (self.crash is not None or bool(self.returncode))

    @property
    def is_follow_on(self) -> bool:
        return self.crash is not None and self.crash.follow_on

    @property
    def account(self) -> str:
        if self.crash is not None:
            return f"raised {self.crash.summary}"
        return self.how or describe_exit(self.returncode or 0)


def first_cause(processes: Sequence[Process]) -> Process | None:
    """The process to blame, or None while only follow-on errors are known."""
    ended = [p for p in processes if p.ended_at is not None and not p.stopped and not p.is_forgiven]
    ended.sort(key=_precedence)
    failed = [p for p in ended if p.has_failed and p.slot.role is not Role.FEEDER]
    causes = [p for p in failed if not p.is_follow_on]
    if causes or not failed:
        return causes[0] if causes else None
    # Everybody who failed lost a peer: one that left in good order, or a feeder.
    suspects = [p for p in ended if p not in failed and (p.slot.role is Role.WORKER or p.has_failed)]
    complaints = "\n".join(p.crash.summary for p in failed if p.crash)
    named = [p for p in suspects if re.search(rf"\b{p.slot.label}\b", complaints)]
    mentioned = [p for p in suspects if p.slot.role is Role.WORKER or "feeder" in complaints]
    return next(iter(named or mentioned), None)


def _precedence(process: Process) -> tuple[bool, float]:
    """News of a kill travels more slowly than the errors that it causes, so it goes first regardless."""
    code = process.returncode or 0
    killed = process.crash is None and (
        process.how is not None or (code < 0 and code not in _FOLLOW_ON_SIGNALS)
    )
    return not killed, process.ended_at or 0.0


def explain(processes: Sequence[Process], verdict: str | None = None) -> JobError:
    """`verdict` says why an elastic job did not recover."""
    failed = [p for p in processes if p.has_failed and not p.is_forgiven and p.slot.role is not Role.FEEDER]
    failed.sort(key=_precedence)
    cause = first_cause(processes)
    if cause is None and verdict is not None:
        return JobError(f"the job failed: {verdict}")
    cause = cause or failed[0]
    where = f"process {cause.pid} on {cause.slot.host}" if cause.pid else f"on {cause.slot.host}"
    heading = f"the job failed{f': {verdict}' if verdict else ''}. First cause: {cause.slot.label}"
    code = cause.returncode or 1
    if cause.crash is not None:
        message, code = f"{heading} ({where}) raised an exception:\n{cause.crash.traceback.rstrip()}", 1
    elif not cause.has_failed:
        message = (
            f"{heading} ({where}) exited early, with status 0, while {failed[0].slot.label} still needed it. "
            "Every worker must make the same calls to the end"
        )
    else:
        message = f"{heading} ({where}) {cause.account}{_last_words(cause)}"
    return JobError(message, 128 - code if code < 0 else code, cause.slot)


def _last_words(process: Process) -> str:
    if process.how is not None:
        return ""
    if process.returncode == -signal.SIGKILL:
        return ". If nobody sent that signal, the host probably ran out of memory"
    lines = [line.decode(errors="replace") for line in process.sources["stderr"].tail]
    openings = [n for n, line in enumerate(lines) if any(opening in line for opening in _TRACE_OPENINGS)]
    lines = lines[openings[-1] :] if openings else lines[-_LAST_WORDS_LINES:]
    return ". Its last output:\n" + "\n".join(lines).rstrip() if any(lines) else ""
