"""Describes the job that `horovodrun`'s options ask for, in gradwire's terms."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from gradwire.errors import DeadlineError, UsageError
from gradwire.job import Settings
from gradwire.job.hosts import Host, Slot, parse_hosts, place, read_hostfile
from gradwire.job.settings import LOOPBACK
from gradwire.job.variables import Variables
from gradwire.launch.failure import JobError
from gradwire.launch.spec import JobSpec
from horovod.runner import flags

_DISCOVERY_PAUSE_S = 1.0
_DISCOVERY_RUN_S = 60.0


def describe_job(options: argparse.Namespace, command: Sequence[str]) -> JobSpec:
    """Prints the note about options that have no effect. With a discovery script, waits for enough hosts."""
    variables = Variables(os.environ)
    if options.num_proc is None or options.num_proc < 1:
        raise UsageError("say how many workers to start, as in: horovodrun -np 2 python train.py")
    interfaces = [
        name.strip() for names in options.interfaces or () for name in names.split(",") if name.strip()
    ]
    _note(options)
    hosts, workers = _hosts(options, variables)
    slots = place(hosts, workers)
    if options.verbose:
        for slot in slots:
            print(f"horovodrun: {slot.label} runs on {slot.host}", file=sys.stderr)

    def output_file(slot: Slot, stream: str) -> Path:
        return Path(options.output_filename, f"rank.{slot.rank:0{len(str(workers - 1))}}", stream)

    return JobSpec(
        command=command,
        workers=workers,
        hosts=hosts,
        environment=flags.worker_variables(options),
        environment_for=_placement,
        prefix=partial(_prefix, options.prefix_output_with_timestamp),
        output_file=output_file if options.output_filename else None,
        share_stdin=True,
        interface=",".join(interfaces) or None,
        start_timeout_s=options.start_timeout or variables.seconds("HOROVOD_START_TIMEOUT", 0) or None,
        ssh_port=options.ssh_port,
        ssh_identity_file=options.ssh_identity_file,
    )


def _note(options: argparse.Namespace) -> None:
    notes = []
    if idle := flags.without_effect(options):
        notes.append(f"{', '.join(idle)} {'has' if len(idle) == 1 else 'have'} no effect on gradwire")
    if options.host_discovery_script or options.min_num_proc:
        notes.append("the job is not elastic, and keeps the hosts that it starts on")
    if notes:
        print(f"horovodrun: note: {'; '.join(notes)}.", file=sys.stderr)


def _hosts(options: argparse.Namespace, variables: Variables) -> tuple[list[Host], int]:
    """The hosts, and how many of their slots to fill."""
    if options.hosts is not None:
        return parse_hosts(options.hosts), options.num_proc
    if options.hostfile is not None:
        return read_hostfile(options.hostfile), options.num_proc
    if options.host_discovery_script is not None:
        return _discover(options, variables)
    if "LSB_JOBID" in variables and "LSB_MCPU_HOSTS" in variables:
        words = variables.text("LSB_MCPU_HOSTS").split()
        return parse_hosts(
            ",".join(map(":".join, zip(words[::2], words[1::2], strict=False)))
        ), options.num_proc
    return [Host("localhost", options.num_proc)], options.num_proc


def _discover(options: argparse.Namespace, variables: Variables) -> tuple[list[Host], int]:
    script, timeout_s = options.host_discovery_script, options.elastic_timeout
    if timeout_s is None:
        timeout_s = variables.seconds("HOROVOD_ELASTIC_TIMEOUT", 600)
    deadline = time.monotonic() + timeout_s
    while True:
        hosts = _ask(script, options.slots_per_host or 1)
        slots = sum(host.workers for host in hosts)
        if slots >= options.num_proc:
            return hosts, min(slots, max(options.max_num_proc or slots, options.num_proc))
        if time.monotonic() >= deadline:
            raise DeadlineError(
                f"after {timeout_s:.0f} s, {script} lists {slots} of the {options.num_proc} slots that "
                "the job needs: add hosts, or raise --elastic-timeout"
            )
        time.sleep(_DISCOVERY_PAUSE_S)


def _ask(script: str, default_slots: int) -> list[Host]:
    """Horovod gives the user's line to a shell, so it may hold arguments."""
    try:
        done = subprocess.run(
            script, shell=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, timeout=_DISCOVERY_RUN_S
        )
    except subprocess.TimeoutExpired:
        raise DeadlineError(f"the discovery script {script} ran for over {_DISCOVERY_RUN_S:.0f} s") from None
    if done.returncode:
        raise JobError(f"the discovery script {script} exited with status {done.returncode}")
    hosts = {}
    for line in done.stdout.decode("utf-8-sig", errors="replace").splitlines():
        if entry := line.partition("#")[0].strip():
            for host in parse_hosts(entry):
                hosts[host.name] = replace(host, workers=default_slots) if entry == host.name else host
    return list(hosts.values())


def _placement(slot: Slot, settings: Settings) -> dict[str, str]:
    address, port = settings.coordinator[:2]
    interface = settings.interface or ("lo" if settings.bind_address == LOOPBACK else "")
    values = {
        "RANK": slot.rank,
        "SIZE": settings.workers,
        "LOCAL_RANK": slot.local_rank,
        "LOCAL_SIZE": slot.local_size,
        "CROSS_RANK": slot.cross_rank,
        "CROSS_SIZE": slot.cross_size,
        "HOSTNAME": slot.host,
        "CONTROLLER": "gloo",
        "CPU_OPERATIONS": "gloo",
        "GLOO_RENDEZVOUS_ADDR": address,
        "GLOO_RENDEZVOUS_PORT": port,
        "GLOO_IFACE": interface,
    }
    variables = {f"HOROVOD_{name}": str(value) for name, value in values.items()}
    if interface and "NCCL_SOCKET_IFNAME" not in os.environ:
        variables["NCCL_SOCKET_IFNAME"] = interface
    return variables


def _prefix(with_timestamp: bool, slot: Slot, stream: str) -> str:
    return f"{time.asctime() if with_timestamp else ''}[{slot.rank}]<{stream}>:"
