"""Servers and feeders under an engine that starts workers only: each host's first worker starts them."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import asdict, replace

from gradwire.errors import Error
from gradwire.job import Role, Slot, number
from gradwire.job.roles import ROLE_MODULES
from gradwire.job.torchrun import without_place
from gradwire.membership.client.member import Member
from gradwire.membership.protocol import EXIT_GRACE_S
from gradwire.membership.records import describe_exit
from gradwire.runtime.threads import Background


def child_environment(extra: Mapping[str, str]) -> dict[str, str]:
    """Ours, with the script's folder on the path, so that objects pickled by reference can be loaded."""
    search_path = filter(None, [os.path.abspath(sys.path[0]), os.environ.get("PYTHONPATH")])
    return {**without_place(os.environ), "PYTHONPATH": os.pathsep.join(search_path), **extra}


class ServersAndFeeders:
    """They end by themselves when the job does, or when the coordinator is gone."""

    def __init__(self, member: Member) -> None:
        self._member = member
        self.processes: list[tuple[Role, subprocess.Popen[bytes]]] = []
        settings = member.settings
        if settings.local_rank != 0:
            return
        for role in ROLE_MODULES:
            hosts = [str(rank % settings.cross_size) for rank in range(settings.counts[role])]
            for slot in number(role, hosts):
                if slot.host == str(settings.cross_rank):
                    self._start(replace(slot, host=settings.host))

    def _start(self, slot: Slot) -> None:
        variables = replace(self._member.settings, **asdict(slot)).to_environment()
        # The child inherits the mask, and keeps it until `join` can turn SIGTERM into a request to stop.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        try:
            process = subprocess.Popen(
                [sys.executable, "-m", ROLE_MODULES[slot.role]],
                env={"OMP_NUM_THREADS": "1", **child_environment({**variables, "CUDA_VISIBLE_DEVICES": ""})},
                stdin=subprocess.DEVNULL,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        # mpirun and srun bind a worker to its cores, which a server or a feeder should not have to share.
        with contextlib.suppress(AttributeError, OSError):
            os.sched_setaffinity(process.pid, range(os.cpu_count() or 1))
        self.processes.append((slot.role, process))
        Background(f"watch-{slot.role}", self._watch, slot, process)

    def _watch(self, slot: Slot, process: "subprocess.Popen[bytes]") -> None:
        with contextlib.suppress(Error):
            self._member.report_exit(slot.role, slot.rank, describe_exit(process.wait()))

    def stop(self, *, patiently: bool) -> None:
        for role, process in self.processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(EXIT_GRACE_S[role] if patiently else 0)
            process.kill()
            process.wait()
