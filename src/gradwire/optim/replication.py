"""Copies a model's tensors and an optimizer's state from one rank to the others.

A worker that joins a running job skips the checks and copies: it gets a survivor's state in `gw.elastic`.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice, zip_longest
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwire.collectives import Communicator, operations, world
from gradwire.collectives.objects import allgather_object, broadcast_object
from gradwire.errors import MismatchError, UsageError
from gradwire.optim import optimizer_state
from gradwire.runtime.torch_compat import tree_map_only

_NAME = "gradwire.replicate"
_FUTURES_AT_ONCE = 256


def named_tensors(model: nn.Module, extra: Iterable[Tensor]) -> dict[str, Tensor]:
    """The model's parameters and buffers, and those of `extra` that it does not hold."""
    tensors: dict[str, Tensor] = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    known = set(tensors.values())
    tensors.update(
        (f"the optimizer's parameter {n}", tensor) for n, tensor in enumerate(extra) if tensor not in known
    )
    for name, tensor in tensors.items():
        if nn.parameter.is_lazy(tensor):
            raise UsageError(
                f"{name} is not initialised yet: run one forward pass before wrapping the optimizer"
            )
    return tensors


def check_alike(tensors: Mapping[str, Tensor], options: Any, group: Communicator) -> None:
    """Raises on every rank unless all have the same tensors and options, and names the first difference."""
    if world.current().is_newcomer:
        return
    own = [
        f"{name}: {tensor.dtype} {tuple(tensor.shape)} on {tensor.device.type}, "
        f"requires_grad={tensor.requires_grad}"
        for name, tensor in tensors.items()
    ]
    own.append(f"the options {options}")
    first = group.ranks[0]
    theirs = broadcast_object(own, first, name=_NAME, group=group)
    difference = next(
        (pair for pair in zip_longest(theirs, own, fillvalue="nothing") if pair[0] != pair[1]), None
    )
    for rank, found in zip(group.ranks, allgather_object(difference, name=_NAME, group=group), strict=True):
        if found is not None:
            raise MismatchError(
                f"worker {world.rank()}: rank {first} has {found[0]} where rank {rank} has {found[1]}. "
                "Build the same model and optimizer on every rank"
            )


def copy_tensors(tensors: Iterable[Tensor], root: int, group: Communicator) -> None:
    if world.current().is_newcomer:
        return
    left = (operations.broadcast(tensor, root, _NAME, group, in_place=True) for tensor in tensors)
    while futures := [group.submit(each, in_background=False) for each in islice(left, _FUTURES_AT_ONCE)]:
        for future in futures:
            future.wait()


@dataclass(frozen=True)
class _Placeholder:
    shape: tuple[int, ...]
    dtype: torch.dtype
    device_type: str


def copy_nest(nest: Any, root: int, group: Communicator) -> Any:
    """`root`'s nest of tensors and plain values. Tensors land on this rank's device of their kind."""
    sends = root == world.rank()
    tensors: list[Tensor] = []

    def stow(tensor: Tensor) -> Any:
        if tensor.layout is not torch.strided:
            return tensor.cpu()
        tensors.append(tensor)
        return _Placeholder(tuple(tensor.shape), tensor.dtype, tensor.device.type)

    def allocate(placeholder: _Placeholder) -> Tensor:
        tensors.append(
            torch.empty(placeholder.shape, dtype=placeholder.dtype, device=placeholder.device_type)
        )
        return tensors[-1]

    outline = broadcast_object(
        tree_map_only(Tensor, stow, nest) if sends else None, root, name=_NAME, group=group
    )
    if not sends:
        nest = tree_map_only(_Placeholder, allocate, outline)
    copy_tensors(tensors, root, group)
    return nest


def copy_optimizer(optimizer: Optimizer, root: int, group: Communicator) -> None:
    """The state and group options of an optimizer that is not sharded. The root's stay untouched."""
    if world.current().is_newcomer:
        return
    sends = root == world.rank()
    state_dict = copy_nest(optimizer.state_dict() if sends else None, root, group)
    if not sends:
        optimizer_state.load_in_place(optimizer, partial(optimizer.load_state_dict, state_dict))
        optimizer_state.match_layouts(optimizer)
