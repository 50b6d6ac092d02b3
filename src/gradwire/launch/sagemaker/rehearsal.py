"""Acts the part of SageMaker on one machine: a base folder and a loopback address for each host.

As on the platform, every host runs the entry script, the model folders are merged at the end, and each
host has a checkpoint folder of its own, which starts as a copy of everything that any host has saved.
"""

import json
import secrets
import shutil
import socket
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gradwire.errors import UsageError
from gradwire.job import Slot
from gradwire.job.sagemaker import DEFAULT_GROUP, decode_hyperparameters, read_environment
from gradwire.launch.errors import JobError
from gradwire.launch.spec import CHECKPOINT_TIMEOUT_S, JobSpec
from gradwire.launch.supervisor import run_job

_MAX_HOSTS = 250


@dataclass(frozen=True, kw_only=True)
class Rehearsal:
    # Receives `model`, `output` and `checkpoints`. A later rehearsal resumes from the last.
    output_dir: Path
    # Hosts in each instance group. A group that only the roles name has one.
    groups: Mapping[str, int] = field(default_factory=dict)
    channels: Mapping[str, Path] = field(default_factory=dict)
    # Dealt out over the hosts that train, file by file.
    sharded_channels: Mapping[str, Path] = field(default_factory=dict)
    hyperparameters: Mapping[str, str] = field(default_factory=dict)


def rehearse(spec: JobSpec, rehearsal: Rehearsal) -> None:
    """`spec.hosts` gives the roles of each instance group."""
    roles = {group.name: group for group in spec.hosts or ()}
    groups = _name_hosts({**dict.fromkeys(roles, 1), **rehearsal.groups} or {DEFAULT_GROUP: 1})
    hosts = [host for members in groups.values() for host in members]
    idle = {
        host
        for name in groups
        if roles and not (name in roles and roles[name].workers)
        for host in groups[name]
    }
    if spec.workers is not None or spec.workers_per_host is not None:
        raise UsageError(
            "on SageMaker the workers are counted per host: use --hosts GROUP:workers=N, "
            "not -n or --nproc-per-node"
        )
    if spec.is_elastic:
        raise UsageError(
            "a rehearsal is not elastic: SageMaker restarts the whole job, so run it again to resume"
        )
    for name, folder in {**rehearsal.channels, **rehearsal.sharded_channels}.items():
        if not folder.is_dir() or not name.replace("-", "").replace("_", "").replace(".", "").isalnum():
            raise UsageError(f"a channel needs a plain name and a folder, not {name}={folder}")
    shared = {
        "TRAINING_JOB_NAME": "gradwire-rehearsal",
        # Anybody on this machine can use loopback, so the hosts' addresses prove nothing here.
        "GRADWIRE_SECRET": secrets.token_hex(32),
        "GRADWIRE_PORT": str(_free_port()),
        "GRADWIRE_COORDINATOR": "",  # each host starts outside any job
        **{
            f"GRADWIRE_{n.upper()}": str(getattr(spec, n)) for n in ("servers", "feeders") if getattr(spec, n)
        },
    }
    if roles:
        counts = (
            f"{g.name}:workers={g.workers}:servers={g.servers}:feeders={g.feeders}" for g in roles.values()
        )
        shared["GRADWIRE_ROLES"] = ",".join(counts)
    with tempfile.TemporaryDirectory(prefix="gradwire-sagemaker-") as root:
        bases = [Path(root, host) for host in hosts]
        for host, base in zip(hosts, bases, strict=True):
            _lay_out(base, host, groups, [h for h in hosts if h not in idle], rehearsal)

        def prefix(slot: Slot, stream: str) -> str:
            return f"[{hosts[slot.rank]}] " if slot.rank else ""  # the first host labels the job's lines

        machine = replace(
            spec,
            command=[*spec.command, *_arguments(rehearsal.hyperparameters)],
            as_torchrun=False,  # these processes are hosts, and no ranks
            workers=len(hosts),
            servers=0,
            feeders=0,
            hosts=None,
            on="local",
            environment_for=lambda slot, _: {**shared, **toolkit_variables(bases[slot.rank])},
            prefix=prefix,
            output_file=None,
            stop_timeout_s=2 * (spec.stop_timeout_s or CHECKPOINT_TIMEOUT_S),
        )
        try:
            run_job(machine, handle_signals=True)
        except JobError as error:
            failure = bases[error.slot.rank] / "output/failure" if error.slot else None
            if failure is None or not failure.exists():
                raise
            raise JobError(failure.read_text().partition("\n\n")[0].rstrip(), error.exit_status) from None
        finally:
            _collect(bases, rehearsal.output_dir)


