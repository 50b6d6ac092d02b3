"""Carries out a plan of faults, and checks that each one struck and was recovered from as promised."""

import contextlib
import math
import os
import re
import signal
import threading
import time
from typing import NamedTuple

import psutil

from tests.chaos.plan import Fault
from tests.support.jobs import is_running, wait_until

_CUT = """nft -f - <<'END'
table inet chaos {
    chain incoming { type filter hook input priority 0; iifname != "lo" drop; }
    chain outgoing { type filter hook postrouting priority 0; oifname != "lo" drop; }
}
END"""
_EVICTION_S = 120


class Strike(NamedTuple):
    fault: Fault
    time: float
    step: int  # the highest that any worker had begun
    victims: list[dict]  # members, as `gradwire status` lists them

    def pids(self, role):
        return {victim["pid"] for victim in self.victims if victim["role"] == role}


class Saboteur:
    """A `Run`'s `on_point`. Partitions need the `network` that the job runs in.

    A suspension lasts for `suspension_s`. `on_strike` hears of each fault.
    """

    def __init__(self, shape, faults, *, suspension_s=0, network=None, on_strike=lambda fault: None):
        self.pending, self.strikes = list(faults), []
        self._shape, self._suspension_s, self._on_strike = shape, suspension_s, on_strike
        self._hosts = {host.name: host for host in network or ()}
        self._lock = threading.Lock()
        self._threads, self._timers = [], []
        self._step = 0
        self._latest_steps = {}  # each rank's latest "forward" point
        self._gate = None  # the last step at whose start the workers were looked at
        self._is_armed = False
        self._best = None

    def __call__(self, run, point):
        with self._lock:
            if point.phase == "forward":
                self._step, self._latest_steps[point.rank] = max(self._step, point.step), point
                if self._gate != (point.generation, point.step):
                    self._gate = point.generation, point.step
                    self._arm(run, point)
            if self.pending and self._is_due(self.pending[0], point):
                return self._begin(run, self.pending.pop(0))

    def check_stop(self, run):
        """After a launch that SIGTERM has ended."""
        assert self.strikes[-1].fault.kind == "SIGTERM", f"a stop that nobody asked for\n{run.log[-6000:]}"
        assert _list_best(run) == self._best, f"the stop touched the best checkpoint\n{run.log[-6000:]}"

    def verify(self, run):
        assert not self.pending, f"never fired: {self.pending[0]}\n{run.log[-6000:]}"
        # A recovery that crashes is itself recovered from, and would pass unseen.
        crash = re.search(r"^gradwire: \w+ \d+ on \S+ (raised|exited).*", run.log, re.M)
        assert not crash, run.log[max(crash.start() - 6000, 0) : crash.end()]
        kinds = [strike.fault.kind for strike in self.strikes]
        assert run.log.count("it hung in sample") == kinds.count("hung read"), "a hung read was not named"
        assert run.log.count("kept the others waiting") >= kinds.count("stuck thread"), "none was blamed"
        assert run.log.count(") is at:") >= kinds.count("stuck thread"), "a stack was not shown"
        incidents = self.incidents()
        for incident, following in zip(incidents, [*incidents[1:], None], strict=True):
            self._verify_recovery(run, incident, following[0].time if following else math.inf)

    def incidents(self):
        """Each strike, with those that followed it in its recovery."""
        incidents = []
        for strike in self.strikes:
            if not strike.fault.follows:
                incidents.append([])
            incidents[-1].append(strike)
        return incidents

    def _arm(self, run, point):
        """Lets the next fault strike once the job is whole. All workers wait here, so none looks stuck."""
        fault = self.pending[0] if self.pending else None
        if self._is_armed or (fault and (fault.follows or point.step < fault.step)):
            return
        while self._timers:
            self._timers.pop().join()
        last = self.strikes[-1] if self.strikes else None
        # Two steps on, every worker has taken a whole step since the strike.
        if last and (
            point.step < last.step + 2 or min(p.time for p in self._latest_steps.values()) < last.time
        ):
            return
        self._await_evictions(run)
        if fault:
            wait_until(lambda: self._find(run, fault), f"a victim for: {fault}", _EVICTION_S)
        self._is_armed = True

    def _is_due(self, fault, point):
        if fault.phase == "start-up":
            return point.phase == fault.phase
        if (point.phase, point.rank) != (fault.phase, fault.witness):
            return False
        if fault.follows:  # the recovery must be from the fault before, which may still be on its way
            return not any(timer.is_alive() for timer in self._timers) and point.time > self.strikes[-1].time
        return self._is_armed

    def _begin(self, run, fault):
        self._is_armed = False
        faults = [fault]
        if self.pending and self.pending[0].phase is None:
            faults.append(self.pending.pop(0))
        order = None if fault.delay_s else self._strike(run, faults.pop(0))

        def strike_later():
            for each in faults:
                time.sleep(each.delay_s)
                self._strike(run, each)

        if faults:
            self._timers.append(_start(run, strike_later))
        return order

    def _strike(self, run, fault):
        members, target = wait_until(lambda: self._find(run, fault), f"a victim for: {fault}", _EVICTION_S)
        victims, order, begun = [target], None, time.monotonic()
        if fault.kind.endswith("kill"):
            _signal([target["pid"]], signal.SIGKILL)
        elif fault.kind == "freeze":
            _signal(_family(target["pid"]), signal.SIGSTOP)
        elif fault.kind == "stuck thread":
            order = "sleep"
        elif fault.kind == "hung read":
            victims = []
            (run.folder / "trap").touch()
        elif fault.kind == "partition":
            victims = [member for member in members if member["host"] == target["host"]]
            self._cut_off(run, self._hosts[target["host"]])
        elif fault.kind == "suspension":
            victims = []
            time.sleep(0.3)  # by now the others wait for this worker
            with _suspended(_family(run.launcher.pid)):
                time.sleep(self._suspension_s)
            time.sleep(1.5)  # long enough for a complaint
        elif fault.kind == "host pause":
            victims, known = members, len(run.log)
            with _suspended(_family(run.launcher.pid)[1:]):
                wait_until(lambda: "was evicted" in run.log[known:], "the host to be missed", _EVICTION_S)
        else:
            victims, order, self._best = members, "stop_requested", _list_best(run)
            run.launcher.terminate()
        self.strikes.append(Strike(fault, begun, self._step, victims))
        self._on_strike(fault)
        return order

    def _find(self, run, fault):
        """All live processes and the victim, which may be a replacement that is still starting."""
        status = run.status()
        spares = [
            {**spare, "role": "spare", "rank": 0, "state": "spare"} for spare in status.get("spares", ())
        ]
        struck = {victim["pid"] for strike in self.strikes[-2:] for victim in strike.victims}
        members = [
            member
            for member in (*status["members"], *spares)
            if member["state"] != "ended"
            and member["pid"] not in struck
            and member["pid"]
            and is_running(member["pid"])
        ]
        for member in members:
            if (member["role"], member["rank"]) == (fault.role, fault.rank):
                return members, member
        time.sleep(0.05)
        return None

    def _cut_off(self, run, host):
        """The host comes back as soon as the launcher has given it up, perhaps with its old processes."""
        known = len(run.log)
        host.shell(_CUT)

        def heal():
            try:
                wait_until(lambda: host.name in run.log[known:], f"{host.name} to be missed", _EVICTION_S)
            finally:
                host.shell("nft delete table inet chaos")

        self._threads.append(_start(run, heal))

    def _await_evictions(self, run):
        while self._threads:
            self._threads.pop().join()
        pids = [victim["pid"] for strike in self.strikes[-2:] for victim in strike.victims]
        traps = list(run.folder.glob("trap-*"))
        pids += [int(trap.name.partition("-")[2]) for trap in traps]
        wait_until(lambda: not any(map(is_running, pids)), f"the end of {self.strikes[-2:]}", _EVICTION_S)
        for trap in traps:
            trap.unlink()

    def _verify_recovery(self, run, incident, until):
        """Equal weights alone would also follow from restarting everybody from a checkpoint each time."""
        story = "; then ".join(str(strike.fault) for strike in incident)
        first, steps = incident[0], run.steps()
        before = {point.rank: point for point in steps if point.time < first.time}
        window = [point for point in steps if first.time < point.time < until]
        # The last save is followed by no step, but by a recovery.
        after = {point.pid for point in run.points if incident[-1].time < point.time < until}
        after &= set(
            {point.rank: point.pid for point in run.points if point.time < until and point.step}.values()
        )
        survivors = {point.pid for point in before.values()}.difference(*(s.pids("worker") for s in incident))
        assert survivors <= after, f"a survivor lost its process after {story}"
        lost_roles = [victim["role"] for strike in incident for victim in strike.victims]
        if window and (
            first.fault.kind == "SIGTERM" or (survivors and self._shape.keeps_commits(lost_roles))
        ):
            committed = min(point.step for point in before.values()) - (first.fault.kind != "SIGTERM")
            assert min(point.step for point in window) >= committed, f"commits were lost after {story}"
        if not {"worker", "server"} & set(lost_roles):
            generations = {point.generation for point in (*before.values(), *window)}
            assert len(generations) == 1, f"the workers needlessly regrouped after {story}"


def _start(run, function):
    def guarded():
        try:
            function()
        except Exception as error:
            run.fail(error)

    thread = threading.Thread(target=guarded, daemon=True)
    thread.start()
    return thread


def _family(pid):
    return [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]


def _signal(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


@contextlib.contextmanager
def _suspended(pids):
    _signal(pids, signal.SIGSTOP)
    try:
        yield
    finally:
        _signal(pids, signal.SIGCONT)


def _list_best(run):
    return sorted(run.folder.glob("best-*/checkpoint-*"))
