"""Normalising by the statistics of all ranks' samples, and its derivatives of every order."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradwire.collectives import Communicator, operations, world
from gradwire.errors import UsageError
from gradwire.optim.step import Step
from gradwire.runtime import torch_compat


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
    group: Communicator,
    step: Step | None,
) -> Tensor:
    """torch's `batch_norm` in training, over the whole group's samples. Every rank calls this."""
    is_counted = input.numel() > 0 and not (step is not None and step.is_padding)
    with torch.no_grad():
        count, mean, variance, serial = _statistics(input, is_counted, group)
        if running_mean is not None and running_var is not None:
            # Through `data`, as torch does it: an earlier pass in evaluation may have saved them.
            running_mean.data.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.data.lerp_((variance * count / (count - 1)).to(running_var.dtype), momentum)
    call = _Call(group, step, f"gradwire.batch_norm.{serial}", is_counted, count, eps)
    return _Normalize.apply(input, weight, bias, mean, variance, call)


class _Call(NamedTuple):
    """One forward pass of one layer, as its backward passes need it."""

    group: Communicator
    step: Step | None
    name: str
    is_counted: bool  # this rank has samples, and they are no padding
    sample_count: Tensor
    eps: float

    def loss_weight(self) -> float:
        """What the optimizer will multiply this rank's gradients by. Call it during backward.

        `torch.autograd.grad(create_graph=True)` gives a term of some later loss, and only that is weighted.
        """
        if not self.is_counted:
            return 0.0
        is_loss = not torch.is_grad_enabled() or torch_compat.fills_all_gradients()
        return self.step.sample_weight if self.step is not None and is_loss else 1.0

    def total(self, rows: list[Tensor], weight: float) -> Tensor:
        """The sums of the ranks' weighted rows, over this rank's weight, which the optimizer puts back."""
        loses_gradient = self.is_counted and not weight
        table = torch.stack([*rows, torch.full_like(rows[0], loses_gradient)])
        if not weight:
            table[:-1] = 0  # the mean loss of nothing is NaN
        elif weight != 1:
            table *= weight
        self.group.run(operations.allreduce(table, "sum", self.name, in_place=True))
        totals = table[:-1]
        # Looking would stall a GPU, so there only the rank concerned does.
        if (table.is_cpu or loses_gradient) and table[-1, 0] and totals.any():
            raise UsageError(
                f"SyncBatchNorm on rank {world.rank()}: some rank's loss weighs 0, as under weighted(0), but "
                "the others' gradients pass through the statistics of its samples, and would be lost; "
                "leave such samples out of the batch"
            )
        return totals / weight if weight not in (0, 1) else totals


def _statistics(input: Tensor, is_counted: bool, group: Communicator) -> tuple[Tensor, Tensor, Tensor, int]:
    """The count, mean and variance per channel. Merging variances is stable where summing squares is not."""
    channels, dtype = input.shape[1], torch.promote_types(input.dtype, torch.float32)
    # A sum of rows that are zero but for our own is an allgather in which a joined rank can stand in.
    table = input.new_zeros((group.size, 3, channels), dtype=dtype)
    own_count = input.numel() // channels if is_counted else 0
    if own_count:
        own = table[group.position()]
        own[0] = own_count
        own[2], own[1] = torch.var_mean(input.to(dtype), _other_dims(input), correction=0)
    operation = operations.allreduce(table, "sum", "gradwire.batch_norm", in_place=True)
    counts, means, variances = group.run(operation).unbind(1)
    count = counts.sum(0)
    # Checking on a GPU would stall it; there, only a rank that has under two values itself needs to.
    if own_count < 2 and count[0] < 2:
        raise UsageError("SyncBatchNorm needs more than one value per channel, over all ranks, when training")
    mean = (counts * means).sum(0) / count
    return count, mean, (counts * (variances + (means - mean).square())).sum(0) / count, operation.serial


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        variance: Tensor,
        call: _Call,
    ) -> Tensor:
        ctx.call = call
        ctx.save_for_backward(input, weight, mean, torch.rsqrt(variance + call.eps))
        if not input.numel():
            return torch.empty_like(input)
        scale, shift = (None if tensor is None else tensor.to(mean.dtype) for tensor in (weight, bias))
        return nn.functional.batch_norm(input, mean, variance, scale, shift, False, 0.0, call.eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, mean, inverse_deviation = ctx.saved_tensors
        call, dims, shape = ctx.call, _other_dims(input), _channel_shape(input)
        has_graph = torch.is_grad_enabled() and input.requires_grad
        gradient, centered = gradient.to(mean.dtype), input - mean.view(shape)
        if has_graph:
            centered, inverse_deviation = _with_graph(centered, call)
            normalized = centered * inverse_deviation.view(shape)
        else:
            normalized = centered.mul_(inverse_deviation.view(shape))
        sums = [(gradient * normalized).sum(dims), gradient.sum(dims)]
        input_gradient = None
        if ctx.needs_input_grad[0]:
            scale = (inverse_deviation if weight is None else inverse_deviation * weight).view(shape)
            if has_graph:
                slope, offset = _Total.apply(torch.stack(sums), call, call.loss_weight()) / call.sample_count
                input_gradient = (gradient - normalized * slope.view(shape) - offset.view(shape)) * scale
            else:
                slope, offset = call.total(sums, call.loss_weight()) / call.sample_count
                normalized.mul_(-slope.view(shape)).add_(gradient).sub_(offset.view(shape))
                input_gradient = normalized.mul_(scale)
        affine = (sums[index] if ctx.needs_input_grad[1 + index] else None for index in (0, 1))
        return input_gradient, *affine, None, None, None


def _with_graph(centered: Tensor, call: _Call) -> tuple[Tensor, Tensor]:
    """The centred input and inverse deviation again, now as functions of every rank's input."""
    dims = _other_dims(centered)
    moments = torch.stack([centered.sum(dims), centered.square().sum(dims)])
    # `shift` is zero but for rounding, so this variance is stable too. Its derivative is not zero.
    shift, square = _Total.apply(moments, call, float(call.is_counted)) / call.sample_count
    return centered - shift.view(_channel_shape(centered)), torch.rsqrt(square - shift.square() + call.eps)


class _Total(torch.autograd.Function):
    """`_Call.total`, which is linear: its derivative is another, under the weights of the later pass."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, call: _Call, weight: float) -> Tensor:
        ctx.call, ctx.weight = call, weight
        return call.total(list(rows), weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        total = _Total.apply(gradient / (ctx.weight or 1), ctx.call, ctx.call.loss_weight())
        return total * ctx.weight, None, None


def _other_dims(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _channel_shape(input: Tensor) -> tuple[int, ...]:
    return (1, -1) + (1,) * (input.dim() - 2)
