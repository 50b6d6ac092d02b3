"""A Ray cluster. Ray chooses the hosts; an actor on each runs our agent and relays its lines.

Every process that the job starts with has a bundle in one placement group, and an actor that holds it, so
the job gets all those resources or none. An elastic job asks for more such reservations, which Ray grants
when it can, and moves off a node that dies. It frees everything when the launcher ends or dies.
"""

import contextlib
import logging
import math
import os
import queue
import socket
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from gradwire.errors import PeerError, UsageError
from gradwire.job import Host, Role, Settings, Slot, number, place
from gradwire.launch.clusters.base import Cluster
from gradwire.launch.clusters.links import AgentLink, PipeLink, agent_command
from gradwire.launch.errors import JobError
from gradwire.launch.spec import JobSpec
from gradwire.runtime.threads import Background

try:
    import ray
    from ray.util.scheduling_strategies import (
        NodeAffinitySchedulingStrategy,
        PlacementGroupSchedulingStrategy,
    )
except ImportError:
    raise UsageError(
        'running on Ray needs the extra `ray`: run `pip install ".[ray]"` in your clone of gradwire'
    ) from None

_BATCH_LINES = 64
_CLOSE_TIMEOUT_S = 15.0


class _Reservation:
    """The actor that holds one process's resources."""

    def describe(self) -> tuple[str, str, list[str]]:
        gpus = [str(gpu) for gpu in ray.get_gpu_ids()]
        return ray.get_runtime_context().get_node_id(), socket.gethostname(), gpus


class _AgentActor:
    """The actor that runs a node's agent."""

    def __init__(self) -> None:
        # Ray kills an actor's children outright. Behind a shell, the agent lives to clean up.
        self._link = PipeLink(["sh", "-c", '"$@"; exit', "sh", *agent_command()])
        self._lines: queue.Queue[bytes] = queue.Queue(_BATCH_LINES)
        Background("agent-read", self._read)

    def _read(self) -> None:
        for line in self._link.lines():
            self._lines.put(line)
        self._lines.put(b"")

    def send(self, line: bytes) -> None:
        self._link.send(line)

    def receive(self) -> list[bytes]:
        """Waits for a line. An empty one marks the end."""
        lines = [self._lines.get()]
        while len(lines) < _BATCH_LINES and not self._lines.empty():
            lines.append(self._lines.get())
        return lines

    def explain_end(self) -> str:
        return self._link.explain_end()

    def close(self) -> None:
        self._link.close()


class _ActorLink:
    def __init__(self, node_id: str) -> None:
        on_node = NodeAffinitySchedulingStrategy(node_id, soft=False)
        actor = ray.remote(_AgentActor).options(num_cpus=0, max_concurrency=4, scheduling_strategy=on_node)
        self._actor: Any = actor.remote()
        self._lock = threading.Lock()
        self._failure: str | None = None
        self._is_aborted = False

    def send(self, line: bytes) -> None:
        # An actor with several threads keeps no order, so each line waits for the one before.
        with self._lock, contextlib.suppress(ray.exceptions.RayError):
            if not self._is_aborted:
                ray.get(self._actor.send.remote(line))

    def lines(self) -> Iterator[bytes]:
        try:
            while True:
                for line in ray.get(self._actor.receive.remote()):
                    if not line:
                        return
                    yield line
        except ray.exceptions.RayError as error:
            self._failure = f"Ray lost its actor: {str(error).splitlines()[0]}"

    def explain_end(self) -> str:
        return self._failure or ray.get(self._actor.explain_end.remote(), timeout=_CLOSE_TIMEOUT_S)

    def close(self) -> None:
        if not self._is_aborted:
            with contextlib.suppress(ray.exceptions.RayError):
                ray.get(self._actor.close.remote(), timeout=_CLOSE_TIMEOUT_S)

    def abort(self) -> None:
        # Nobody waits for this link's threads, and a call after `ray.shutdown` would start Ray again.
        self._is_aborted = True
        ray.kill(self._actor)


