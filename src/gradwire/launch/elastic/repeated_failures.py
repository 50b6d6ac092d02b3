"""Recognises a bug, which a restart cannot cure: the same failure at the same step, twice."""

import signal
from collections.abc import Hashable

from gradwire.launch.processes import Process
from gradwire.membership.records import Crash

# A process does these to itself. Any other signal, and any eviction, came from outside.
_OWN_SIGNALS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT)


class RepeatedFailures:
    """Workers that fail alike in one generation met the bug together, which counts once."""

    def __init__(self) -> None:
        self._first_seen: dict[tuple[str, int | None], Hashable] = {}

    def is_repeat(self, process: Process, generation: int, job_step: int | None) -> bool:
        """`job_step` stands in for a process that had no time to say its own."""
        returncode = process.returncode or 0
        if process.crash is not None and not process.crash.follow_on:
            kind = _kind(process.crash)
        elif (
            process.crash is None and process.how is None and (returncode > 0 or -returncode in _OWN_SIGNALS)
        ):
            kind = process.account
        else:
            return False
        if process.is_newcomer:
            return self._saw(f"{process.slot.role} {kind} at the start", None, process.id)
        if returncode < 0 and process.crash is None and job_step is not None:
            process.step = job_step
        return process.step is not None and self._saw(kind, process.step, generation)

    def is_repeated_error(self, error: Crash, generation: int, step: int | None) -> bool:
        """For an error that broke a generation although nobody was lost."""
        return self._saw(f"survived {_kind(error)}", step, generation)

    def _saw(self, kind: str, step: int | None, occasion: Hashable) -> bool:
        return self._first_seen.setdefault((kind, step), occasion) != occasion


def _kind(crash: Crash) -> str:
    """The exception's type. Its text may hold addresses or times."""
    return crash.summary.partition(":")[0]
