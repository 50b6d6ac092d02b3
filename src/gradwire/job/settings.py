"""One process's place in its job, and the options that the whole job shares."""

import codecs
import contextlib
import json
import os
import secrets
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gradwire.errors import UsageError
from gradwire.job.engines import Engine, detect_engine
from gradwire.job.roles import Role, label
from gradwire.job.system import require_linux
from gradwire.job.text import UNICODE, decode
from gradwire.job.variables import Variables

LOOPBACK = "127.0.0.1"
TRANSPORTS = ("auto", "shm", "gloo", "nccl")
LOG_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")
MIN_SECRET_LENGTH = 16

_COUNTS = ("rank", "workers", "servers", "feeders", "local_rank", "local_size", "cross_rank", "cross_size")
_FROM_LAUNCHER = ("process_id", "elastic", "evict_after_s", "is_newcomer", "fixed_device_index", "first_size")
_DEADLINES = ("start_timeout_s", "stall_warning_s", "stall_timeout_s")
_OPTIONS = ("transport", "force_tcp", "replicas", "log_level", *_DEADLINES)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The defaults describe a lone process: a job of one worker.

    When another engine started the process, `engine` says so and the rest may be incomplete;
    `membership.join` returns a member whose settings are complete.
    """

    role: Role = Role.WORKER
    rank: int = 0
    workers: int = 1
    servers: int = 0
    feeders: int = 0
    local_rank: int = 0
    local_size: int = 1
    # Among the hosts that have a process of this role and local rank.
    cross_rank: int = 0
    cross_size: int = 1
    host: str = field(default_factory=socket.gethostname)
    generation: int = 0
    coordinator: Any = None
    secret: bytes = field(default_factory=lambda: secrets.token_bytes(32), repr=False)
    # Where this process listens, and where the other hosts find it.
    bind_address: str = LOOPBACK
    interface: str | None = None
    engine: Engine | None = None
    # What only gradwire's launcher sets: its number for this process, which outlasts any rank.
    process_id: int | None = None
    # Whether the launcher can recover from a loss, and how long it lets a process be silent.
    elastic: bool = False
    evict_after_s: float | None = None
    # Whether this process was started to join a job that was already running.
    is_newcomer: bool = False
    # Unique among the host's live workers, and fixed for life, which a local rank is not.
    fixed_device_index: int | None = None
    # The size of the first generation.
    first_size: int | None = None

    transport: str = "auto"
    force_tcp: bool = False
    # How many processes hold each KVStore shard.
    replicas: int = 1
    start_timeout_s: float = 300.0
    stall_warning_s: float = 60.0
    stall_timeout_s: float | None = None
    log_level: str = "WARNING"

    @property
    def label(self) -> str:
        return label(self.role, self.rank)

    @property
    def initial_workers(self) -> int:
        """How many workers the job started with. All its processes agree on this, whenever they joined."""
        return self.first_size or self.workers

    @property
    def device_index(self) -> int:
        """Picks this worker's GPU. It never changes, so a model stays where it is when ranks shift."""
        return self.local_rank if self.fixed_device_index is None else self.fixed_device_index

    @property
    def counts(self) -> dict[Role, int]:
        """How many processes of each role the job has."""
        return {Role.WORKER: self.workers, Role.SERVER: self.servers, Role.FEEDER: self.feeders}

    def with_options_of(self, other: "Settings") -> "Settings":
        """This place in the job, with another reading's transport, deadlines and logging."""
        return replace(self, **{name: getattr(other, name) for name in _OPTIONS})

    @classmethod
    def from_environment(cls, environ: Mapping[str, str] | None = None) -> "Settings":
        """Read gradwire's variables, or else those of the engine that started this process."""
        variables = Variables(os.environ if environ is None else environ)
        options = cls.options_from_environment(environ)
        if "GRADWIRE_COORDINATOR" in variables:
            if environ is None:  # a spare waits when it reads its rank from `os.environ`, but must join first
                variables = Variables({os.fsdecode(n): os.fsdecode(v) for n, v in os.environb.items()})
            return replace(options, **_read_placement(variables))
        given_secret = read_given_secret(variables)
        engine, placement = detect_engine(variables, has_secret=given_secret is not None)
        return replace(options, engine=engine, secret=given_secret or options.secret, **placement)

    @classmethod
    def options_from_environment(cls, environ: Mapping[str, str] | None = None) -> "Settings":
        """A lone process with the user's options: what a launcher starts from, wherever it runs."""
        require_linux()
        variables = Variables(os.environ if environ is None else environ)
        return cls(
            interface=variables.text("GRADWIRE_INTERFACE", "") or None,
            transport=variables.choice("GRADWIRE_TRANSPORT", TRANSPORTS, cls.transport),
            force_tcp=variables.flag("GRADWIRE_FORCE_TCP"),
            replicas=variables.count("GRADWIRE_REPLICAS", cls.replicas, minimum=1),
            start_timeout_s=variables.seconds("GRADWIRE_START_TIMEOUT_S", cls.start_timeout_s, minimum=0.1),
            stall_warning_s=variables.seconds("GRADWIRE_STALL_WARNING_S", cls.stall_warning_s),
            stall_timeout_s=variables.seconds("GRADWIRE_STALL_TIMEOUT_S", 0) or None,
            log_level=variables.choice("GRADWIRE_LOG_LEVEL", LOG_LEVELS, cls.log_level),
        )

    def to_environment(self) -> dict[str, str]:
        """The variables from which `from_environment` rebuilds these settings. They hold the secret."""
        values = {name.upper(): getattr(self, name) for name in (*_COUNTS, *_OPTIONS, *_FROM_LAUNCHER)}
        values.update(
            ROLE=self.role,
            HOST=self.host,
            GENERATION=self.generation,
            COORDINATOR=json.dumps(self.coordinator),
            JOB_KEY=self.secret.hex(),
            BIND_ADDRESS=self.bind_address,
            INTERFACE=self.interface,
        )
        return {f"GRADWIRE_{name}": "" if value is None else str(value) for name, value in values.items()}


