"""Carries out a plan of faults, and checks that each one struck and was recovered from as promised."""

import contextlib
import re
import signal
import threading
import time
from typing import NamedTuple

import psutil

from tests.chaos.plan import RECOVERY_PHASES, Fault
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
    generation: int
    victims: list[dict]  # members, as `gradwire status` lists them

    def pids(self, role):
        return {victim["pid"] for victim in self.victims if victim["role"] == role}


class Saboteur:
    """A `Run`'s `on_point`. Partitions need the `network` that the job runs in."""

    def __init__(self, faults, network=None):
        self.pending, self.strikes = list(faults), []
        self._hosts = {host.name: host for host in network or ()}
        self._lock = threading.Lock()
        self._healers = []

    def __call__(self, run, point):
        if point.phase == "end":
            self._await_evictions()  # or the job's own end would pass for one
        with self._lock:
            if self.pending and self._is_due(self.pending[0], point):
                self._strike(run, self.pending.pop(0), point)

    def verify(self, run):
        assert not self.pending, f"never fired: {self.pending[0]}\n{run.log[-6000:]}"
        # A recovery that crashes is itself recovered from, and would pass unseen.
        assert not re.search(r"^gradwire: \w+ \d+ on \S+ (raised|exited)", run.log, re.M), run.log[-6000:]
        for incident in self.incidents():
            _verify_recovery(run, incident)

    def incidents(self):
        """Each strike in a step, with those in the recovery from it."""
        incidents = []
        for strike in self.strikes:
            if strike.fault.phase not in RECOVERY_PHASES:
                incidents.append([])
            incidents[-1].append(strike)
        return incidents

    def _is_due(self, fault, point):
        if (point.phase, point.rank) != (fault.phase, fault.witness):
            return False
        return fault.phase in RECOVERY_PHASES or point.step == fault.step

    def _strike(self, run, fault, point):
        self._await_evictions()
        members, target = wait_until(lambda: self._find(run, fault), f"a victim for: {fault}", _EVICTION_S)
        assert fault.role != "worker" or target["pid"] == point.pid, (target, point)
        victims = [target]
        if fault.kind == "partition":
            victims = [member for member in members if member["host"] == target["host"]]
            self._cut_off(run, self._hosts[target["host"]])
        elif fault.kind == "freeze":
            process = psutil.Process(target["pid"])
            for frozen in (process, *process.children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    frozen.send_signal(signal.SIGSTOP)
        else:
            psutil.Process(target["pid"]).kill()
        self.strikes.append(Strike(fault, time.monotonic(), point.generation, victims))

    def _find(self, run, fault):
        members = [
            member
            for member in run.status()["members"]
            if member["state"] in ("running", "elastic", "regrouping") and is_running(member["pid"])
        ]
        for member in members:
            if (member["role"], member["rank"]) == (fault.role, fault.rank):
                return members, member
        time.sleep(0.5)  # a feeder's replacement is still starting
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

        self._healers.append(threading.Thread(target=heal, daemon=True))
        self._healers[-1].start()

    def _await_evictions(self):
        for healer in self._healers:
            healer.join()
        if self.strikes:
            last = self.strikes[-1]
            pids = [victim["pid"] for victim in last.victims]
            wait_until(lambda: not any(map(is_running, pids)), f"the end of: {last.fault}", _EVICTION_S)


def resumption(run, incident):
    """Each worker's first step after the incident."""
    broken = max((s.generation for s in incident if s.pids("worker") or s.pids("server")), default=None)
    earlier = {point.pid for point in run.steps() if point.time < incident[0].time}
    firsts = {}
    for point in run.steps():
        is_recovered = broken is None or point.generation != broken or point.pid not in earlier
        if point.time > incident[-1].time and is_recovered:
            firsts.setdefault(point.rank, point)
    return list(firsts.values())


def _verify_recovery(run, incident):
    """Equal weights alone would also follow from restarting everybody from a checkpoint each time."""
    fault, story = incident[0].fault, f"{[str(strike.fault) for strike in incident]}\n{run.log[-6000:]}"
    before = {point.rank: point.pid for point in run.steps() if point.time < incident[0].time}
    survivors = set(before.values()).difference(*(strike.pids("worker") for strike in incident))
    after = resumption(run, incident)
    assert survivors <= {point.pid for point in after}, f"a survivor lost its process after {story}"
    if survivors and not any(strike.pids("server") for strike in incident):
        assert min(point.step for point in after) >= fault.step - 1, f"commits were lost after {story}"
