"""Horovod's gradient rules. Several are not the true derivative, and trained scripts depend on that.

Each backward pass is an unnamed collective, made through the differentiable functions below.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradwire.collectives import with_gradient
from horovod.common import basics
from horovod.common.process_sets import ProcessSet
from horovod.torch import calls

_AVERAGE = calls.Average, 1, 1


def allreduce(
    kind: str, tensors: Sequence[Tensor], name: str | None, how: calls.ScaledOp, process_set: ProcessSet
) -> list[Tensor]:
    results = calls.allreduce(kind, tensors, name, how, process_set, in_place=False).run()
    return with_gradient(
        tensors, results, lambda gradients: allreduce(kind, gradients, None, how, process_set)
    )


def allgather(
    kind: str, tensors: Sequence[Tensor], name: str | None, process_set: ProcessSet
) -> list[Tensor]:
    gathered = calls.allgather(kind, tensors, name, process_set).run()
    position = process_set.rank() or 0
    own_rows = [slice(sum(counts[:position]), sum(counts[: position + 1])) for _, counts in gathered]

    def rule(gradients: Sequence[Tensor]) -> list[Tensor]:
        means = allreduce("allreduce", gradients, None, _AVERAGE, process_set)
        return [mean[rows] for mean, rows in zip(means, own_rows, strict=True)]

    return with_gradient(tensors, [result for result, _ in gathered], rule)


def broadcast(tensor: Tensor, root_rank: int, name: str | None, process_set: ProcessSet) -> Tensor:
    def rule(gradients: Sequence[Tensor]) -> list[Tensor]:
        (mean,) = allreduce("allreduce", gradients, None, _AVERAGE, process_set)
        return [torch.where(torch.tensor(basics.rank() == root_rank, device=mean.device), mean, 0)]

    result = calls.broadcast(tensor, root_rank, name, process_set, in_place=False).run()
    return with_gradient([tensor], [result], rule)[0]


def alltoall(
    tensor: Tensor, splits: Sequence[int] | Tensor | None, name: str | None, process_set: ProcessSet
) -> tuple[Tensor, list[int]]:
    result, received, sent = calls.alltoall(tensor, splits, name, process_set).run()
    dropped_shape = (len(tensor) - sum(sent), *tensor.shape[1:])

    def rule(gradients: Sequence[Tensor]) -> list[Tensor]:
        returned, _ = alltoall(gradients[0], received, None, process_set)
        return [torch.cat([returned, returned.new_zeros(dropped_shape)]) if dropped_shape[0] else returned]

    return with_gradient([tensor], [result], rule)[0], received


def reducescatter(
    kind: str, tensors: Sequence[Tensor], name: str | None, how: calls.ScaledOp, process_set: ProcessSet
) -> list[Tensor]:
    results = calls.reducescatter(kind, tensors, name, how, process_set).run()
    op, prescale, postscale = how
    factor = prescale * postscale * (process_set.size() or 1 if op == calls.Sum else 1)

    def rule(gradients: Sequence[Tensor]) -> list[Tensor]:
        return [whole * factor for whole in allgather("allgather", gradients, None, process_set)]

    return with_gradient(tensors, results, rule)
