"""Copies parameters, optimizer state and objects between ranks."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import gradwire
from gradwire.collectives import eager
from gradwire.errors import MismatchError, UsageError
from gradwire.optim import replication
from gradwire.optim.named_gradients import set_zero_gradients
from horovod.common import session
from horovod.common.exceptions import internal_error
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.torch import calls


@eager
def broadcast_parameters(
    params: Mapping[str, Tensor] | Sequence[Tensor | tuple[str, Tensor]], root_rank: int
) -> None:
    """Overwrites each tensor with the root's. Takes a state dict, or a list of tensors or named pairs."""
    pairs: list[tuple[Any, Any]]
    if isinstance(params, Mapping):
        pairs = sorted(params.items(), key=lambda pair: str(pair[0]))
    elif isinstance(params, list):
        pairs = [entry if isinstance(entry, tuple) else (None, entry) for entry in params]
    else:
        raise UsageError(
            f"params must be a dict or a list, not a {type(params).__name__}: pass model.state_dict()"
        )
    if session.for_collective().is_late:
        return  # the others are past this call, and the state's sync takes its place
    # Every tensor is checked before any is sent.
    broadcasts = [
        calls.broadcast(tensor, root_rank, name, global_process_set, in_place=True) for name, tensor in pairs
    ]
    for future in [call.group.submit(call.operation, in_background=False) for call in broadcasts]:
        future.wait()


@eager
def broadcast_optimizer_state(optimizer: Optimizer, root_rank: int, model: nn.Module | None = None) -> None:
    """Gives every rank the root's state and group options. No rank takes a step.

    Where the optimizer is fresh, trainable parameters get zero gradients: sparse ones for the sparse
    embeddings of `model`.
    """
    if isinstance(optimizer, torch.optim.LBFGS):
        raise UsageError("the state of torch.optim.LBFGS cannot be broadcast: build it alike on every rank")
    current = session.for_collective()
    if current.is_late:
        return
    root = calls.job_rank(root_rank, global_process_set)
    sizes = current.gather([len(group["params"]) for group in optimizer.param_groups])
    if sizes.count(sizes[0]) < len(sizes):
        error = MismatchError(f"the ranks' optimizers have groups of {sizes} parameters: build them alike")
        raise internal_error(error) from error
    if not optimizer.state:
        set_zero_gradients(optimizer, model)
    replication.copy_optimizer(optimizer, root, current.default_group)


@eager
def broadcast_object(
    obj: Any, root_rank: int = 0, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    """A copy of the root's object, by cloudpickle. The root gets its own back."""
    call = calls.CollectiveCall("broadcast_object", name, process_set)
    root = calls.job_rank(root_rank, process_set)
    return gradwire.broadcast_object(obj, root, name=call.name, group=call.group)


@eager
def allgather_object(obj: Any, name: str | None = None) -> list[Any]:
    """Every rank's object, in rank order."""
    call = calls.CollectiveCall("allgather_object", name, global_process_set)
    return gradwire.allgather_object(obj, name=call.name, group=call.group)
