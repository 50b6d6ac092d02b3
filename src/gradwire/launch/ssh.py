"""Hosts that are reached by ssh, with no password."""

import os
import re
import shlex
from collections.abc import Mapping
from functools import cache

from gradwire.job.hosts import Slot
from gradwire.launch.cluster import Cluster
from gradwire.launch.links import Link, PipeLink, agent_command
from gradwire.launch.spec import JobSpec
from gradwire.membership.network import is_this_host

# These describe the launcher's own machine or login, and would be wrong elsewhere.
_NOT_FORWARDED = re.compile(
    r"CUDA_VISIBLE_DEVICES|HOSTNAME|HOME|USER|LOGNAME|SHELL|DISPLAY|OLDPWD|SHLVL|_"
    r"|(SSH|XDG|DBUS|BASH_FUNC)_.*|GRADWIRE_SECRET(_FILE)?"
)
# A prompt would wait for ever, and a dead host would go unnoticed for hours.
_DEFAULT_OPTIONS = ("BatchMode=yes", "ConnectTimeout=15", "ServerAliveInterval=5", "ServerAliveCountMax=4")


class SshCluster(Cluster):
    def __init__(self, spec: JobSpec, slots: list[Slot]) -> None:
        super().__init__(slots)
        self._spec = spec
        self._is_this_host = cache(is_this_host)
        self._forwarded = {k: v for k, v in os.environ.items() if not _NOT_FORWARDED.fullmatch(k)}

    def is_here(self, host: str) -> bool:
        return self._is_this_host(host)

    def open(self, host: str) -> Link:
        spec = self._spec
        command = ["ssh", "-T", "-x"]
        # ssh keeps the first value that it is given, so the user's come first.
        for option in (*spec.ssh_options, *_DEFAULT_OPTIONS):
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
