"""What a SageMaker training container tells its processes, as typed data.

The toolkit's `SM_*` variables are used where they are set, and otherwise the platform's own files.
"""

import contextlib
import json
import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from gradwire.errors import DeadlineError, UsageError
from gradwire.job.settings import read_given_secret
from gradwire.job.variables import Variables

DEFAULT_GROUP = "homogeneousCluster"
_DEFAULT_PORT = 7778
# SageMaker's own toolkit waits a quarter of an hour for a host's name.
_START_TIMEOUT_S = 1200.0

Value = TypeVar("Value")


@dataclass(frozen=True)
class Channel:
    name: str
    path: Path
    # "File", "FastFile" or "Pipe".
    mode: str
    # Whether this host holds only its own part of the data: ShardedByS3Key.
    is_sharded: bool
    content_type: str | None

    def files(self) -> list[Path]:
        """All of the channel's files on this host, sorted. A host's shard may be empty."""
        if self.mode == "Pipe":
            raise UsageError(f"the channel {self.name!r} is a pipe, and has no files: read it with pipe()")
        walk = os.walk(self.path, followlinks=True)
        return sorted(Path(folder, name) for folder, _, names in walk for name in names)

    def pipe(self, epoch: int, *, timeout_s: float = 600.0) -> Path:
        """Waits for a Pipe channel's FIFO. Epochs count from 0, and each has one reader on a host."""
        path, deadline = self.path.with_name(f"{self.name}_{epoch}"), time.monotonic() + timeout_s
        while not path.exists():
            if time.monotonic() > deadline:
                raise DeadlineError(f"{path} did not appear within {timeout_s:g} s; read the epochs in order")
            time.sleep(0.05)
        return path


@dataclass(frozen=True)
class InstanceGroup:
    name: str
    instance_type: str
    hosts: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Environment:
    """Hosts are in natural order: `algo-2` comes before `algo-10`."""

    current_host: str
    hosts: tuple[str, ...]
    current_group: str
    groups: Mapping[str, InstanceGroup]
    # Decoded from JSON where that is possible, as by the toolkit. `hyperparameter` is stricter.
    hyperparameters: Mapping[str, Any]
    channels: Mapping[str, Channel]
    input_data_config: Mapping[str, Any]
    model_dir: Path
    output_data_dir: Path
    checkpoint_dir: Path
    failure_file: Path
    network_interface: str
    num_cpus: int
    num_gpus: int

    def hyperparameter(self, name: str, default: Value) -> Value:
        """The value as the type of `default`, so that the text "False" is not true. Null is no value."""
        if self.hyperparameters.get(name) is None:
            return default
        value: Any = self.hyperparameters[name]
        kind = type(default)
        if default is None or type(value) is kind:
            return value
        text = value if isinstance(value, str) else json.dumps(value)
        with contextlib.suppress(KeyError, ValueError, OverflowError):
            if kind is bool:
                value = {"true": True, "1": True, "false": False, "0": False}[text.lower()]
            elif kind is int and int(float(text)) == float(text):
                value = int(text) if text.isdecimal() else int(float(text))
            elif kind in (float, str):
                value = float(text) if kind is float else text
        if type(value) is not kind:
            raise UsageError(f"the hyperparameter {name!r} must be of type {kind.__name__}, but is {text!r}")
        return value


@dataclass(frozen=True)
class LaunchOptions:
    """What the hosts need in order to form one job."""

    roles: str | None
    servers: int | None
    feeders: int | None
    port: int
    start_timeout_s: float
    # The user's secret, or else the job's name, which only keeps two jobs from mixing.
    password: bytes = field(repr=False)
    # Whether SageMaker starts torchrun on some groups only, so that these hosts would never meet.
    is_partly_distributed: bool


