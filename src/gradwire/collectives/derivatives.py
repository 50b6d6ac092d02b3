"""The true derivatives of the collectives, for a job whose objective is the sum of all ranks' losses.

Each backward pass is itself a collective, named after the forward one, so all ranks must run it. The linear
rules are written with the differentiable `run`, and so give higher derivatives too.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradwire.collectives import operations
from gradwire.collectives.future import Future
from gradwire.collectives.group import Communicator
from gradwire.collectives.operation import Operation
from gradwire.errors import UsageError

# From the gradients of a collective's results to those of its inputs.
GradientRule = Callable[[Sequence[Tensor]], Sequence[Tensor]]


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rule: GradientRule, results: list[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.rule = rule
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.rule(gradients)


def with_gradient(inputs: Sequence[Tensor], results: list[Tensor], rule: GradientRule) -> list[Tensor]:
    """Ties results that have been computed to their inputs, if autograd follows any of those."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
        return list(_Collective.apply(rule, results, *inputs))
    return results


def has_history(tensor: Tensor) -> bool:
    """Whether autograd must see a change in place."""
    return isinstance(tensor, Tensor) and not tensor.is_leaf and torch.is_grad_enabled()


def run(group: Communicator, operation: Operation, source: Tensor) -> Any:
    """`group.run`, with a gradient for `source`."""
    result = group.run(operation)
    if source.requires_grad and torch.is_grad_enabled():
        return _tie(group, operation, source, result)
    return result


def submit(
    group: Communicator, operation: Operation, source: Tensor, finish: Callable[[Any], Any] | None = None
) -> Future[Any]:
    """`group.submit`, with a gradient for `source`. The call's grad mode counts, not the wait's."""
    if not (source.requires_grad and torch.is_grad_enabled()):
        return group.submit(operation, finish)

    def tie(result: Any) -> Any:
        with torch.enable_grad():
            result = _tie(group, operation, source, result)
            return result if finish is None else finish(result)

    return group.submit(operation, tie)


def _tie(group: Communicator, operation: Operation, source: Tensor, outcome: Any) -> Any:
    """An outcome is a tensor, or a tuple of a tensor and row counts."""
    result, *counts = outcome if isinstance(outcome, tuple) else (outcome,)
    # The graph keeps the rule, which therefore refers to neither `source` nor the operation.
    signature, name, shape = operation.signature, f"gradwire.gradient.{operation.serial}", source.shape
    kind, op = signature["kind"], signature.get("op", "sum")
    weights = None if op in ("sum", "mean") else _sensitivity(group, op, name, source)

    def rule(gradient: Tensor) -> Tensor:
        if kind == "allgather":
            backward = operations.reducescatter(gradient, "sum", name, counts[0])
            return run(group, backward, gradient).reshape(shape)
        if kind == "alltoall":
            return run(group, operations.alltoall(gradient, counts[0], name, group), gradient)[0]
        if kind == "reducescatter":
            whole, _ = run(group, operations.allgather(gradient, name), gradient)
            return whole * weights() if weights else whole / group.size if op == "mean" else whole
        backward = operations.allreduce(gradient, "sum" if weights else op, name, in_place=False)
        total = run(group, backward, gradient)
        if kind == "broadcast":
            is_root = signature["root"] == group.own_rank
            return torch.where(torch.tensor(is_root, device=total.device), total, 0)
        return total * weights() if weights else total

    (result,) = with_gradient([source], [result], lambda gradients: [rule(*gradients)])
    return (result, *counts) if counts else result


def _sensitivity(group: Communicator, op: str, name: str, source: Tensor) -> Callable[[], Tensor]:
    """How a min, max or product changes with our own part. Tied ranks share, as in `torch.amax`."""
    own = source.detach().clone().unsqueeze(0)

    def weights() -> Tensor:
        if op == "adasum" or torch.is_grad_enabled():
            raise UsageError(f"this derivative of op={op!r} is not available: detach the tensor first")
        parts, _ = group.run(operations.allgather(own, f"{name}.parts"))
        if op == "product":
            parts[group.position()] = 1
            return parts.prod(0).conj()
        winners = parts == (parts.amin(0) if op == "min" else parts.amax(0))
        return winners[group.position()].to(parts.dtype) / winners.sum(0)

    return weights
