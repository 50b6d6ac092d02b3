"""A description of a job to launch."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from gradwire.errors import UsageError
from gradwire.job import Host, Role, Settings, Slot, Variables
from gradwire.job.hosts import MAX_PROCESSES
from gradwire.launch.standby.protocol import python_program

STOP_TIMEOUT_S = 5.0
CHECKPOINT_TIMEOUT_S = 120.0
EVICT_AFTER_S = 30.0
_MAX_WAIT_S = 1e7
_MAX_SPARES = 64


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
    # Replaces the number of workers on each host that has any.
    workers_per_host: int | None = None
    # None means this machine, or the whole allocation inside Slurm.
    hosts: Sequence[Host] | None = None
    # "local", "ssh", "slurm" or "ray". None chooses among the first three.
    on: str | None = None

    cwd: str = field(default_factory=os.getcwd)
    # Added to the launcher's environment. Options such as GRADWIRE_TRANSPORT count here too.
    environment: Mapping[str, str] = field(default_factory=dict)
    # Called for each process. What it returns wins over everything else.
    environment_for: Callable[[Slot, Settings], Mapping[str, str]] | None = None
    # Whether workers also get torchrun's variables, and a store for `torch.distributed`.
    as_torchrun: bool = False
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
    stall_timeout_s: float | None = None
    # Between the request to stop and SIGKILL. The default is longer when a checkpoint is to be saved.
    stop_timeout_s: float | None = None
    # False leaves the other processes running after a failure, to see how they take it.
    stop_on_failure: bool = True

    # How many lost processes to replace, of any role.
    max_restarts: int = 0
    # Workers on each host that have started, and wait to replace a lost one.
    spares: int = 0
    # How many processes hold each KVStore shard. None leaves it to GRADWIRE_REPLICAS.
    replicas: int | None = None
    # Both default to the number that the job starts with; with a discovery script, to `workers` and no limit.
    min_workers: int | None = None
    max_workers: int | None = None
    # A line for the shell that prints the hosts, and the slots of a host that it lists by name alone.
    discovery_script: str | None = None
    slots_per_host: int = 1
    # The longest wait for enough slots, or for everybody to reach a recovery.
    elastic_timeout_s: float = 600.0
    # How long a process may be frozen or cut off. By default only an elastic job has a limit.
    evict_after_s: float | None = None
    # A limit on the generations after the first.
    max_recoveries: int | None = None
    # A worker that fails with no restart left spoils its slot for good, or for a time that doubles.
    cooldown_range_s: tuple[float, float] | None = None

    # The Python on other hosts.
    python: str = sys.executable
    ssh_port: int | None = None
    ssh_identity_file: str | None = None
    ssh_options: Sequence[str] = ()
    # What Ray reserves for each worker. None means one GPU if the cluster has any.
    cpus_per_worker: float = 1
    gpus_per_worker: float | None = None

    def __post_init__(self) -> None:
        counts = ("min_workers", "max_workers", "slots_per_host", "workers_per_host", "replicas")
        for name, least in {"max_restarts": 0, "spares": 0, **dict.fromkeys(counts, 1)}.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and value >= least):
                raise UsageError(f"{name} must be a whole number, {least} or more, not {value!r}")
        sizes = [n for n in (self.min_workers, self.workers, self.max_workers) if isinstance(n, int)]
        if sizes != sorted(sizes) or (self.max_workers or 0) > MAX_PROCESSES:
            raise UsageError(
                f"a job needs min_workers <= workers <= max_workers <= {MAX_PROCESSES}, "
                f"not {self.min_workers}, {self.workers} and {self.max_workers}"
            )
        waits = dict.fromkeys(
            ("start_timeout_s", "stall_timeout_s", "stop_timeout_s", "elastic_timeout_s"), 0
        )
        for name, least in {**waits, "evict_after_s": 1}.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and least <= value <= _MAX_WAIT_S):
                raise UsageError(f"{name} must be from {least} to {_MAX_WAIT_S:.0f} seconds, not {value!r}")
        for name, value in self.environment.items():
            if not (isinstance(name, str) and isinstance(value, str)):
                raise UsageError(f"env takes text for names and values, not {name!r}: {value!r}; use str()")
        if self.spares and not self.max_restarts:
            raise UsageError("a spare replaces a worker only while restarts are left: add --max-restarts R")
        if self.spares > _MAX_SPARES:
            raise UsageError(f"a host keeps at most {_MAX_SPARES} spares, not {self.spares}")
        if self.spares and self.command and not python_program(self.command, sys.executable):
            raise UsageError(
                "a spare starts before its rank is known, so it must be Python itself that runs the script: "
                f"give a script.py or -m MODULE, not {self.command[0]!r} with these arguments"
            )

    @property
    def is_elastic(self) -> bool:
        return bool(self.max_restarts or self.min_workers or self.max_workers or self.discovery_script)

    @property
    def eviction_limit_s(self) -> float | None:
        return self.evict_after_s or (EVICT_AFTER_S if self.is_elastic else None)

    @property
    def preloads(self) -> bool:
        """Whether each host keeps a fork server, for the workers that start after a loss."""
        is_wanted = Variables({**os.environ, **self.environment}).flag("GRADWIRE_PRELOAD", default=True)
        return is_wanted and self.max_restarts > 0 and bool(python_program(self.command, sys.executable))

    def settings(self, slots: Sequence[Slot]) -> Settings:
        """The options that all processes share. This spec's win over the environment's."""
        options = Settings.options_from_environment({**os.environ, **self.environment})
        replicas, roles = self.replicas or options.replicas, Counter(slot.role for slot in slots)
        holder = Role.SERVER if roles[Role.SERVER] else Role.WORKER
        if replicas > 1 and not self.is_elastic:
            raise UsageError(f"{replicas} replicas help only a job that can recover: add --max-restarts R")
        if replicas > roles[holder]:
            raise UsageError(
                f"{replicas} replicas of each shard need as many {holder}s, and the job has {roles[holder]}: "
                f"start more {holder}s, or lower --replicas"
            )
        stall_timeout_s = options.stall_timeout_s if self.stall_timeout_s is None else self.stall_timeout_s
        return replace(
            options,
            interface=self.interface or options.interface,
            replicas=replicas,
            start_timeout_s=self.start_timeout_s or options.start_timeout_s,
            stall_timeout_s=stall_timeout_s or None,
            elastic=self.is_elastic,
            evict_after_s=self.eviction_limit_s,
        )

    def fill(self, hosts: Sequence[Host]) -> list[Host]:
        """The hosts, with `workers_per_host` applied."""
        each = self.workers_per_host
        return [replace(host, workers=each) if each and host.workers else host for host in hosts]

    def search_path(self) -> list[str]:
        """The folders from which a worker's own modules come, so that feeders can unpickle its objects."""
        script = next((word for word in self.command if word.endswith(".py")), None)
        folder = [os.path.dirname(os.path.realpath(os.path.join(self.cwd, script)))] if script else []
        return [*folder, *self.import_path]
