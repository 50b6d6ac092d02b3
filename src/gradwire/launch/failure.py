"""Finds the first cause of a job's failure among the errors that followed from it."""

import re
import signal
from collections.abc import Sequence

from gradwire.job import Role
from gradwire.launch.commands import is_foreground
from gradwire.launch.errors import JobError
from gradwire.launch.processes import Process

# Gloo and NCCL abort when a peer goes, so these two signals prove nothing about who was first.
_FOLLOW_ON_SIGNALS = (-signal.SIGABRT, -signal.SIGPIPE)
_TRACE_OPENINGS = ("Traceback (most recent call last)", "Fatal Python error")
_LAST_WORDS_LINES = 10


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


def first_failure(processes: Sequence[Process]) -> Process:
    """Of a job that has failed. It may only have followed from the first cause."""
    failed = [p for p in processes if p.has_failed and not p.is_forgiven and p.slot.role is not Role.FEEDER]
    return min(failed, key=_precedence)


def explain(processes: Sequence[Process], verdict: str | None = None) -> JobError:
    """`verdict` says why an elastic job did not recover."""
    cause = first_cause(processes)
    if cause is None and verdict is not None:
        return JobError(f"the job failed: {verdict}")
    cause = cause or first_failure(processes)
    where = f"process {cause.pid} on {cause.slot.host}" if cause.pid else f"on {cause.slot.host}"
    heading = f"the job failed{f': {verdict}' if verdict else ''}. First cause: {cause.slot.label}"
    code = cause.returncode or 1
    if cause.crash is not None:
        message, code = f"{heading} ({where}) raised an exception:\n{cause.crash.traceback.rstrip()}", 1
    elif not cause.has_failed:
        message = (
            f"{heading} ({where}) exited early, with status 0, while {first_failure(processes).slot.label} "
            "still needed it. Every worker must make the same calls to the end"
        )
    else:
        message = f"{heading} ({where}) {cause.account}{_last_words(cause)}"
    if message.endswith("bdb.BdbQuit") and not is_foreground(cause.slot):
        message += (
            "\nThat is a breakpoint, but only worker 0 has the keyboard: "
            "write `if rank == 0: breakpoint()`, or skip breakpoints with `-e PYTHONBREAKPOINT=0`"
        )
    return JobError(message, 128 - code if code < 0 else code, cause.slot)


def _last_words(process: Process) -> str:
    if process.how is not None:
        return ""
    if process.returncode == -signal.SIGKILL:
        return ". If nobody sent that signal, the host probably ran out of memory"
    lines = [line.decode(errors="replace") for line in process.outputs["stderr"].tail]
    openings = [n for n, line in enumerate(lines) if any(opening in line for opening in _TRACE_OPENINGS)]
    lines = lines[openings[-1] :] if openings else lines[-_LAST_WORDS_LINES:]
    return ". Its last output:\n" + "\n".join(lines).rstrip() if any(lines) else ""
