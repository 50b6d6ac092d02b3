"""Waiting for another process, with a stall warning, a deadline, and an end to any deadlock."""

import logging
import math
import time
from collections.abc import Callable

from gradwire.errors import DeadlineError
from gradwire.job import Settings
from gradwire.runtime import clock
from gradwire.runtime.blocked import BlockedThreads
from gradwire.runtime.context import context
from gradwire.runtime.stalls import ELSEWHERE, SURVEY_S, Findings, Holdup, Investigator, Stalls
from gradwire.runtime.threads import Background

_log = logging.getLogger("gradwire")

STALL_REMEDY = "if that is normal, raise GRADWIRE_STALL_TIMEOUT_S or --stall-timeout"
# A shorter wait is ordinary, and not worth the probes for a deadlock.
_SLOW_S = 0.75
# How many stall timeouts a wait may last if its cause only waits in turn, as for a feeder that is replaced.
_MAX_TIMEOUTS = 4


class Wait:
    """The clock of one wait. The waiter sleeps in its own way, for at most `sleep_s`, and then calls `check`.

    A warning comes every `warning_s`, and `DeadlineError` after `timeout_s`. Zero or None turns either off.
    With `evicts`, an elastic job replaces whoever holds the wait up instead, which ends it with a loss.
    `label` names the waiter, and `started` is on the clock of `time.monotonic`. Time for which the process
    was suspended does not count.
    """

    def __init__(
        self,
        label: str,
        *,
        warning_s: float | None = None,
        timeout_s: float | None = None,
        remedy: str = STALL_REMEDY,
        started: float | None = None,
        evicts: bool = False,
    ) -> None:
        self._label, self._remedy, self._evicts = label, remedy, evicts
        self.started = time.monotonic() if started is None else started
        self._warning_s = self._warn_after_s = warning_s or math.inf
        self._timeout_s = self._expire_after_s = timeout_s or math.inf
        self._warning: Background[None] | None = None
        self._complaint: Background[Findings] | None = None

    @classmethod
    def for_peers(
        cls, settings: Settings, *, label: str | None = None, started: float | None = None, warns: bool = True
    ) -> "Wait":
        """A wait under the job's stall settings."""
        return cls(
            label or settings.label,
            warning_s=settings.stall_warning_s if warns else None,
            timeout_s=settings.stall_timeout_s,
            started=started,
            evicts=settings.elastic,
        )

    @property
    def sleep_s(self) -> float:
        """The time until `check` is due."""
        if self._complaint is not None:
            return clock.POLL_S / 4
        return clock.Deadline(min(self._warn_after_s, self._expire_after_s), self.started).sleep_s

    @property
    def is_slow(self) -> bool:
        return time.monotonic() - self.started >= _SLOW_S

    def check(self, awaited: Callable[[], str], holdup: Holdup = ELSEWHERE) -> None:
        """Warns or raises when it is time. `awaited` completes "waited 60 s for ...", and runs only then.

        With a `holdup`, both first ask the coordinator for the cause. That takes about a second and never
        blocks, so keep this object and go on calling.
        """
        waited_s, stalls = clock.since(self.started), context.part(Stalls)
        stalls.note(holdup, waited_s)
        investigator = None if holdup is ELSEWHERE else stalls.investigator
        if waited_s >= self._expire_after_s and investigator is None:
            raise self._error(awaited())
        if waited_s >= self._expire_after_s and investigator is not None:
            self._expire(investigator, awaited, holdup, waited_s)
        elif waited_s >= self._warn_after_s:
            self._warn_after_s = waited_s + self._warning_s
            if investigator is None:
                self._warn(awaited(), waited_s, "")
            elif self._warning is None or not self._warning.is_running:
                self._warning = Background("stall", self._explain, investigator, awaited(), holdup, waited_s)

    def _expire(
        self, investigator: Investigator, awaited: Callable[[], str], holdup: Holdup, waited_s: float
    ) -> None:
        if self._complaint is None:
            self._complaint = Background("stall", self._complain, investigator, awaited(), holdup, waited_s)
        elif not self._complaint.is_running:
            findings, self._complaint = self._complaint.result(), None
            self._expire_after_s = waited_s + max(1.0, self._timeout_s / 4)
            is_patient = waited_s < _MAX_TIMEOUTS * max(self._timeout_s, 2 * SURVEY_S)
            if findings.advice == "raise" or (findings.advice == "ask again" and not is_patient):
                raise self._error(awaited(), findings.text)

    def _explain(self, investigator: Investigator, what: str, holdup: Holdup, waited_s: float) -> None:
        self._warn(what, waited_s, investigator.complain(holdup.waiter, waited_s, None).text)

    def _complain(self, investigator: Investigator, what: str, holdup: Holdup, waited_s: float) -> Findings:
        findings = investigator.complain(holdup.waiter, waited_s, self._timeout_s if self._evicts else None)
        if findings.advice == "await recovery" and findings.text:
            self._warn(what, waited_s, findings.text)  # from here, since the loss may end the wait first
        return findings

    def _warn(self, what: str, waited_s: float, cause: str) -> None:
        _log.warning("gradwire: %s has waited %.0f s for %s%s", self._label, waited_s, what, cause)

    def _error(self, what: str, cause: str = "") -> DeadlineError:
        return DeadlineError(f"{self._label} waited {self._timeout_s:g} s for {what}; {self._remedy}{cause}")

    def blocked(self, call: str | None = None, *, raises: bool = True) -> None:
        """Says that only another worker's call can end this wait. Raises `MismatchError` if none can come.

        Call it every `sleep_s`, each time after finding the wait unfinished, and with no lock held. Whatever
        could end the wait must be counted in a `Ledger`, or come from the coordinator.

        `call` completes "worker 0 is in ...", for a thread of the script. Without `raises`, some other
        blocked thread must raise, and so end this wait.
        """
        if self.is_slow:
            context.part(BlockedThreads).note(call, (), raises)
