"""What a training script calls: dividing files among workers, and the adapter for a `train` function."""

import inspect
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from gradwire.errors import UsageError
from gradwire.job import Role, Settings
from gradwire.job.sagemaker import read_environment
from gradwire.membership import Member, join
from gradwire.runtime.participant import tables_in_state_dicts

Item = TypeVar("Item")


def _member() -> Member:
    return join(Settings.from_environment())


def split_on_host(items: Sequence[Item]) -> list[Item]:
    """This worker's part of items that all of its host's workers list in the same order. May be empty."""
    settings = _member().settings
    return list(items[settings.local_rank :: settings.local_size])


def worker_files(channel: str) -> list[Path]:
    """This worker's files of a channel, such that each of the channel's files has exactly one reader.

    SageMaker has already divided a ShardedByS3Key channel among the hosts, so only this host's workers
    share those files. Workers may get unequal amounts, or nothing: train inside `optimizer.join()`.
    """
    channels = read_environment().channels
    if channel not in channels:
        raise UsageError(f"this host has no channel {channel!r}; it has {', '.join(channels) or 'none'}")
    files, settings = channels[channel].files(), _member().settings
    return split_on_host(files) if channels[channel].is_sharded else files[settings.rank :: settings.workers]


def run(train: Callable[..., Any], save: Callable[[Any, str], object] | None = None) -> None:
    """Call `train` in every worker, with those of the arguments below that it names, or all for `**kwargs`.

    Worker 0 hands a result other than None to `save(result, model_dir)`. By default that writes its
    `state_dict()` to `model.pt`. During `save`, a `state_dict()` includes the rows of KVStore tables.
    `hosts` lists only the hosts that train.
    """
    environment = read_environment()
    arguments: dict[str, Any] = {
        "hyperparameters": dict(environment.hyperparameters),
        "input_data_config": dict(environment.input_data_config),
        "channel_input_dirs": {name: str(channel.path) for name, channel in environment.channels.items()},
        "output_data_dir": str(environment.output_data_dir),
        "model_dir": str(environment.model_dir),
        "checkpoint_dir": str(environment.checkpoint_dir),
        "num_gpus": environment.num_gpus,
        "num_cpus": environment.num_cpus,
        "hosts": list(environment.hosts),
        "current_host": environment.current_host,
    }
    member = _member()
    workers = member.wait_for(Role.WORKER, member.settings.workers, member.settings.start_timeout_s)
    training = {worker.host for worker in workers}
    # Under torchrun, members carry their machines' names, and every host trains.
    arguments["hosts"] = [host for host in environment.hosts if host in training] or arguments["hosts"]
    result = train(**_named_by(train, arguments))
    if member.settings.rank == 0 and result is not None:
        environment.model_dir.mkdir(parents=True, exist_ok=True)
        with tables_in_state_dicts("include"):
            (save or _save_state)(result, str(environment.model_dir))


def _named_by(train: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    signature = inspect.signature(train)
    if not any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
        named = {name: value for name, value in arguments.items() if name in signature.parameters}
    else:
        named = arguments
    try:
        signature.bind(**named)
    except TypeError as error:
        raise UsageError(f"cannot call train ({error}); it may name {', '.join(arguments)}") from None
    return named


def _save_state(result: Any, model_dir: str) -> None:
    import torch

    torch.save(
        result.state_dict() if hasattr(result, "state_dict") else result, os.path.join(model_dir, "model.pt")
    )
