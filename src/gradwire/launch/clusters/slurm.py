"""The nodes of a Slurm allocation. Each agent is a job step, so Slurm accounts for it and can end it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import repeat

from gradwire.errors import UsageError
from gradwire.job import Host, place
from gradwire.job.slurm import Allocation
from gradwire.launch.clusters.base import Cluster
from gradwire.launch.clusters.links import AgentLink, PipeLink, agent_command
from gradwire.launch.spec import JobSpec

# How variables start that srun would apply to our one task on each node, which stands for all tasks there.
_SHARE_VARIABLES = (
    "SLURM_CPUS_PER_",
    "SLURM_GPU",
    "SLURM_GRES",
    "SLURM_MEM_PER_GPU",
    "SLURM_NTASKS_PER_GPU",
    "SLURM_TRES_",
)


class SlurmCluster(Cluster):
    def __init__(self, spec: JobSpec, allocation: Allocation) -> None:
        components = allocation.components
        is_alone = [each.node_list for each in components] == [allocation.own_node]
        self._python = spec.python
        self._here = allocation.own_node if is_alone else None
        self._options: dict[str, list[str]] = {}
        tasks: dict[str, int | None] = {}
        with_gpus: list[str] = []
        first: list[str] = []
        for group, component in enumerate(components):
            names, gpus = component.nodes(), {} if is_alone else component.gpus()
            # Two components may share a node. Its agent then runs in the earlier one.
            fresh = [name for name in names if name not in self._options]
            cpus, counts = (
                dict(zip(names, each or (), strict=False)) for each in (component.cpus, component.tasks)
            )
            for name in fresh:
                options = self._options[name] = [f"--het-group={group}"] if len(components) > 1 else []
                options += [f"--cpus-per-task={cpus[name]}"] if name in cpus else []
                options += [f"--gres=gpu:{gpus[name]}" if name in gpus else "--gres=none"] if gpus else []
                tasks[name] = counts.get(name)
            with_gpus += fresh if gpus else []
            first = first or fresh
        nodes = list(self._options)
        if spec.hosts is None:
            hosts = _spread({node: tasks[node] for node in with_gpus or first}, spec)
            hosts += _companions([node for node in nodes if node not in (with_gpus or first)], spec)
        else:
            hosts = [replace(host, name=_node(host.name, nodes)) for host in spec.fill(spec.hosts)]
        super().__init__(place(hosts, spec.workers, spec.servers, spec.feeders), hosts)

    def is_here(self, host: str) -> bool:
        return host == self._here

    def open(self, host: str) -> AgentLink:
        options = ["--nodes=1", "--ntasks=1", "--ntasks-per-node=1", f"--nodelist={host}"]
        options += [
            "--job-name=gradwire",
            "--overlap",
            "--cpu-bind=none",
            "--mpi=none",
            "--export=ALL",
            "--quiet",
        ]
        return PipeLink(
            ["srun", *options, *self._options[host], *agent_command(self._python)],
            without=[name for name in os.environ if name.startswith(_SHARE_VARIABLES)],
        )


def _spread(tasks: Mapping[str, int | None], spec: JobSpec) -> list[Host]:
    """A worker for each of these nodes' tasks, unless another number was asked for."""
    counts = [spec.workers_per_host or count or 1 for count in tasks.values()]
    if spec.workers not in (None, sum(counts)) and not spec.workers_per_host:
        counts = _deal(spec.workers, len(tasks))
    return [Host(node, count) for node, count in zip(tasks, counts, strict=True)]


def _companions(nodes: Sequence[str], spec: JobSpec) -> list[Host]:
    """The servers and feeders of a heterogeneous job go to the nodes that have no workers."""
    servers, feeders = (_deal(total, len(nodes)) for total in (spec.servers, spec.feeders))
    hosts = map(Host, nodes, repeat(0), servers, feeders)
    return [host for host in hosts if host.servers or host.feeders]


def _deal(total: int | None, among: int) -> list[int]:
    return [len(range(index, total or 0, among)) for index in range(among)]


def _node(name: str, nodes: Sequence[str]) -> str:
    """A batch script cannot know its nodes' names beforehand, so it may count them from 0."""
    if name in nodes:
        return name
    if name.isdecimal() and int(name) < len(nodes):
        return nodes[int(name)]
    raise UsageError(
        f"the allocation has no node {name!r}: name one of {', '.join(nodes)}, or 0 to {len(nodes) - 1}"
    )
