"""Copies parameters, optimizer state and objects between ranks."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwire.collectives import objects
from gradwire.collectives.compiled import eager
from gradwire.errors import MismatchError, UsageError
from gradwire.training import replication
from gradwire.training.named_gradients import zero_gradient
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
    for future in [
        call.session.submit(call.group, call.operation, in_background=False) for call in broadcasts
    ]:
        session.wait(future)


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
        _set_zero_gradients(optimizer, model)
    sends = current.job_ranks[current.slot.rank] == root
    state_dict = replication.copy_nest(
        optimizer.state_dict() if sends else None, root, current.lend(current.world)
    )
    if not sends:
        load_in_place(optimizer, partial(optimizer.load_state_dict, state_dict))
        replication.match_layouts(optimizer)


@eager
def broadcast_object(
    obj: Any, root_rank: int = 0, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    """A copy of the root's object, by cloudpickle. The root gets its own back."""
    call = calls.Call("broadcast_object", name, process_set)
    root = calls.job_rank(root_rank, process_set)
    return objects.broadcast_object(obj, root, name=call.name, group=call.session.lend(call.group))


@eager
def allgather_object(obj: Any, name: str | None = None) -> list[Any]:
    """Every rank's object, in rank order."""
    call = calls.Call("allgather_object", name, global_process_set)
    return objects.allgather_object(obj, name=call.name, group=call.session.lend(call.group))


def load_in_place(optimizer: Optimizer, load: Callable[[], object]) -> None:
    """Loading replaces the groups' dicts, which would cut off a scheduler of the unwrapped optimizer."""
    groups = list(optimizer.param_groups)
    load()
    for held, loaded in zip(groups, optimizer.param_groups, strict=True):
        if held is not loaded:
            held.clear()
            held.update(loaded)
    optimizer.param_groups = groups


def _set_zero_gradients(optimizer: Optimizer, model: nn.Module | None) -> None:
    sparse = {
        module.weight
        for module in (() if model is None else model.modules())
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
    }
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.requires_grad:
                is_sparse = parameter in sparse or isinstance(optimizer, torch.optim.SparseAdam)
                parameter.grad = zero_gradient(parameter, 1 if is_sparse else None)
