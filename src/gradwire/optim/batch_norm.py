"""Batch normalisation over all workers' samples, on CPUs and GPUs."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from gradwire.collectives import Communicator, api, eager, operations, world
from gradwire.collectives.group import Group
from gradwire.errors import UsageError
from gradwire.optim.step import Step
from gradwire.runtime import torch_compat
from gradwire.runtime.context import context

_CONVERTIBLE = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class _Steps(weakref.WeakKeyDictionary[nn.Module, Step]):
    """Each layer's newest optimizer's. Kept outside the modules, which scripts copy and pickle."""


class SyncBatchNorm(torch_compat.BatchNorm):
    """Takes the arguments and state dict of `nn.BatchNorm2d`, for inputs of two or more dimensions.

    In training, every rank must run it, forward and backward; batches may differ in size, or be empty.
    In evaluation it does not communicate.
    """

    def __init__(
        self, num_features: int, *args: Any, group: Group | Iterable[int] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(num_features, *args, **kwargs)
        self._group = group if group is None or isinstance(group, Group) else tuple(group)

    @classmethod
    def convert_sync_batchnorm(
        cls, module: nn.Module, group: Group | Iterable[int] | None = None
    ) -> nn.Module:
        """Replaces the batch norms in `module`. They keep their parameters, so optimizers stay valid."""
        if not isinstance(module, _CONVERTIBLE):
            children = torch_compat.child_slots(module)
            for name, child in children.items():
                children[name] = child if child is None else cls.convert_sync_batchnorm(child, group)
            return module
        options = (module.eps, module.momentum, module.affine, module.track_running_stats)
        converted = cls(module.num_features, *options, group=group)
        torch_compat.adopt_tensors(converted, module)
        return converted.train(module.training)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2 or input.shape[1] != self.num_features:
            raise UsageError(
                f"SyncBatchNorm needs the shape (N, {self.num_features}, ...), not {tuple(input.shape)}"
            )

    def forward(self, input: Tensor) -> Tensor:
        return self._normalize_together(input) if self.training else super().forward(input)

    def _resolve_group(self) -> Communicator:
        return world.resolve(self._group)

    @eager
    def _normalize_together(self, input: Tensor) -> Tensor:
        group = self._resolve_group()
        if group.size == 1:
            return super().forward(input)
        self._check_input_dim(input)
        with torch.no_grad():
            count, mean, variance, serial = _statistics(input, group)
            if self.track_running_stats and self.running_mean is not None and self.running_var is not None:
                assert self.num_batches_tracked is not None
                self.num_batches_tracked += 1
                rate = 1 / float(self.num_batches_tracked) if self.momentum is None else self.momentum
                self.running_mean.lerp_(mean.to(self.running_mean.dtype), rate)
                self.running_var.lerp_((variance * count / (count - 1)).to(self.running_var.dtype), rate)
        step = context.part(_Steps).get(self)
        details = (
            count,
            self.eps,
            group,
            f"gradwire.batch_norm.{serial}",
            1.0 if step is None else step.weight,
        )
        return _Normalize.apply(input, self.weight, self.bias, mean, variance, details)


def share_step(model: nn.Module, step: Step) -> None:
    """Gradients cross between ranks in these layers, which must weight them as the newest optimizer does."""
    for module in model.modules():
        if isinstance(module, SyncBatchNorm):
            context.part(_Steps)[module] = step


def _statistics(input: Tensor, group: Communicator) -> tuple[Tensor, Tensor, Tensor, int]:
    """The count, mean and variance per channel. Merging variances is stable where summing squares is not."""
    channels, dtype = input.shape[1], torch.promote_types(input.dtype, torch.float32)
    # A sum of rows that are zero but for our own is an allgather in which a joined rank can stand in.
    table = input.new_zeros((group.size, 3, channels), dtype=dtype)
    if input.numel():
        own = table[group.position()]
        own[0] = input.numel() // channels
        own[2], own[1] = torch.var_mean(input.to(dtype), _other_dims(input), correction=0)
    operation = operations.allreduce(table, "sum", "gradwire.batch_norm", in_place=True)
    counts, means, variances = group.run(operation).unbind(1)
    count = counts.sum(0)
    # Checking on a GPU would stall it; there, only a rank that has under two values itself needs to.
    if input.numel() < 2 * channels and count[0] < 2:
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
        details: Any,
    ) -> Tensor:
        ctx.count, eps, ctx.group, ctx.name, ctx.loss_weight = details
        ctx.save_for_backward(input, weight, mean, torch.rsqrt(variance + eps))
        if not input.numel():
            return torch.empty_like(input)
        scale, shift = (None if tensor is None else tensor.to(mean.dtype) for tensor in (weight, bias))
        return nn.functional.batch_norm(input, mean, variance, scale, shift, False, 0.0, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, mean, inverse_deviation = ctx.saved_tensors
        dims, shape = _other_dims(input), (1, -1) + (1,) * (input.dim() - 2)
        gradient = gradient.to(mean.dtype)
        normalized = (input - mean.view(shape)).mul_(inverse_deviation.view(shape))
        sums = torch.stack([(gradient * normalized).sum(dims), gradient.sum(dims)])
        input_gradient = None
        if ctx.needs_input_grad[0]:
            # The optimizer multiplies all that flows from here by our loss's weight, others' terms included.
            totals = api.allreduce(sums * ctx.loss_weight, "sum", name=ctx.name, group=ctx.group)
            slope, offset = totals / (ctx.count * (ctx.loss_weight or 1))
            scale = inverse_deviation if weight is None else inverse_deviation * weight
            normalized.mul_(-slope.view(shape)).add_(gradient).sub_(offset.view(shape))
            input_gradient = normalized.mul_(scale.view(shape))
        affine = (sums[index] if ctx.needs_input_grad[1 + index] else None for index in (0, 1))
        return input_gradient, *affine, None, None, None


def _other_dims(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]
