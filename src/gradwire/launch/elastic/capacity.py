"""Which hosts an elastic job can use right now, and for how many workers."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable

from gradwire.errors import Error
from gradwire.launch.agents import Agents
from gradwire.launch.clusters.base import Cluster
from gradwire.launch.clusters.discovery import SURVEY_INTERVAL_S
from gradwire.launch.spec import JobSpec
from gradwire.runtime.threads import Background


class Capacity:
    """What the cluster offers, on hosts whose agents answer, less the slots that failures have spoilt.

    A thread asks a changing cluster once a second. All else belongs to the supervisor's thread.
    """

    def __init__(self, spec: JobSpec, cluster: Cluster, agents: Agents, note: Callable[[str], None]) -> None:
        self._spec, self._cluster, self._agents, self._note = spec, cluster, agents, note
        self._offered = dict(cluster.offer)
        self._spoilt_until: dict[str, list[float]] = {}
        self._failures: Counter[str] = Counter()
        self._closed = threading.Event()
        self._surveyor = Background("survey", self._survey) if cluster.can_change else None

    def slots(self) -> dict[str, int]:
        """Hosts are in the order in which they should be filled."""
        now, offered = time.monotonic(), self._offered
        # A host that leaves the list and returns is taken for a new machine.
        self._spoilt_until = {
            host: [until for until in untils if until > now]
            for host, untils in self._spoilt_until.items()
            if host in offered
        }
        return {
            host: max(count - len(self._spoilt_until.get(host, ())), 0)
            for host, count in offered.items()
            if self._agents.is_ready(host)
        }

    def is_offered(self, host: str) -> bool:
        return self._offered.get(host, 0) > 0

    def dial(self, workers: int) -> None:
        """Starts agents on offered hosts that have none: enough for `workers`, and as many to spare."""
        missing = 2 * workers
        for host, count in self._offered.items():
            if missing > 0 and self._agents.dial(host):
                missing -= max(count - len(self._spoilt_until.get(host, ())), 0)

    def forgive(self) -> None:
        self._spoilt_until.clear()

    def spoil(self, host: str) -> None:
        """Takes away the slot of a worker that failed, so that growth does not replace it for free."""
        pause_s = math.inf
        if self._spec.cooldown_range_s is not None:
            shortest_s, longest_s = self._spec.cooldown_range_s
            pause_s = min(shortest_s * 2 ** min(self._failures[host], 30), longest_s)
        self._failures[host] += 1
        self._spoilt_until.setdefault(host, []).append(time.monotonic() + pause_s)

    def close(self) -> None:
        self._closed.set()
        if self._surveyor is not None:
            self._surveyor.join(1)

    def _survey(self) -> None:
        complaint = None
        while not self._closed.wait(SURVEY_INTERVAL_S):
            try:
                self._offered, complaint = self._cluster.survey(), None
            except (Error, OSError) as error:
                if complaint != str(error) and not self._closed.is_set():
                    self._note(f"{error}; the job keeps the last list of hosts")
                complaint = str(error)
