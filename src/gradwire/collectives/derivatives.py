"""The true derivatives of the collectives, for a job whose objective is the sum of all ranks' losses.

Each backward pass is itself a collective, named after the forward one, so all ranks must run it. The linear
rules are written with the differentiable calls, and so give higher derivatives too.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradwire.collectives import operations
from gradwire.collectives.group import Communicator
from gradwire.collectives.operation import Operation
from gradwire.errors import UsageError

# From the gradient of a result, and a name for the backward collective, to the gradient of the input.
_Rule = Callable[[Tensor, str], Tensor]


class _Collective(torch.autograd.Function):
    """Ties a result that was already computed to its input."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, boxed_result: list[Tensor], rule: _Rule, name: str) -> Tensor:
        ctx.rule, ctx.name = rule, name
        return boxed_result.pop().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.rule(gradient, ctx.name), None, None, None


def is_tracked(tensor: Tensor) -> bool:
    return isinstance(tensor, Tensor) and tensor.requires_grad and torch.is_grad_enabled()


def _attach(source: Tensor, result: Tensor, operation: Operation, rule: _Rule) -> Tensor:
    if not is_tracked(source):
        return result
    return _Collective.apply(source, [result], rule, f"gradwire.gradient.{operation.serial}")


def allreduce(source: Tensor, result: Tensor, operation: Operation, group: Communicator) -> Tensor:
    if not is_tracked(source):
        return result
    op = operation.signature["op"]
    weigh = None if op in ("sum", "mean") else _sensitivity(source, op, group)

    def rule(gradient: Tensor, name: str) -> Tensor:
        total = _allreduce(gradient, "mean" if op == "mean" else "sum", name, group)
        return total if weigh is None else total * weigh(name)

    return _attach(source, result, operation, rule)


def allgather(
    source: Tensor, gathered: tuple[Tensor, Sequence[int]], operation: Operation, group: Communicator
) -> Tensor:
    result, row_counts = gathered
    shape = source.shape

    def rule(gradient: Tensor, name: str) -> Tensor:
        backward = operations.reducescatter(gradient, "sum", name, row_counts)
        return reducescatter(gradient, group.run(backward), backward, group).reshape(shape)

    return _attach(source, result, operation, rule)


def broadcast(source: Tensor, result: Tensor, operation: Operation, group: Communicator) -> Tensor:
    is_root = operation.signature["root"] == group.own_rank

    def rule(gradient: Tensor, name: str) -> Tensor:
        total = _allreduce(gradient, "sum", name, group)
        return torch.where(torch.tensor(is_root, device=total.device), total, 0)

    return _attach(source, result, operation, rule)


def alltoall(
    source: Tensor, traded: tuple[Tensor, list[int], Sequence[int]], operation: Operation, group: Communicator
) -> Tensor:
    result, received, _ = traded

    def rule(gradient: Tensor, name: str) -> Tensor:
        backward = operations.alltoall(gradient, received, name, group)
        return alltoall(gradient, group.run(backward), backward, group)

    return _attach(source, result, operation, rule)


def reducescatter(source: Tensor, result: Tensor, operation: Operation, group: Communicator) -> Tensor:
    if not is_tracked(source):
        return result
    op = operation.signature["op"]
    weigh = None if op in ("sum", "mean") else _sensitivity(source, op, group)

    def rule(gradient: Tensor, name: str) -> Tensor:
        backward = operations.allgather(gradient, name)
        whole = allgather(gradient, group.run(backward), backward, group)
        return whole * weigh(name) if weigh else whole / group.size if op == "mean" else whole

    return _attach(source, result, operation, rule)


def _allreduce(tensor: Tensor, op: str, name: str, group: Communicator) -> Tensor:
    operation = operations.allreduce(tensor, op, name, in_place=False)
    return allreduce(tensor, group.run(operation), operation, group)


def _sensitivity(source: Tensor, op: str, group: Communicator) -> Callable[[str], Tensor]:
    """How a min, max or product changes with our own part. Tied ranks share, as in `torch.amax`."""
    own = source.detach().clone().unsqueeze(0)

    def weigh(name: str) -> Tensor:
        if op == "adasum" or torch.is_grad_enabled():
            raise UsageError(f"this derivative of op={op!r} is not available: detach the tensor first")
        parts, _ = group.run(operations.allgather(own, f"{name}.parts"))
        if op == "product":
            parts[group.position()] = 1
            return parts.prod(0).conj()
        winners = parts == (parts.amin(0) if op == "min" else parts.amax(0))
        return winners[group.position()].to(parts.dtype) / winners.sum(0)

    return weigh
