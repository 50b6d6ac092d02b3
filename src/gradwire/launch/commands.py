"""What exactly each process runs: its command, its environment and its streams."""

import signal
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, replace

from gradwire.job import Role, Settings, Slot
from gradwire.job.roles import ROLE_MODULES
from gradwire.launch.agents import HostAgent
from gradwire.launch.clusters.base import Cluster
from gradwire.launch.output import terminal_size
from gradwire.launch.protocol import Message
from gradwire.launch.spec import JobSpec


def is_foreground(slot: Slot) -> bool:
    """Worker 0 has the terminal: its progress bars and prompts show as they are drawn."""
    return slot.role is Role.WORKER and slot.rank == 0


def thread_share(role: Role, cores: int, on_host: Counter[Role]) -> int:
    """Workers share the cores that are left when each server and feeder has one."""
    if role is Role.WORKER:
        return max(1, (cores - on_host[Role.SERVER] - on_host[Role.FEEDER]) // on_host[Role.WORKER])
    return 1 if on_host[Role.WORKER] else max(1, cores // on_host.total())


def start_request(
    spec: JobSpec,
    cluster: Cluster,
    job: Settings,
    slot: Slot,
    agent: HostAgent,
    on_host: Counter[Role],
    stdin: int | None,
    torchrun_variables: Mapping[str, str],
    spare: str | None,
) -> Message:
    """`job` holds what all processes share. The user's own variables win over `defaults`.

    `spare` is the kind of a spare.
    """
    name = agent.hello["hostname"] if slot.host == "localhost" else slot.host.rpartition("@")[2]
    settings = replace(
        job,
        **asdict(replace(slot, host=name)),
        coordinator=[agent.dialled, *job.coordinator[1:]],
        bind_address=agent.address,
    )
    is_worker = slot.role is Role.WORKER
    program, *arguments = spec.command if is_worker else [sys.executable, "-m", ROLE_MODULES[slot.role]]
    defaults = {
        "OMP_NUM_THREADS": str(thread_share(slot.role, agent.hello["cores"], on_host)),
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
    }
    if is_worker:
        # Otherwise glibc returns a step's activations to the kernel, and the next step faults them in again.
        defaults |= {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(256 << 20)}
    if torchrun_variables:
        defaults["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1"
    if job.interface:
        defaults["NCCL_SOCKET_IFNAME"] = job.interface
    environment = {
        **cluster.environment(slot),
        **spec.environment,
        # Workers see all of the host's GPUs, which NCCL needs, and pick theirs by local rank.
        **({} if is_worker else {"CUDA_VISIBLE_DEVICES": ""}),
        **settings.to_environment(),
        **torchrun_variables,
        **(spec.environment_for(slot, settings) if spec.environment_for else {}),
    }
    return {
        "command": [agent.hello["python"] if program == sys.executable else program, *arguments],
        "cwd": spec.cwd,
        "requires_cwd": cluster.requires_cwd,
        "defaults": defaults,
        "environment": environment,
        "search_path": [] if is_worker else spec.search_path(),
        "stdin": stdin if is_foreground(slot) and agent.is_here else None,
        # A spare may become worker 0.
        "terminals": _terminals(spec, slot) if is_foreground(slot) or spare else {},
        # Until `membership.join` can turn it into a request for a checkpoint.
        "blocked_signals": [] if is_worker else [signal.SIGTERM],
        "torch_address": agent.address if torchrun_variables else None,
        "preloads": is_worker and spec.preloads,
        "spare": spare,
    }


def _terminals(spec: JobSpec, slot: Slot) -> dict[str, list[int]]:
    sizes = {stream: terminal_size(stream) for stream in ("stdout", "stderr")}
    return {
        stream: [size.lines or 24, max((size.columns or 80) - len(spec.prefix(slot, stream)), 20)]
        for stream, size in sizes.items()
        if size is not None
    }
