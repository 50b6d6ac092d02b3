"""`gradwire run`."""

import math
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from gradwire.errors import UsageError
from gradwire.job import Host, Slot, parse_hosts, read_hostfile, usable_cores
from gradwire.job.slurm import read_allocation
from gradwire.launch.clusters.selection import ENGINES
from gradwire.launch.spec import JobSpec
from gradwire.launch.supervisor import run_job

_REHEARSAL_OPTIONS = ("group", "channel", "sharded_channel", "hyperparameter")


class Amount(click.FloatRange):
    """A range that also refuses `nan`, which passes every comparison of click's."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        amount = super().convert(value, param, ctx)
        if math.isnan(amount):
            self.fail(f"{value} is not a number.", param, ctx)
        return amount


def _count(*names: str, least: int, metavar: str = "N", **details: Any) -> Any:
    return click.option(*names, type=click.IntRange(min=least), metavar=metavar, **details)


def _seconds(flag: str, help: str, *, least: float = 0, **details: Any) -> Any:
    """Its parameter's name ends in the unit, as the field of `JobSpec` does."""
    kind = Amount(min=least, max=1e7, min_open=not least)
    return click.option(
        flag, f"{flag[2:].replace('-', '_')}_s", type=kind, metavar="SECONDS", help=help, **details
    )


def _torchrun_option(name: str, **details: Any) -> Any:
    """With both of torchrun's spellings, and the variable in which Kubeflow passes it."""
    underscored = name.replace("-", "_")
    flags = dict.fromkeys([f"--{name}", f"--{underscored}"])
    return click.option(*flags, envvar=f"PET_{underscored.upper()}", **details)


@click.command(context_settings={"allow_interspersed_args": False})
@_count("-n", "--workers", least=1, help="Workers. Default: 1, or all slots.")
@click.option(
    "--nproc-per-node", "--nproc_per_node", metavar="N", help="Workers on each host; or gpu, cpu or auto."
)
@_torchrun_option("nnodes", type=click.IntRange(min=1), metavar="N", help="Hosts that each run this command.")
@_torchrun_option("node-rank", type=click.IntRange(min=0), metavar="R", help="This host's number, from 0.")
@_torchrun_option("master-addr", metavar="HOST", help="Where the others find node 0.")
@_torchrun_option(
    "master-port", type=click.IntRange(1, 65535), default=29500, metavar="PORT", help="Default: 29500."
)
@_count("--servers", least=0, help="Parameter servers.")
@_count("--feeders", least=0, help="Data feeders.")
@click.option("-m", "--module", is_flag=True, help="Run COMMAND as a Python module.")
@click.option("-H", "--hosts", metavar="LIST", help="As in a:2,b:workers=2:servers=1,c:feeders=8.")
@click.option("--hostfile", metavar="FILE", help="The same, with one host per line.")
@click.option(
    "--on",
    type=click.Choice([*ENGINES, "sagemaker", "sagemaker-local"]),
    help="The engine. Default: local, ssh or slurm, as fits.",
)
@click.option("-e", "--env", multiple=True, metavar="NAME=VALUE", help="Set a variable in all processes.")
@click.option(
    "--output-dir", type=click.Path(path_type=Path), metavar="DIR", help="Also keep each output here."
)
@click.option("--interface", metavar="NAME", help="The network interface between hosts.")
@_seconds("--start-timeout", "Default: 300.")
@_seconds("--stall-timeout", "How long a worker may keep others waiting. Default: no limit.")
@_seconds("--stop-timeout", "Time to end before SIGKILL. Default: 5, or 120 to save a checkpoint.")
@_count("--max-restarts", "--max_restarts", least=0, default=0, metavar="R", help="Losses to recover from.")
@_count("--spares", least=0, default=0, help="Workers on each host that wait to replace a lost one.")
@_count("--replicas", least=1, help="Copies of each KVStore shard. Default: 1.")
@_count("--min-workers", least=1, help="The job may shrink to this.")
@_count("--max-workers", least=1, help="The job may grow to this.")
@click.option("--discovery-script", metavar="COMMAND", help="Prints the hosts to use; run every second.")
@_count("--slots-per-host", least=1, default=1, help="For a bare discovered name.")
@_seconds(
    "--elastic-timeout",
    "Longest wait for hosts or a recovery. Default: 600.",
    default=JobSpec.elastic_timeout_s,
)
@_seconds("--evict-after", "Limit for a frozen or cut-off process. Default: 30 if elastic.", least=1)
@click.option(
    "--python", default=JobSpec.python, metavar="PATH", help="Python on other hosts. Default: as here."
)
@click.option("--ssh-port", type=click.IntRange(1, 65535), metavar="PORT", help="For ssh.")
@click.option("--ssh-identity-file", metavar="FILE", help="For ssh.")
@click.option("--ssh-option", "ssh_options", multiple=True, metavar="NAME=VALUE", help="As for ssh -o.")
@click.option("--cpus-per-worker", type=Amount(0, 1e6), default=1, metavar="N", help="For Ray. Default: 1.")
@click.option(
    "--gpus-per-worker", type=Amount(0, 1e6), metavar="N", help="For Ray. Default: 1 if it has GPUs."
)
@click.option("--group", multiple=True, metavar="NAME=COUNT", help="For sagemaker-local: a group's hosts.")
@click.option("--channel", multiple=True, metavar="NAME=DIR", help="For sagemaker-local.")
@click.option("--sharded-channel", multiple=True, metavar="NAME=DIR", help="The same, ShardedByS3Key.")
@click.option("--hyperparameter", multiple=True, metavar="NAME=VALUE", help="For sagemaker-local.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(
    command: Sequence[str],
    module: bool,
    nproc_per_node: str | None,
    nnodes: int | None,
    node_rank: int | None,
    master_addr: str | None,
    master_port: int,
    hosts: str | None,
    hostfile: str | None,
    env: Sequence[str],
    output_dir: Path | None,
    **options: Any,
) -> None:
    """Run a script, a module or any command on every worker.

    Everything after COMMAND's first word belongs to COMMAND.

    \b
        gradwire run -n 4 train.py --epochs 3
        gradwire run -n 4 --servers 2 --feeders 8 -m package.train
    """
    rehearsal = {name: _pairs(name, options.pop(name)) for name in _REHEARSAL_OPTIONS}
    if any(rehearsal.values()) and options["on"] != "sagemaker-local":
        raise UsageError("groups, channels and hyperparameters belong to `--on sagemaker-local`")

    def output_file(slot: Slot, stream: str) -> Path | None:
        return output_dir and output_dir / f"{slot.role}-{slot.rank}.{stream}"

    has_nodes = nnodes is not None and nnodes > 1  # each of which counts its own devices
    has_host_list = bool(hosts or hostfile or options["discovery_script"]) and not has_nodes
    if (
        nproc_per_node is None
        and nnodes is not None
        and (has_nodes or not (options["workers"] or has_host_list))
    ):
        nproc_per_node = os.environ.get("PET_NPROC_PER_NODE") or None
    spec = JobSpec(
        command=_worker_command(command, module),
        hosts=_hosts(hosts, hostfile),
        workers_per_host=None if nproc_per_node is None else _workers_per_host(nproc_per_node, has_host_list),
        environment=_pairs("env", env),
        output_file=output_file,
        share_stdin=True,
        as_torchrun=True,
        **options,
    )
    if nnodes is not None and has_nodes:
        from gradwire.launch.nodes import run_node

        run_node(spec, node_rank, nnodes, master_addr, master_port)
    elif spec.on == "sagemaker":
        from gradwire.launch.sagemaker.host import run_host

        run_host(spec)
    elif spec.on == "sagemaker-local":
        _rehearse(spec, output_dir or Path("sagemaker-output"), rehearsal)
    else:
        run_job(spec, handle_signals=True)


