"""Tells a feeder that is frozen, or hangs in a read, from one that is busy."""

import contextlib
import time
from typing import NamedTuple

import psutil

from gradwire.feed.batch.current_sample import IDLE, NO_SAMPLE, OPENING, CurrentSample
from gradwire.runtime import clock

# Less than this is the housekeeping of a library's threads. A download, or a wait that polls, does more.
_WAKEUPS_PER_S = 3
_CPU_SHARE = 0.02


class _Activity(NamedTuple):
    measured_at: float
    cpu_s: float
    wakeups: int


class FeederWatchdog:
    """Watches one process. Building a source may take any time.

    A read hangs if it has done nothing for `evict_after_s`. One that keeps busy has `stall_timeout_s`.
    """

    def __init__(
        self, pid: int, current: CurrentSample, evict_after_s: float, stall_timeout_s: float | None
    ) -> None:
        self._pid, self._current = pid, current
        self._evict_after_s, self._stall_timeout_s = evict_after_s, stall_timeout_s
        self._read: list[int] = []
        self._unfrozen_at = self._read_began_at = self._active_at = time.monotonic()
        self._activity: _Activity | None = None

    def verdict(self) -> str | None:
        """Why to evict it, in words that follow its name. Call this several times a second."""
        try:
            process = psutil.Process(self._pid)
            if process.status() != psutil.STATUS_STOPPED:
                self._unfrozen_at = time.monotonic()
                return self._judge_read(process)
        except psutil.Error:
            return None
        is_overdue = clock.since(self._unfrozen_at) > self._evict_after_s
        return f"was evicted: it was frozen for {self._evict_after_s:g} s" if is_overdue else None

    def _judge_read(self, process: psutil.Process) -> str | None:
        reader, ticket, sample = read = list(self._current.slots)
        if read != self._read or reader == IDLE or ticket == OPENING:
            self._read, self._activity = read, None
            self._read_began_at = self._active_at = time.monotonic()
            return None
        what = "a batch" if sample == NO_SAMPLE else f"sample {sample}"
        if self._stall_timeout_s and clock.since(self._read_began_at) > self._stall_timeout_s:
            return f"was evicted: it spent {self._stall_timeout_s:g} s on {what} (--stall-timeout)"
        before = self._activity
        if clock.since(before.measured_at if before else self._active_at) < self._evict_after_s / 2:
            return None
        now = self._activity = _measure(process)
        if before is not None and _has_worked(before, now):
            self._active_at = now.measured_at
        if before is not None and clock.since(self._active_at) >= self._evict_after_s:
            return f"was evicted: it hung in {what} for {self._evict_after_s:g} s (--evict-after)"
        return None


def _measure(feeder: psutil.Process) -> _Activity:
    """Over all its threads, and the programs that the dataset runs."""
    cpu_s, wakeups = 0.0, 0
    for process in (feeder, *feeder.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            cpu_s += sum(process.cpu_times()[:4])
            wakeups += sum(
                psutil.Process(thread.id).num_ctx_switches().voluntary for thread in process.threads()
            )
    return _Activity(time.monotonic(), cpu_s, wakeups)


def _has_worked(before: _Activity, now: _Activity) -> bool:
    """The counts fall when a thread ends. The kernel counts time in ticks, of which one proves nothing."""
    interval_s = max(clock.since(before.measured_at), 1.0)
    cpu_s, wakeups = now.cpu_s - before.cpu_s, now.wakeups - before.wakeups
    return cpu_s > _CPU_SHARE * interval_s or not 0 <= wakeups <= _WAKEUPS_PER_S * interval_s