def read_environment(environ: Mapping[str, str] | None = None) -> Environment:
    """This host's view of the training job. Raises `gw.UsageError` outside SageMaker."""
    variables = Variables(os.environ if environ is None else environ)
    base = Path(variables.text("SAGEMAKER_BASE_DIR", "/opt/ml"))
    input_dir = Path(variables.text("SM_INPUT_DIR", str(base / "input")))
    output_dir = Path(variables.text("SM_OUTPUT_DIR", str(base / "output")))
    config_dir = Path(variables.text("SM_INPUT_CONFIG_DIR", str(input_dir / "config")))

    resources = _read_object(variables, "SM_RESOURCE_CONFIG", config_dir / "resourceconfig.json")
    if "current_host" not in resources or resources["current_host"] not in resources.get("hosts", ()):
        raise UsageError(
            f"this is not a SageMaker training job: neither SM_RESOURCE_CONFIG nor {config_dir} "
            "names this host. To rehearse one, use `gradwire run --on sagemaker-local`"
        )
    groups = _read_groups(resources)
    hyperparameters = _read_object(variables, "SM_HPS", config_dir / "hyperparameters.json")
    if "SM_HPS" not in variables:
        hyperparameters = decode_hyperparameters(hyperparameters)
    inputs = _read_object(variables, "SM_INPUT_DATA_CONFIG", config_dir / "inputdataconfig.json")
    checkpoints = _read_object(variables, "", config_dir / "checkpointconfig.json")
    return Environment(
        current_host=resources["current_host"],
        hosts=_natural_order(resources["hosts"]),
        current_group=next(g.name for g in groups.values() if resources["current_host"] in g.hosts),
        groups=groups,
        hyperparameters=hyperparameters,
        channels={
            name: Channel(
                name,
                Path(variables.text(f"SM_CHANNEL_{name.upper()}", str(input_dir / "data" / name))),
                config.get("TrainingInputMode", "File"),
                config.get("S3DistributionType") == "ShardedByS3Key",
                config.get("ContentType"),
            )
            for name, config in inputs.items()
        },
        input_data_config=inputs,
        model_dir=Path(variables.text("SM_MODEL_DIR", str(base / "model"))),
        output_data_dir=Path(variables.text("SM_OUTPUT_DATA_DIR", str(output_dir / "data"))),
        checkpoint_dir=Path(checkpoints.get("LocalPath", output_dir.parent / "checkpoints")),
        failure_file=output_dir / "failure",
        network_interface=resources.get("network_interface_name", "eth0"),
        num_cpus=variables.count("SM_NUM_CPUS", os.cpu_count() or 1),
        num_gpus=variables.count("SM_NUM_GPUS", len(list(Path("/dev").glob("nvidia[0-9]*")))),
    )


def read_launch_options() -> LaunchOptions:
    variables = Variables(os.environ)
    job = f"{variables.text('TRAINING_JOB_ARN', '')}/{variables.text('TRAINING_JOB_NAME', '')}"
    framework = _read_object(variables, "SM_FRAMEWORK_PARAMS", None)
    return LaunchOptions(
        roles=variables.text("GRADWIRE_ROLES", "") or None,
        servers=variables.count("GRADWIRE_SERVERS", 0) or None,
        feeders=variables.count("GRADWIRE_FEEDERS", 0) or None,
        port=variables.count("GRADWIRE_PORT", _DEFAULT_PORT, minimum=1),
        start_timeout_s=variables.seconds("GRADWIRE_START_TIMEOUT_S", _START_TIMEOUT_S, minimum=0.1),
        password=read_given_secret(variables) or os.fsencode(job),
        is_partly_distributed=variables.flag("SM_IS_HETERO")
        and framework.get("sagemaker_torch_distributed_enabled") is True,
    )


def decode_hyperparameters(stored: Mapping[str, Any]) -> dict[str, Any]:
    """As a script is to see them: decoded, and without SageMaker's own."""
    decoded = {}
    for name, value in stored.items():
        if not name.startswith("sagemaker_") and name != "_tuning_objective_metric":
            with contextlib.suppress(TypeError, ValueError):
                value = json.loads(value)
            decoded[name] = value
    return decoded


def _read_object(variables: Variables, name: str, path: Path | None) -> dict[str, Any]:
    source = name if name in variables else path
    try:
        if name in variables:
            value = json.loads(variables.text(name))
        else:
            value = json.loads(path.read_bytes()) if path is not None and path.exists() else {}
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {source} as JSON: {error}") from None
    if not isinstance(value, dict):
        raise UsageError(f"{source} must hold a JSON object, not {value!r:.80}")
    return value


def _read_groups(resources: Mapping[str, Any]) -> dict[str, InstanceGroup]:
    groups = [
        InstanceGroup(
            group["instance_group_name"], group.get("instance_type", ""), _natural_order(group["hosts"])
        )
        for group in resources.get("instance_groups") or ()
    ]
    if ungrouped := set(resources["hosts"]).difference(*(group.hosts for group in groups)):
        kind = resources.get("current_instance_type", "")
        groups.append(InstanceGroup(DEFAULT_GROUP, kind, _natural_order(ungrouped)))
    return {group.name: group for group in groups}


def _natural_order(names: Any) -> tuple[str, ...]:
    return tuple(sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)))
