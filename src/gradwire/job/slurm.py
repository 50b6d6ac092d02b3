"""The Slurm allocation in which a launcher finds itself."""

import logging
import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gradwire.errors import Error
from gradwire.job.engines import FIRST_SPECIAL_SLURM_STEP
from gradwire.job.hosts import Host
from gradwire.job.variables import Variables


@dataclass(frozen=True)
class Component:
    """A whole allocation, or one part of a heterogeneous one."""

    job_id: str
    node_list: str
    # Per node, in Slurm's order. `tasks` is None unless the user asked for a number of tasks.
    cpus: list[int]
    tasks: list[int] | None

    def nodes(self) -> list[str]:
        return _expand_nodes(self.node_list)

    def gpus(self) -> dict[str, int]:
        """Those that a step can have, by node. No variable says so: `--gpus` is a total."""
        records = _scontrol("show", "job", "--details", self.job_id).split("\n\n")
        # The first component's id also shows the others.
        own = "".join(record for record in records if record.lstrip().startswith(f"JobId={self.job_id} "))
        gpus = {
            node: count
            for nodes, gres in re.findall(r"(?m)^\s*Nodes=(\S+) .*\bGRES=(\S*)", own)
            if (count := sum(map(int, re.findall(r"\bgpu(?::[^:(,]+)?:(\d+)\(", gres))))
            for node in _expand_nodes(nodes)
        }
        if gpus and not re.search(r"TresPer\w+=\S*gpu", own):
            logging.getLogger("gradwire").warning(
                "gradwire: this Slurm job has GPUs only through --exclusive, so Slurm may keep them from the "
                "workers. Ask for them too, as with --gpus-per-node=%d",
                max(gpus.values()),
            )
            return {}
        return gpus


@dataclass(frozen=True)
class Allocation:
    components: list[Component]
    # The node that runs this process. A shell from salloc is on none.
    own_node: str | None
    # Whether srun started this process, and so already gave it its share of the allocation.
    in_step: bool

    def should_spread(self, hosts: Sequence[Host] | None) -> bool:
        """Whether a job that names no engine belongs on the allocation's nodes."""
        if self.in_step:
            return False
        names = {host.name for host in hosts or () if not host.name.isdecimal()}
        return not names or names <= {node for each in self.components for node in each.nodes()}


def read_allocation(environ: Mapping[str, str] | None = None) -> Allocation | None:
    variables = Variables(os.environ if environ is None else environ)
    suffixes = [""]
    if "SLURM_JOB_NODELIST_HET_GROUP_0" in variables:
        suffixes = [f"_HET_GROUP_{group}" for group in range(variables.count("SLURM_HET_SIZE", minimum=1))]
    elif "SLURM_JOB_ID" not in variables or "SLURM_JOB_NODELIST" not in variables:
        return None
    return Allocation(
        components=[_read_component(variables, suffix) for suffix in suffixes],
        own_node=variables.text("SLURMD_NODENAME", "") or None,
        in_step=variables.count("SLURM_STEP_ID", FIRST_SPECIAL_SLURM_STEP) < FIRST_SPECIAL_SLURM_STEP,
    )


def _read_component(variables: Variables, suffix: str) -> Component:
    has_tasks = f"SLURM_NTASKS{suffix}" in variables or f"SLURM_NTASKS_PER_NODE{suffix}" in variables
    return Component(
        job_id=variables.text(f"SLURM_JOB_ID{suffix}"),
        node_list=variables.text(f"SLURM_JOB_NODELIST{suffix}"),
        cpus=_expand_counts(variables.text(f"SLURM_JOB_CPUS_PER_NODE{suffix}", "")),
        tasks=_expand_counts(variables.text(f"SLURM_TASKS_PER_NODE{suffix}", "")) if has_tasks else None,
    )


def _expand_counts(text: str) -> list[int]:
    """Slurm writes 2, 2, 2, 1 as `2(x3),1`."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]


def _expand_nodes(node_list: str) -> list[str]:
    """Slurm's own tool expands ranges such as `gpu[01-04,7]`."""
    return _scontrol("show", "hostnames", node_list).split() if "[" in node_list else node_list.split(",")


def _scontrol(*arguments: str) -> str:
    try:
        command = ["scontrol", *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError) as error:
        raise Error(
            f"cannot ask Slurm about the allocation ({error}); `--on local` uses this node alone"
        ) from None
