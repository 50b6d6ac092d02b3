"""The Slurm allocation in which a launcher finds itself."""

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
class Allocation:
    node_list: str
    # Per node, in Slurm's order. `tasks` is None unless the user asked for a number of tasks.
    cpus: list[int]
    tasks: list[int] | None
    # The node that runs this process. A shell from salloc is on none.
    own_node: str | None
    # Whether srun started this process, and so already gave it its share of the allocation.
    in_step: bool

    def nodes(self) -> list[str]:
        """Slurm's own tool expands ranges such as `gpu[01-04,7]`."""
        try:
            command = ["scontrol", "show", "hostnames", self.node_list]
            return subprocess.run(
                command, capture_output=True, text=True, check=True, timeout=60
            ).stdout.split()
        except (OSError, subprocess.SubprocessError) as error:
            raise Error(
                f"cannot list the allocation's nodes ({error}); `--on local` uses this one alone"
            ) from None

    def should_spread(self, hosts: Sequence[Host] | None) -> bool:
        """Whether a job that names no engine belongs on the allocation's nodes."""
        if self.in_step:
            return False
        names = {host.name for host in hosts or () if not host.name.isdecimal()}
        return not names or names <= set(self.nodes())


def read_allocation(environ: Mapping[str, str] | None = None) -> Allocation | None:
    variables = Variables(os.environ if environ is None else environ)
    if "SLURM_JOB_ID" not in variables or "SLURM_JOB_NODELIST" not in variables:
        return None
    has_tasks = "SLURM_NTASKS" in variables or "SLURM_NTASKS_PER_NODE" in variables
    return Allocation(
        node_list=variables.text("SLURM_JOB_NODELIST"),
        cpus=_expand_counts(variables.text("SLURM_JOB_CPUS_PER_NODE", "")),
        tasks=_expand_counts(variables.text("SLURM_TASKS_PER_NODE", "")) if has_tasks else None,
        own_node=variables.text("SLURMD_NODENAME", "") or None,
        in_step=variables.count("SLURM_STEP_ID", FIRST_SPECIAL_SLURM_STEP) < FIRST_SPECIAL_SLURM_STEP,
    )


def _expand_counts(text: str) -> list[int]:
    """Slurm writes 2, 2, 2, 1 as `2(x3),1`."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]