def _read_placement(variables: Variables) -> dict[str, Any]:
    # A process that the coordinator is to number has the rank -1.
    unnumbered = variables.text("GRADWIRE_RANK") == "-1"
    counts = {name: variables.count(f"GRADWIRE_{name.upper()}") for name in _COUNTS if name != "rank"}
    try:
        coordinator = json.loads(variables.text("GRADWIRE_COORDINATOR"))
        secret = bytes.fromhex(variables.text("GRADWIRE_JOB_KEY"))
    except ValueError as error:
        raise UsageError(
            f"GRADWIRE_COORDINATOR and GRADWIRE_JOB_KEY belong to the launcher; do not set them ({error})"
        ) from None
    return {
        **counts,
        "rank": -1 if unnumbered else variables.count("GRADWIRE_RANK"),
        "role": Role(variables.choice("GRADWIRE_ROLE", [role.value for role in Role], "worker")),
        "host": variables.text("GRADWIRE_HOST"),
        "generation": variables.count("GRADWIRE_GENERATION"),
        "coordinator": coordinator,
        "secret": secret,
        "bind_address": variables.text("GRADWIRE_BIND_ADDRESS"),
        **{
            name: variables.count(f"GRADWIRE_{name.upper()}")
            for name in ("process_id", "fixed_device_index", "first_size")
            if f"GRADWIRE_{name.upper()}" in variables
        },
        "elastic": variables.flag("GRADWIRE_ELASTIC"),
        "evict_after_s": variables.seconds("GRADWIRE_EVICT_AFTER_S", 0) or None,
        "is_newcomer": variables.flag("GRADWIRE_IS_NEWCOMER"),
    }


def read_given_secret(variables: Variables) -> bytes | None:
    if "GRADWIRE_SECRET" in variables:
        source, secret = "GRADWIRE_SECRET", os.fsencode(variables.text("GRADWIRE_SECRET"))
    elif "GRADWIRE_SECRET_FILE" in variables:
        source = variables.text("GRADWIRE_SECRET_FILE")
        try:
            with Path(source).open("rb") as file:
                secret = file.read(4096)
        except OSError as error:
            raise UsageError(f"cannot read GRADWIRE_SECRET_FILE={source!r}: {error.strerror}") from None
    else:
        return None
    return clean_secret(secret, source)


def clean_secret(secret: bytes, source: str) -> bytes:
    """Without what editors add to a file, so that a secret is the same however it was passed on."""
    # A secret is bytes, and may be random ones. Those that every host and release agree on are UTF-8's, so
    # only wide text, which has NULs, is rewritten.
    if b"\0" in secret:
        with contextlib.suppress(UsageError):
            secret = decode(secret, source, UNICODE).encode()
    secret = secret.removeprefix(codecs.BOM_UTF8).strip()
    if len(secret) < MIN_SECRET_LENGTH:
        raise UsageError(
            f"the secret in {source} is shorter than {MIN_SECRET_LENGTH} characters: "
            "make one with `openssl rand -hex 32`"
        )
    return secret
