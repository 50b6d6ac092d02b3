"""Time for deadlines, which leaves out the time for which this process stood still.

A scheduler may suspend a whole job, and a host may pause its machines. No peer could answer meanwhile, so no
deadline may pass because of it. The kernel has no clock that stops with a process. But whoever waits here
looks at the clock several times a second, so a long gap between two looks of any threads shows a standstill.

Moments are still those of `time.monotonic`. Only their ages come from here.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gradwire.runtime.threads import Background

# A waiter sleeps for no longer than this at a time.
POLL_S = 0.2
_GAP_S = 1.5
_GAPS_KEPT = 32

# The latest look, and the start and end of each gap. It is replaced whole, so threads and forks need no lock:
# a write that loses a race also puts back the look before the gap, which the next look then finds again.
_record: tuple[float, tuple[tuple[float, float], ...]] = (math.inf, ())


def since(moment: float) -> float:
    """The seconds for which this process has run since then. A gap counts as one sleep."""
    global _record
    looked_at, gaps = _record
    now = time.monotonic()
    if now - looked_at > _GAP_S:
        gaps = (*gaps[1 - _GAPS_KEPT :], (looked_at, now - POLL_S))
    _record = now, gaps
    return now - moment - sum(end - max(start, moment) for start, end in gaps if end > moment)


class Deadline:
    """Passes after `timeout_s` of `since`, or never if that is None. `started` defaults to now."""

    def __init__(self, timeout_s: float | None, started: float | None = None) -> None:
        self._timeout_s = math.inf if timeout_s is None else timeout_s
        self._started = time.monotonic() if started is None else started

    @property
    def left_s(self) -> float:
        return max(0.0, self._timeout_s - since(self._started))

    @property
    def has_passed(self) -> bool:
        return not self.left_s

    @property
    def sleep_s(self) -> float:
        """How long to sleep before looking again."""
        return min(self.left_s, POLL_S)

    def wait(self, sleep: Callable[[float], object]) -> bool:
        """Calls something like `Event.wait` until it gives a true value, at least once. False if too late."""
        while not sleep(self.sleep_s):
            if self.has_passed:
                return False
        return True


@contextmanager
def watched() -> Iterator[None]:
    """For a deadline around calls that block for seconds, which would otherwise pass for standstills."""
    done = threading.Event()
    watcher = Background("clock", Deadline(None).wait, done.wait)
    try:
        yield
    finally:
        done.set()
        watcher.join()
