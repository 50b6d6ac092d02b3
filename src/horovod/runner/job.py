"""Describes the job that `horovodrun`'s options ask for, in gradwire's terms."""

import argparse
import os
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from gradwire.errors import UsageError
from gradwire.job import LOOPBACK, Host, Settings, Slot, Variables, parse_hosts, place, read_hostfile
from gradwire.launch.api import JobSpec
from horovod.common.options import place_variables
from horovod.runner import flags


def describe_job(options: argparse.Namespace, command: Sequence[str]) -> JobSpec:
    """Prints the note about options that have no effect."""
    variables = Variables(os.environ)
    if options.num_proc is None or options.num_proc < 1:
        raise UsageError("say how many workers to start, as in: horovodrun -np 2 python train.py")
    interfaces = [
        name.strip() for names in options.interfaces or () for name in names.split(",") if name.strip()
    ]
    if idle := flags.without_effect(options):
        verb = "has" if len(idle) == 1 else "have"
        print(f"horovodrun: note: {', '.join(idle)} {verb} no effect on this job.", file=sys.stderr)
    hosts, workers = _hosts(options, variables), options.num_proc
    slots = [] if hosts is None else place(hosts, workers)
    if options.verbose:
        for slot in slots:
            print(f"horovodrun: {slot.label} runs on {slot.host}", file=sys.stderr)

    def output_file(slot: Slot, stream: str) -> Path:
        return Path(options.output_filename, f"rank.{slot.rank:0{len(str(workers - 1))}}", stream)

    return JobSpec(
        command=command,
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
        **(_elasticity(options, hosts, variables) if flags.is_elastic(options) else {"workers": workers}),
    )


def _hosts(options: argparse.Namespace, variables: Variables) -> list[Host] | None:
    """None where a script discovers them."""
    if options.hosts is not None:
        return parse_hosts(options.hosts)
    if options.hostfile is not None:
        return read_hostfile(options.hostfile)
    if options.host_discovery_script is not None:
        return None
    if "LSB_JOBID" in variables and "LSB_MCPU_HOSTS" in variables:
        words = variables.text("LSB_MCPU_HOSTS").split()
        return parse_hosts(",".join(map(":".join, zip(words[::2], words[1::2], strict=False))))
    return [Host("localhost", options.num_proc)]


def _elasticity(
    options: argparse.Namespace, hosts: list[Host] | None, variables: Variables
) -> dict[str, Any]:
    """Horovod waits for `-np` slots, and then uses all that there are, up to `--max-np`."""
    least, most = options.min_num_proc or options.num_proc, options.max_num_proc
    workers = max(options.num_proc, least)
    if most is not None and most < least:
        raise UsageError(f"--max-np {most} is less than the {least} workers that the job needs: raise it")
    if hosts is not None:
        listed = sum(host.workers for host in hosts)
        workers = most = min(max(listed, workers), most or max(listed, workers))
    cooldown = options.blacklist_cooldown_range
    if cooldown is not None and not (len(cooldown) == 2 and 1 <= cooldown[0] <= cooldown[1] <= 3600):
        raise UsageError(f"the cooldown range is LOW HIGH, in order and from 1 to 3600 s, not {cooldown}")
    timeout_s = options.elastic_timeout
    return {
        "workers": min(workers, most or workers),
        "min_workers": least,
        "max_workers": most,
        "discovery_script": options.host_discovery_script,
        "slots_per_host": options.slots_per_host or 1,
        "elastic_timeout_s": variables.seconds("HOROVOD_ELASTIC_TIMEOUT", 600)
        if timeout_s is None
        else timeout_s,
        "max_recoveries": options.reset_limit,
        "cooldown_range_s": None if cooldown is None else tuple(cooldown),
    }


def _placement(slot: Slot, settings: Settings) -> dict[str, str]:
    address, port = settings.coordinator[:2]
    interface = settings.interface or ("lo" if settings.bind_address == LOOPBACK else "")
    values = {
        "HOSTNAME": slot.host,
        "CONTROLLER": "gloo",
        "CPU_OPERATIONS": "gloo",
        "GLOO_RENDEZVOUS_ADDR": address,
        "GLOO_RENDEZVOUS_PORT": port,
        "GLOO_IFACE": interface,
    }
    variables = {f"HOROVOD_{name}": str(value) for name, value in values.items()}
    variables |= place_variables(slot, settings.workers)
    if settings.elastic:
        variables["HOROVOD_ELASTIC"] = "1"
    if interface and "NCCL_SOCKET_IFNAME" not in os.environ:
        variables["NCCL_SOCKET_IFNAME"] = interface
    return variables


def _prefix(with_timestamp: bool, slot: Slot, stream: str) -> str:
    return f"{time.asctime() if with_timestamp else ''}[{slot.rank}]<{stream}>:"
