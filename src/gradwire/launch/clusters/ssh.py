"""Hosts that are reached by ssh, with no password."""

import math
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from functools import cache

from gradwire.errors import UsageError
from gradwire.job import Host, Slot, place
from gradwire.job.hosts import is_loopback
from gradwire.job.torchrun import without_place
from gradwire.launch.clusters.base import Cluster
from gradwire.launch.clusters.discovery import await_hosts, discover
from gradwire.launch.clusters.links import AgentLink, PipeLink, agent_command
from gradwire.launch.spec import JobSpec
from gradwire.membership.network import is_this_host

# These describe the launcher's own machine or login, and would be wrong elsewhere.
_NOT_FORWARDED = re.compile(
    r"CUDA_VISIBLE_DEVICES|HOSTNAME|HOME|USER|LOGNAME|SHELL|DISPLAY|OLDPWD|SHLVL|_"
    r"|(SSH|XDG|DBUS|BASH_FUNC)_.*|GRADWIRE_SECRET(_FILE)?"
)
# A prompt would wait for ever, and a dead host would go unnoticed for hours.
_DEFAULT_OPTIONS = ("BatchMode=yes", "ConnectTimeout=15", "ServerAliveInterval=5")


class SshCluster(Cluster):
    def __init__(self, spec: JobSpec, hosts: Sequence[Host], workers: int | None) -> None:
        super().__init__(place(hosts, workers, spec.servers, spec.feeders), hosts)
        self._spec = spec
        self._is_this_host = cache(is_this_host)
        self._forwarded = {
            k: v for k, v in without_place(os.environ).items() if not _NOT_FORWARDED.fullmatch(k)
        }

    def is_here(self, host: str) -> bool:
        return self._is_this_host(host)

    def open(self, host: str) -> AgentLink:
        spec = self._spec
        command = ["ssh", "-T", "-x"]
        patience = f"ServerAliveCountMax={max(4, math.ceil((spec.eviction_limit_s or 0) / 5))}"
        # ssh keeps the first value that it is given, so the user's come first.
        for option in (*spec.ssh_options, *_DEFAULT_OPTIONS, patience):
            command += ["-o", option]
        if spec.ssh_port is not None:
            command += ["-p", str(spec.ssh_port)]
        if spec.ssh_identity_file is not None:
            command += ["-i", spec.ssh_identity_file]
        # The agent needs these two before it can be told anything. A shell sees nothing else.
        needed = [
            f"{name}={self._forwarded[name]}"
            for name in ("PYTHONPATH", "LD_LIBRARY_PATH")
            if name in self._forwarded
        ]
        return PipeLink(
            [*command, "--", host, shlex.join(["exec", "env", *needed, *agent_command(spec.python)])]
        )

    def environment(self, slot: Slot) -> Mapping[str, str]:
        return {} if self.is_here(slot.host) else self._forwarded


class DiscoveredCluster(SshCluster):
    """The hosts that a script lists. Construction waits until they are enough."""

    can_change = True

    def __init__(self, spec: JobSpec) -> None:
        hosts, workers = await_hosts(spec)
        super().__init__(spec, hosts, workers)
        self._is_private = all(is_loopback(host.name) for host in hosts)

    def spans_hosts(self, *, is_elastic: bool) -> bool:
        return not self._is_private

    def survey(self) -> dict[str, int]:
        hosts = discover(self._spec)
        for host in hosts:
            if self._is_private and not self.is_here(host.name):
                raise UsageError(
                    f"a job that started on localhost alone listens on loopback, and cannot use {host.name}: "
                    "have the discovery script list this machine by its name"
                )
        return {host.name: host.workers for host in hosts}
