"""A Ray cluster. Ray chooses the hosts; an actor on each runs our agent and relays its lines.

Every process has a bundle in one placement group, and an actor that holds it, so the job gets all its
resources or none. Ray frees them, and ends the actors, when the launcher ends or dies.
"""

import contextlib
import logging
import os
import queue
import socket
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from gradwire.errors import UsageError
from gradwire.job import Role, Settings
from gradwire.job.hosts import Host, Slot, number, place
from gradwire.launch.cluster import Cluster
from gradwire.launch.failure import JobError
from gradwire.launch.links import Link, PipeLink, agent_command
from gradwire.launch.spec import JobSpec

try:
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
except ImportError:
    raise UsageError("running on Ray needs the extra `ray`: pip install 'gradwire[ray]'") from None

_BATCH_LINES = 64
_CLOSE_TIMEOUT_S = 15.0


class _Seat:
    """The actor that holds one bundle."""

    def describe(self) -> tuple[str, str, list[str]]:
        gpus = [str(gpu) for gpu in ray.get_gpu_ids()]
        return ray.get_runtime_context().get_node_id(), socket.gethostname(), gpus

    def open(self) -> None:
        # Ray kills an actor's children outright. Behind a shell, the agent lives to clean up.
        self._link = PipeLink(["sh", "-c", '"$@"; exit', "sh", *agent_command()])
        self._lines: queue.Queue[bytes] = queue.Queue(_BATCH_LINES)
        threading.Thread(target=self._read, daemon=True).start()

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
    def __init__(self, seat: Any) -> None:
        self._seat = seat
        self._opened = seat.open.remote()
        self._lock = threading.Lock()
        self._failure: str | None = None

    def send(self, line: bytes) -> None:
        # An actor with several threads keeps no order, so each line waits for the one before.
        with self._lock, contextlib.suppress(ray.exceptions.RayError):
            ray.get(self._opened)
            ray.get(self._seat.send.remote(line))

    def lines(self) -> Iterator[bytes]:
        try:
            ray.get(self._opened)
            while True:
                for line in ray.get(self._seat.receive.remote()):
                    if not line:
                        return
                    yield line
        except ray.exceptions.RayError as error:
            self._failure = f"Ray lost its actor: {error}"

    def explain_end(self) -> str:
        return self._failure or ray.get(self._seat.explain_end.remote(), timeout=_CLOSE_TIMEOUT_S)

    def close(self) -> None:
        with contextlib.suppress(ray.exceptions.RayError):
            ray.get(self._seat.close.remote(), timeout=_CLOSE_TIMEOUT_S)

    def abort(self) -> None:
        ray.kill(self._seat)


class RayCluster(Cluster):
    """Uses the caller's connection to Ray, or else opens one to a running cluster, and closes it again."""

    # A node that lacks the folder keeps the one that Ray's runtime environment gave it.
    requires_cwd = False

    def __init__(self, spec: JobSpec) -> None:
        workers = 1 if spec.workers is None else spec.workers
        roles = [slot.role for slot in place([Host("ray", workers)], workers, spec.servers, spec.feeders)]
        if not spec.cpus_per_worker > 0 or (spec.gpus_per_worker or 0) < 0:
            raise UsageError("a worker on Ray needs more than 0 CPUs, and 0 or more GPUs")
        self._spec = spec
        self._owns_connection = not ray.is_initialized()
        self._group: Any = None
        self._seats: dict[str, list[Any]] = defaultdict(list)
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
        seats: list[Any] = [
            ray.remote(_Seat)
            .options(
                num_cpus=bundle["CPU"],
                num_gpus=bundle.get("GPU", 0),
                max_concurrency=4,
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, index),
            )
            .remote()
            for index, bundle in enumerate(bundles)
        ]
        try:
            places = ray.get([seat.describe.remote() for seat in seats], timeout=timeout_s)
        except ray.exceptions.RayError as error:
            raise JobError(
                f"cannot start on Ray; every node needs this version of gradwire: {error}"
            ) from None
        hosts: dict[Role, list[str]] = defaultdict(list)
        for role, seat, (node_id, hostname, gpu_ids) in zip(roles, seats, places, strict=True):
            host = f"{hostname}-{node_id[:8]}"  # one machine may run several nodes
            hosts[role].append(host)
            self._seats[host].append(seat)
            self._gpus[host] += gpu_ids
        # Ranks fill each host in turn, as everywhere else.
        return [slot for role in Role for slot in number(role, sorted(hosts[role], key=hosts[role].index))]

    def is_here(self, host: str) -> bool:
        return False

    def open(self, host: str) -> Link:
        return _ActorLink(self._seats[host][0])

    def environment(self, slot: Slot) -> Mapping[str, str]:
        """A worker sees all the GPUs that the job has on its node, and as many threads as it has CPUs."""
        cpus = self._spec.cpus_per_worker if slot.role is Role.WORKER else 1
        return {
            "CUDA_VISIBLE_DEVICES": ",".join(dict.fromkeys(self._gpus[slot.host])),
            "OMP_NUM_THREADS": str(max(1, int(cpus))),
        }

    def close(self) -> None:
        if self._group is not None:
            ray.util.remove_placement_group(self._group)
            self._group = None
        self._seats.clear()
        if self._owns_connection:
            ray.shutdown()