def toolkit_variables(base: Path) -> dict[str, str]:
    """Those of the toolkit's variables that scripts commonly read, for the files under `base`."""
    view = read_environment({"SAGEMAKER_BASE_DIR": str(base)})
    values: dict[str, Any] = {
        "CURRENT_HOST": view.current_host,
        "HOSTS": sorted(view.hosts),
        "CURRENT_INSTANCE_GROUP": view.current_group,
        "CURRENT_INSTANCE_GROUP_HOSTS": sorted(view.groups[view.current_group].hosts),
        "INSTANCE_GROUPS": list(view.groups),
        "IS_HETERO": len(view.groups) > 1,
        "NETWORK_INTERFACE_NAME": view.network_interface,
        "NUM_CPUS": view.num_cpus,
        "NUM_GPUS": view.num_gpus,
        "MODEL_DIR": str(view.model_dir),
        "INPUT_DIR": str(base / "input"),
        "INPUT_CONFIG_DIR": str(base / "input/config"),
        "OUTPUT_DIR": str(base / "output"),
        "OUTPUT_DATA_DIR": str(view.output_data_dir),
        "CHANNELS": sorted(view.channels),
        "HPS": view.hyperparameters,
        "INPUT_DATA_CONFIG": view.input_data_config,
        "RESOURCE_CONFIG": json.loads((base / "input/config/resourceconfig.json").read_text()),
        **{f"CHANNEL_{name.upper()}": str(channel.path) for name, channel in view.channels.items()},
        **{
            f"HP_{name.upper()}": "" if value is None else value
            for name, value in view.hyperparameters.items()
        },
    }
    return {"SAGEMAKER_BASE_DIR": str(base)} | {
        f"SM_{name}": value
        if isinstance(value, str)
        else json.dumps(value, separators=(",", ":"), sort_keys=True)
        for name, value in values.items()
    }


def _name_hosts(counts: Mapping[str, int]) -> dict[str, list[str]]:
    if min(counts.values()) < 1 or sum(counts.values()) > _MAX_HOSTS:
        raise UsageError(f"every group needs a host, and a rehearsal has at most {_MAX_HOSTS} hosts")
    addresses = (f"127.0.0.{number}" for number in range(1, _MAX_HOSTS + 1))
    return {name: [next(addresses) for _ in range(count)] for name, count in counts.items()}


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return int(sock.getsockname()[1])


def _arguments(hyperparameters: Mapping[str, str]) -> list[str]:
    """The command line that the toolkit makes of the hyperparameters."""
    words = []
    for name, value in sorted(decode_hyperparameters(hyperparameters).items()):
        if isinstance(value, dict):
            value = ",".join(f"{key}={item}" for key, item in sorted(value.items()))
        words += [f"--{name}" if len(name) > 1 else f"-{name}", "" if value is None else str(value)]
    return words


def _lay_out(
    base: Path, host: str, groups: Mapping[str, list[str]], training: list[str], rehearsal: Rehearsal
) -> None:
    for folder in ("input/config", "input/data", "model", "output/data", "checkpoints"):
        (base / folder).mkdir(parents=True)
    if (rehearsal.output_dir / "checkpoints").is_dir():
        shutil.copytree(rehearsal.output_dir / "checkpoints", base / "checkpoints", dirs_exist_ok=True)
    distributions = dict.fromkeys(rehearsal.channels, "FullyReplicated")
    for name, source in rehearsal.channels.items():
        (base / "input/data" / name).symlink_to(source.resolve())
    for name, source in rehearsal.sharded_channels.items() if host in training else ():
        distributions[name] = "ShardedByS3Key"
        (base / "input/data" / name).mkdir()
        for file in _files(source)[training.index(host) :: len(training)]:
            link = base / "input/data" / name / file
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to((source / file).resolve())
    configs = {
        "hyperparameters": rehearsal.hyperparameters,
        "checkpointconfig": {"LocalPath": str(base / "checkpoints")},
        "inputdataconfig": {
            name: {
                "TrainingInputMode": "File",
                "S3DistributionType": distribution,
                "RecordWrapperType": "None",
            }
            for name, distribution in distributions.items()
        },
        "resourceconfig": {
            "current_host": host,
            "hosts": sorted(member for members in groups.values() for member in members),
            "network_interface_name": "lo",
            "current_instance_type": "local",
            "current_group_name": next(name for name, members in groups.items() if host in members),
            "instance_groups": [
                {"instance_group_name": name, "instance_type": "local", "hosts": sorted(members)}
                for name, members in groups.items()
            ],
        },
    }
    for name, config in configs.items():
        (base / f"input/config/{name}.json").write_text(json.dumps(config))


def _collect(bases: list[Path], output_dir: Path) -> None:
    (output_dir / "output/failure").unlink(missing_ok=True)
    models: set[Path] = set()
    for base in bases:
        files = set(_files(base / "model"))
        for clash in sorted(files & models):
            print(
                f"gradwire: several hosts wrote model/{clash}, and SageMaker keeps only one", file=sys.stderr
            )
        models |= files
    # Only changed files travel, so a stale copy never replaces a fresh one.
    for base in bases:
        for folder in ("model", "output", "checkpoints"):
            for file in _files(base / folder):
                source, target = base / folder / file, output_dir / folder / file
                if not target.exists() or source.stat().st_mtime_ns > target.stat().st_mtime_ns:
                    target.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy2(source, target)


def _files(folder: Path) -> list[Path]:
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
