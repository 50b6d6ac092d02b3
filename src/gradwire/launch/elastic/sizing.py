"""How many workers an elastic job may have, on which hosts, and in which order."""

from collections import Counter
from dataclasses import replace

from gradwire.job import Role, Slot, number
from gradwire.job.hosts import MAX_PROCESSES
from gradwire.launch.agents import Agents
from gradwire.launch.clusters.base import Cluster
from gradwire.launch.elastic.capacity import Capacity
from gradwire.launch.processes import Process
from gradwire.launch.spec import JobSpec


class Sizing:
    """Arithmetic only. The caller starts and stops the processes."""

    def __init__(self, spec: JobSpec, cluster: Cluster, capacity: Capacity, agents: Agents) -> None:
        workers = sum(slot.role is Role.WORKER for slot in cluster.slots)
        self.minimum = spec.min_workers or spec.workers or (1 if spec.discovery_script else workers)
        self.maximum = spec.max_workers or (MAX_PROCESSES if spec.discovery_script else workers)
        # Otherwise only a restart brings a new worker, and each loss without one lowers the maximum.
        self._grows = bool(
            spec.discovery_script
            or spec.max_workers
            or spec.cooldown_range_s
            or (cluster.can_change and spec.min_workers)
        )
        self._can_wait = self._grows and (cluster.can_change or spec.cooldown_range_s is not None)
        self._cluster, self._capacity, self._agents = cluster, capacity, agents

    def write_off(self, worker: Process) -> None:
        """A worker has failed, and no restart is left for it."""
        host = worker.slot.host
        if not self._grows:
            self.maximum -= 1
        elif self._agents.is_ready(host):
            self._capacity.spoil(host)

    def start_over(self, workers: int) -> None:
        """The whole job restarts, so the workers that were written off come back too."""
        self.maximum = max(self.maximum, workers) if not self._grows else self.maximum
        self._capacity.forgive()

    def can_hope(self, *, has_vacancy: bool) -> bool:
        """Whether waiting may bring the job back to its minimum."""
        return self.maximum >= self.minimum and (self._can_wait or (has_vacancy and self._cluster.can_change))

    def select(self, workers: list[Process]) -> tuple[list[Process], Counter[str]]:
        """Those of the workers that have a slot, earlier ones first, and the slots left over."""
        free = Counter(self._capacity.slots())
        wanted: list[Process] = []
        for worker in workers:
            if len(wanted) < self.maximum and (worker.is_crowding or free[worker.slot.host] > 0):
                wanted.append(worker)
                free[worker.slot.host] -= not worker.is_crowding
        # Last, so that a worker beyond its host's slots never displaces the one that has the slot.
        free.subtract(worker.slot.host for worker in wanted if worker.is_crowding)
        return wanted, +free

    def find_host(self, free: Counter[str], preferred: str | None) -> str | None:
        """Takes a slot out of `free`."""
        host = preferred if free[preferred or ""] > 0 else next((h for h, n in free.items() if n > 0), None)
        if host is not None:
            free[host] -= 1
        return host

    def crowd(self, hosts_in_use: list[str]) -> str | None:
        """The host that takes a worker beyond its slots. Only a fixed list, which cannot grow, does so."""
        load = Counter(hosts_in_use)
        hosts = [host for host, slots in self._capacity.slots().items() if slots]
        return None if self._cluster.can_change else min(hosts, key=load.__getitem__, default=None)

    def rehouse(self, slot: Slot, others: list[Process]) -> Slot | None:
        """For a server or a feeder: its own host if that still answers, or else the least busy one."""
        if self._agents.is_ready(slot.host):
            return slot
        load = Counter(process.slot.host for process in others)
        hosts = [agent.name for agent in self._agents if agent.is_ready]
        return replace(slot, host=min(hosts, key=load.__getitem__)) if hosts else None

    def line_up(self, survivors: list[Process], newcomers: list[Process]) -> dict[int, Slot]:
        """Survivors keep their order. A replacement takes the lost rank, and late joiners go last."""

        def position(worker: Process) -> tuple[bool, int]:
            return worker.is_newcomer and not worker.is_replacement, worker.slot.rank

        workers = sorted([*survivors, *newcomers], key=position)
        slots = number(Role.WORKER, [worker.slot.host for worker in workers])
        return {worker.id: slot for worker, slot in zip(workers, slots, strict=True)}
