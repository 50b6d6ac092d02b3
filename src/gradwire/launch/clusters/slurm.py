"""The nodes of a Slurm allocation. Each agent is a job step, so Slurm accounts for it and can end it."""

from collections.abc import Sequence
from dataclasses import replace

from gradwire.errors import UsageError
from gradwire.job import Host, place
from gradwire.job.slurm import Allocation
from gradwire.launch.clusters.base import Cluster
from gradwire.launch.clusters.links import AgentLink, PipeLink, agent_command
from gradwire.launch.spec import JobSpec

# srun would apply these to our one task on each node, which stands for all of the job's tasks there.
_PER_TASK_VARIABLES = (
    "SLURM_CPUS_PER_TASK",
    "SLURM_GPUS_PER_TASK",
    "SLURM_NTASKS_PER_GPU",
    "SLURM_TRES_PER_TASK",
)


class SlurmCluster(Cluster):
    def __init__(self, spec: JobSpec, allocation: Allocation) -> None:
        is_alone = allocation.node_list == allocation.own_node
        nodes = [allocation.node_list] if is_alone else allocation.nodes()
        if spec.hosts is None and spec.workers_per_host:
            hosts = [Host(node, spec.workers_per_host) for node in nodes]
        elif spec.hosts is None:
            hosts = _spread(nodes, spec.workers, allocation.tasks)
        else:
            hosts = [replace(host, name=_node(host.name, nodes)) for host in spec.fill(spec.hosts)]
        super().__init__(place(hosts, spec.workers, spec.servers, spec.feeders), hosts)
        self._python = spec.python
        self._here = allocation.own_node if is_alone else None
        self._cpus = dict(zip(nodes, allocation.cpus, strict=False))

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
        if host in self._cpus:
            options.append(f"--cpus-per-task={self._cpus[host]}")
        return PipeLink(["srun", *options, *agent_command(self._python)], without=_PER_TASK_VARIABLES)


def _spread(nodes: Sequence[str], workers: int | None, tasks: list[int] | None) -> list[Host]:
    """A worker for each of the allocation's tasks, unless another number was asked for."""
    if tasks is None or len(tasks) != len(nodes) or workers not in (None, sum(tasks)):
        each, extra = divmod(len(nodes) if workers is None else workers, len(nodes))
        tasks = [each + (index < extra) for index in range(len(nodes))]
    return [Host(node, count) for node, count in zip(nodes, tasks, strict=True)]


def _node(name: str, nodes: Sequence[str]) -> str:
    """A batch script cannot know its nodes' names beforehand, so it may count them from 0."""
    if name in nodes:
        return name
    if name.isdecimal() and int(name) < len(nodes):
        return nodes[int(name)]
    raise UsageError(
        f"the allocation has no node {name!r}: name one of {', '.join(nodes)}, or 0 to {len(nodes) - 1}"
    )
