"""A description of a job to launch."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gradwire.job import Role, Settings
from gradwire.job.hosts import Host, Slot


def default_prefix(slot: Slot, stream: str) -> str:
    return f"[{slot.rank}] " if slot.role is Role.WORKER else f"[{slot.label}] "


@dataclass(frozen=True, kw_only=True)
class JobSpec:
    """A stream is "stdout" or "stderr". A count of None means as many as the hosts list."""

    # What each worker runs. `sys.executable` in first place stands for each host's own Python.
    command: Sequence[str] = ()
    workers: int | None = None
    servers: int | None = None
    feeders: int | None = None
    # None means this machine, or the whole allocation inside Slurm.
    hosts: Sequence[Host] | None = None
    # "local", "ssh", "slurm" or "ray". None chooses among the first three.
    on: str | None = None

    cwd: str = field(default_factory=os.getcwd)
    # Added to the launcher's environment. Options such as GRADWIRE_TRANSPORT count here too.
    environment: Mapping[str, str] = field(default_factory=dict)
    # Called for each process. What it returns wins over everything else.
    environment_for: Callable[[Slot, Settings], Mapping[str, str]] | None = None
    # Folders that servers and feeders must be able to import from, besides the script's own.
    import_path: Sequence[str] = ()

    # Called for each line, so it may hold the time.
    prefix: Callable[[Slot, str], str] = default_prefix
    # Where to keep a copy of a stream, without prefixes. Folders are made as needed.
    output_file: Callable[[Slot, str], Path | None] | None = None
    # Whether worker 0 reads the launcher's standard input, when it runs on this machine.
    share_stdin: bool = False

    interface: str | None = None
    start_timeout_s: float | None = None
    # Between the request to stop and SIGKILL.
    stop_timeout_s: float = 5.0
    # False leaves the other processes running after a failure, to see how they take it.
    stop_on_failure: bool = True

    # The Python on other hosts.
    python: str = sys.executable
    ssh_port: int | None = None
    ssh_identity_file: str | None = None
    ssh_options: Sequence[str] = ()
    # What Ray reserves for each worker. None means one GPU if the cluster has any.
    cpus_per_worker: float = 1
    gpus_per_worker: float | None = None

    def search_path(self) -> list[str]:
        """The folders from which a worker's own modules come, so that feeders can unpickle its objects."""
        script = next((word for word in self.command if word.endswith(".py")), None)
        folder = [os.path.dirname(os.path.realpath(os.path.join(self.cwd, script)))] if script else []
        return [*folder, *self.import_path]