def _rehearse(spec: JobSpec, output_dir: Path, options: dict[str, dict[str, str]]) -> None:
    from gradwire.launch.sagemaker.rehearsal import Rehearsal, rehearse

    if not all(count.isdecimal() for count in options["group"].values()):
        raise UsageError("--group takes NAME=COUNT, where COUNT is the number of hosts")
    rehearsal = Rehearsal(
        output_dir=output_dir,
        groups={name: int(count) for name, count in options["group"].items()},
        channels={name: Path(folder) for name, folder in options["channel"].items()},
        sharded_channels={name: Path(folder) for name, folder in options["sharded_channel"].items()},
        hyperparameters=options["hyperparameter"],
    )
    rehearse(spec, rehearsal)


def _hosts(hosts: str | None, hostfile: str | None) -> list[Host] | None:
    if hosts is not None and hostfile is not None:
        raise UsageError("give --hosts or --hostfile, not both")
    if hostfile is not None:
        return read_hostfile(hostfile)
    return None if hosts is None else parse_hosts(hosts)


def _workers_per_host(text: str, has_host_list: bool) -> int:
    if text.isdecimal() and len(text) < 10 and int(text):
        return int(text)
    if text not in ("gpu", "cpu", "auto"):
        raise UsageError(f"--nproc-per-node takes a number from 1, gpu, cpu or auto, not {text!r}")
    allocation = read_allocation()
    if has_host_list or (allocation is not None and allocation.own_node is None):
        raise UsageError(
            f"--nproc-per-node {text} would count this machine's devices: give the hosts' number"
        )
    gpus = 0 if text == "cpu" else _count_gpus()
    if text == "gpu" and not gpus:
        raise UsageError("--nproc-per-node gpu needs a GPU, and torch finds none on this machine")
    return gpus or usable_cores()


def _count_gpus() -> int:
    """Only torch knows which devices it can use, and the launcher does not import it."""
    program = "import torch; print(torch.accelerator.is_available() * torch.accelerator.device_count())"
    answer = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    if answer.returncode:
        raise UsageError(f"torch cannot count the GPUs, so give --nproc-per-node a number:\n{answer.stderr}")
    return int(answer.stdout.split()[-1])


def _worker_command(command: Sequence[str], module: bool) -> list[str]:
    if module:
        return [sys.executable, "-m", *command]
    if command[0].endswith(".py"):
        return [sys.executable, *command]
    return list(command)


def _pairs(option: str, texts: Sequence[str]) -> dict[str, str]:
    for text in texts:
        if not text.partition("=")[0] or "=" not in text:
            raise UsageError(f"--{option.replace('_', '-')} takes NAME=VALUE, not {text!r}")
    return dict(text.split("=", 1) for text in texts)
