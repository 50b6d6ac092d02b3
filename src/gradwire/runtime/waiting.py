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

_log = logging.getLogger("gradwire")

STALL_REMEDY = "if that is normal, raise GRADWIRE_STALL_TIMEOUT_S"
# A shorter wait is ordinary, and not worth the probes for a deadlock.
_SLOW_S = 0.75


class Wait:
    """The clock of one wait. The waiter sleeps in its own way, for at most `sleep_s`, and then calls `check`.

    A warning comes every `warning_s`, and `DeadlineError` after `timeout_s`. Zero or None turns either off.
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
    ) -> None:
        self._label, self._remedy = label, remedy
        self._started = time.monotonic() if started is None else started
        self._warning_s = warning_s or math.inf
        self._warn_after_s = self._warning_s
        self._timeout_s = timeout_s or math.inf

    @classmethod
    def for_peers(cls, settings: Settings, *, started: float | None = None) -> "Wait":
        """A wait under the job's stall settings."""
        warning_s, timeout_s = settings.stall_warning_s, settings.stall_timeout_s
        return cls(settings.label, warning_s=warning_s, timeout_s=timeout_s, started=started)

    @property
    def sleep_s(self) -> float:
        """The time until `check` is due."""
        return clock.Deadline(min(self._warn_after_s, self._timeout_s), self._started).sleep_s

    def check(self, awaited: Callable[[], str]) -> None:
        """Warns or raises when it is time. `awaited` completes "waited 60 s for ...", and runs only then."""
        waited_s = clock.since(self._started)
        if waited_s >= self._timeout_s:
            raise DeadlineError(f"{self._label} waited {self._timeout_s:g} s for {awaited()}; {self._remedy}")
        if waited_s >= self._warn_after_s:
            self._warn_after_s = waited_s + self._warning_s
            _log.warning("gradwire: %s has waited %.0f s for %s", self._label, waited_s, awaited())

    def blocked(self, call: str | None = None, *, detail: str | None = None, raises: bool = True) -> None:
        """Says that only another worker's call can end this wait. Raises `MismatchError` if none can come.

        Call it every `sleep_s`, each time after finding the wait unfinished, and with no lock held. Whatever
        could end the wait must be counted in a `Ledger`, or come from the coordinator.

        `call` completes "worker 0 is in ...", for a thread of the script. One that waits on its behalf may
        add a `detail`. Without `raises`, some other blocked thread must raise, and so end this wait.
        """
        if time.monotonic() - self._started >= _SLOW_S:
            context.part(BlockedThreads).note(call, detail, raises)