class RayCluster(Cluster):
    """Uses the caller's connection to Ray, or else opens one to a running cluster, and closes it again."""

    # A node that lacks the folder keeps the one that Ray's runtime environment gave it.
    requires_cwd = False

    def __init__(self, spec: JobSpec) -> None:
        workers = (spec.min_workers or 1) if spec.workers is None else spec.workers
        roles = [slot.role for slot in place([Host("ray", workers)], workers, spec.servers, spec.feeders)]
        if not (0 < spec.cpus_per_worker < math.inf and 0 <= (spec.gpus_per_worker or 0) < math.inf):
            raise UsageError("a worker on Ray needs more than 0 CPUs, and 0 or more GPUs")
        self._spec = spec
        self._owns_connection = not ray.is_initialized()
        self._group: Any = None
        self.can_change = spec.is_elastic
        self._lock = threading.Lock()  # keeps a survey from outliving the connection
        self._reservations: list[Any] = []
        # Workers' reservations: those on a node by host, and the others by the call that will say where.
        self._placed: dict[Any, str] = {}
        self._unplaced: dict[Any, Any] = {}
        self._nodes: dict[str, str] = {}  # by host
        self._gpus: dict[str, list[str]] = defaultdict(list)
        if self._owns_connection:
            try:
                ray.init(address=os.environ.get("RAY_ADDRESS") or "auto", logging_level=logging.WARNING)
            except ConnectionError as error:
                raise JobError(f"found no Ray cluster; start one, or set RAY_ADDRESS ({error})") from None
        try:
            super().__init__(self._reserve(roles))
            self.addresses = [ray.util.get_node_ip_address()]
        except BaseException:
            self.close()
            raise

    def _reserve(self, roles: list[Role]) -> list[Slot]:
        spec = self._spec
        gpus = (
            min(ray.cluster_resources().get("GPU", 0), 1)
            if spec.gpus_per_worker is None
            else spec.gpus_per_worker
        )
        worker = {"CPU": spec.cpus_per_worker, **({"GPU": gpus} if gpus else {})}
        bundles = [worker if role is Role.WORKER else {"CPU": 1.0} for role in roles]
        timeout_s = spec.start_timeout_s or Settings.options_from_environment().start_timeout_s
        self._group = ray.util.placement_group(bundles, strategy="PACK")
        if not self._group.wait(timeout_s):
            needed = {name: sum(bundle.get(name, 0) for bundle in bundles) for name in worker}
            free = {name: ray.available_resources().get(name, 0) for name in worker}
            raise JobError(
                f"after {timeout_s:g} s Ray has not placed the job, which needs {needed}; free are {free}"
            )
        reservations = [
            self._add_reservation(bundle, PlacementGroupSchedulingStrategy(self._group, index))
            for index, bundle in enumerate(bundles)
        ]
        try:
            places = ray.get(
                [reservation.describe.remote() for reservation in reservations], timeout=timeout_s
            )
        except ray.exceptions.RayError as error:
            raise JobError(
                f"cannot start on Ray; every node needs this version of gradwire: {error}"
            ) from None
        hosts: dict[Role, list[str]] = defaultdict(list)
        for role, reservation, description in zip(roles, reservations, places, strict=True):
            hosts[role].append(host := self._note_place(*description))
            if role is Role.WORKER:
                self._placed[reservation] = host
        for _ in range((spec.max_workers or 0) - len(self._placed)):
            reservation = self._add_reservation(worker, "DEFAULT")
            self._unplaced[reservation.describe.remote()] = reservation
        # Ranks fill each host in turn, as everywhere else.
        return [slot for role in Role for slot in number(role, sorted(hosts[role], key=hosts[role].index))]

    def _add_reservation(self, resources: Mapping[str, float], strategy: Any) -> Any:
        retries = -1 if self.can_change else 0  # -1: for ever
        reservation = ray.remote(_Reservation).options(
            num_cpus=resources["CPU"],
            num_gpus=resources.get("GPU", 0),
            max_restarts=retries,
            max_task_retries=retries,
            scheduling_strategy=strategy,
        )
        self._reservations.append(reservation.remote())
        return self._reservations[-1]

    def _note_place(self, node_id: str, hostname: str, gpu_ids: list[str]) -> str:
        host = f"{hostname}-{node_id[:8]}"  # one machine may run several nodes
        self._nodes[host] = node_id
        self._gpus[host] += gpu_ids
        return host

    def survey(self) -> dict[str, int]:
        with self._lock:
            if self._group is not None:
                self._follow_reservations()
        return dict(Counter(self._placed.values()))

    def _follow_reservations(self) -> None:
        try:
            alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
            for reservation, host in list(self._placed.items()):
                if self._nodes[host] not in alive:
                    del self._placed[reservation]
                    self._unplaced[reservation.describe.remote()] = reservation
            calls = list(self._unplaced)
            for call in ray.wait(calls, num_returns=len(calls), timeout=0.1)[0] if calls else ():
                reservation = self._unplaced.pop(call)
                self._placed[reservation] = self._note_place(*ray.get(call))
        except ray.exceptions.RayError as error:
            raise PeerError(f"Ray could not place a worker: {error}") from None

    def is_here(self, host: str) -> bool:
        return False

    def open(self, host: str) -> AgentLink:
        return _ActorLink(self._nodes[host])

    def environment(self, slot: Slot) -> Mapping[str, str]:
        """A worker sees all the GPUs that the job has on its node, and as many threads as it has CPUs."""
        cpus = self._spec.cpus_per_worker if slot.role is Role.WORKER else 1
        return {
            "CUDA_VISIBLE_DEVICES": ",".join(dict.fromkeys(self._gpus[slot.host])),
            "OMP_NUM_THREADS": str(max(1, int(cpus))),
        }

    def close(self) -> None:
        with self._lock:
            for reservation in self._reservations:
                ray.kill(reservation)
            self._reservations.clear()
            if self._group is not None:
                ray.util.remove_placement_group(self._group)
                self._group = None
            if self._owns_connection:
                ray.shutdown()
