"""Horovod's gradient rules. Several are not the true derivative, and trained scripts depend on that.

Each backward pass is an unnamed collective, made through the differentiable functions below.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from horovod.common import basics
from horovod.common.process_sets import ProcessSet
from horovod.torch import calls

# From the gradients of the results to those of the inputs.
_Rule = Callable[[Sequence[Tensor]], Sequence[Tensor]]


class _Collective(torch.autograd.Function):
    """Ties results that have been computed to their inputs."""

    @staticmethod
    def forward(ctx: Any, rule: _Rule, results: list[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.rule = rule
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.rule(gradients)


def _attach(inputs: Sequence[Tensor], results: list[Tensor], rule: _Rule) -> list[Tensor]:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
        return list(_Collective.apply(rule, results, *inputs))
    return results


def allreduce(
    kind: str,
    tensors: Sequence[Tensor],
    name: str | None,
    op: int,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
) -> list[Tensor]:
    def rule(gradients: Sequence[Tensor]) -> list[Tensor]:
        return allreduce(kind, gradients, None, op, prescale, postscale, process_set)

    results = calls.allreduce(kind, tensors, name, op, prescale, postscale, process_set, in_place=False).run()
    return _attach(tensors, results, rule)


def allgather(
    kind: str, tensors: Sequence[Tensor], name: str | None, process_set: ProcessSet
) -> list[Tensor]:
    gathered = calls.allgather(kind, tensors, name, process_set).run()
    position = process_set.rank() or 0
    own_rows = [slice(sum(counts[:position]), sum(counts[: position + 1])) for _, counts in gathered]

    def rule(gradients: Sequence[Tensor]) -> list[Tensor]:
        means = allreduce("allreduce", gradients, None, calls.Average, 1, 1, process_set)
        return [mean[rows] for mean, rows in zip(means, own_rows, strict=True)]

    return _attach(tensors, [result for result, _ in gathered], rule)


def broadcast(tensor: Tensor, root_rank: int, name: str | None, process_set: ProcessSet) -> Tensor:
    def rule(gradients: Sequence[Tensor]) -> list[Tensor]:
        (mean,) = allreduce("allreduce", gradients, None, calls.Average, 1, 1, process_set)
        return [torch.where(torch.tensor(basics.rank() == root_rank, device=mean.device), mean, 0)]

    result = calls.broadcast(tensor, root_rank, name, process_set, in_place=False).run()
    return _attach([tensor], [result], rule)[0]


def alltoall(
    tensor: Tensor, splits: Sequence[int] | Tensor | None, name: str | None, process_set: ProcessSet
) -> tuple[Tensor, list[int]]:
    result, received, sent = calls.alltoall(tensor, splits, name, process_set).run()
    dropped_shape = (len(tensor) - sum(sent), *tensor.shape[1:])

    def rule(gradients: Sequence[Tensor]) -> list[Tensor]:
        returned, _ = alltoall(gradients[0], received, None, process_set)
        return [torch.cat([returned, returned.new_zeros(dropped_shape)]) if dropped_shape[0] else returned]

    return _attach([tensor], [result], rule)[0], received


def reducescatter(
    kind: str,
    tensors: Sequence[Tensor],
    name: str | None,
    op: int,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
) -> list[Tensor]:
    results = calls.reducescatter(kind, tensors, name, op, prescale, postscale, process_set).run()
    factor = prescale * postscale * (process_set.size() or 1 if op == calls.Sum else 1)

    def rule(gradients: Sequence[Tensor]) -> list[Tensor]:
        return [whole * factor for whole in allgather("allgather", gradients, None, process_set)]

    return _attach(tensors, results, rule)
