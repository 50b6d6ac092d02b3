"""What a DistributedOptimizer knows beyond its `state_dict()`: gradients that wait for a step, and counts."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradwire.optim.optimizer import DistributedOptimizer


def capture(optimizer: DistributedOptimizer) -> dict[str, Any]:
    """Gradients are included only between a backward pass and its step, as when they are accumulated."""
    step, shards = optimizer._gradwire.step, optimizer._gradwire.shards
    gradients: dict[str, Any] | None = None
    if step.is_pending:
        gradients = {
            "stage": (step.has_local, step.has_reduced),
            "own": [p.grad for p in optimizer._gradwire.parameters()],
        }
        if shards is not None:
            gradients["slices"] = [(shard.is_pending, shard.tensor.grad) for shard in shards.all]
            gradients["probe"] = shards.probe.grad
    return {"own_steps": step.count, "may_be_uneven": step.may_be_uneven, "gradients": gradients}


def restore(
    optimizer: DistributedOptimizer, state: Mapping[str, Any], before_resize: Sequence[Mapping[str, Any]]
) -> None:
    """`before_resize` has every earlier worker's state if their number has changed, or else none."""
    step, shards = optimizer._gradwire.step, optimizer._gradwire.shards
    step.count, step.may_be_uneven = state["own_steps"], state["may_be_uneven"]
    parameters, gradients = optimizer._gradwire.parameters(), state["gradients"]
    if waiting := [theirs["gradients"] for theirs in before_resize if theirs["gradients"] is not None]:
        # The next reduction averages these equal gradients, which leaves them as they are.
        for index, parameter in enumerate(parameters):
            parameter.grad = _mean_so_far(parameter, index, waiting, len(before_resize))
        step.is_pending, step.has_local, step.has_reduced = True, True, False
    elif gradients is not None:
        for parameter, gradient in zip(parameters, gradients["own"], strict=True):
            parameter.grad = gradient
        if shards is not None:
            for shard, (is_pending, gradient) in zip(shards.all, gradients["slices"], strict=True):
                shard.is_pending = shard.had_gradient = is_pending
                shard.tensor.grad = gradient
            shards.probe.grad = gradients["probe"]
        step.is_pending, (step.has_local, step.has_reduced) = True, gradients["stage"]


def _mean_so_far(
    parameter: Tensor, index: int, waiting: Sequence[Mapping[str, Any]], workers: int
) -> Tensor | None:
    terms = [theirs["own"][index] / workers for theirs in waiting if theirs["own"][index] is not None]
    slices = [theirs["slices"][index][1] for theirs in waiting if "slices" in theirs]
    if slices := [piece for piece in slices if piece is not None]:
        terms.append(slices[0] if len(slices) == 1 else torch.cat(slices).view(parameter.shape))
    terms.sort(key=lambda term: term.is_sparse)  # torch adds sparse to dense, but not the reverse
    return sum(terms[1:], terms[0]) if terms else None
