"""Tells frozen processes and cut-off hosts from busy ones.

Heartbeats come from a Python thread, which one long call that holds the interpreter's lock silences. So
silence only raises a question, and the host's agent answers it: does the kernel still run any thread of
that process? A thread that waits for the lock wakes every few milliseconds, so a busy process always
shows activity, and one that is stopped or frozen shows none.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from gradwire.launch.processes import Process, ProcessTable
from gradwire.launch.protocol import Message
from gradwire.membership.coordinator.server import Coordinator

_ROUNDS_PER_EVICTION = 8


@dataclass
class _Liveness:
    alive_at: float
    # When the question that is still unanswered was asked.
    asked_at: float | None = None
    activity: int | None = None


class Watchdog:
    def __init__(self, table: ProcessTable, coordinator: Coordinator, limit_s: float) -> None:
        self._table, self._coordinator, self._limit_s = table, coordinator, limit_s
        self._liveness: dict[int, _Liveness] = {}
        self._last_round = time.monotonic()

    def hear(self, report: Message) -> None:
        """Takes an agent's answer."""
        if (liveness := self._liveness.get(report["id"])) is None:
            return
        # A process without a connection has no thread of ours, and may rightly sit idle.
        may_idle = report["activity"] is None or self._coordinator.last_heard(report["id"]) is None
        has_moved = liveness.activity not in (None, report["activity"])
        is_cut_off = self._table.processes[report["id"]].has_vanished
        if not report["is_stopped"] and not is_cut_off and (may_idle or has_moved):
            liveness.alive_at = time.monotonic()
        liveness.activity, liveness.asked_at = report["activity"], None

    def overdue(self) -> Iterator[tuple[Process, bool]]:
        """The processes to evict, each with whether its whole host is silent. Call this often."""
        now, limit_s = time.monotonic(), self._limit_s
        pause_s = now - self._last_round
        if pause_s < limit_s / _ROUNDS_PER_EVICTION:
            return
        self._last_round = now
        if pause_s > limit_s / 2:  # the launcher itself stood still, as after Ctrl-Z
            self._liveness.clear()
        processes = [p for p in self._table.all_running() if p.agent is not None]
        self._liveness = {p.id: self._liveness.get(p.id) or _Liveness(now) for p in processes}
        for process in processes:
            liveness, agent = self._liveness[process.id], process.agent
            assert agent is not None
            if agent.is_blocked:  # its answers are stuck behind output that nobody reads
                liveness.alive_at = now
            liveness.alive_at = max(liveness.alive_at, self._coordinator.last_heard(process.id) or 0)
            if now - liveness.alive_at > limit_s:
                yield process, now - agent.last_heard > limit_s / 2 and liveness.asked_at is not None
            elif now - liveness.alive_at > limit_s / 4 and liveness.asked_at is None:
                liveness.asked_at = now
                agent.request("examine", id=process.id, pid=process.joined_pid)
