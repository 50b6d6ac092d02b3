"""A rank's slices of the parameters: what the wrapped optimizer sees when it is sharded."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradwire.collectives import Match, Operation, Transport
from gradwire.collectives.transports import gloo
from gradwire.optim.buckets import by_owner, plan_buckets, stored_values
from gradwire.optim.group import OptimizerGroup
from gradwire.optim.slicing import TENSORS, deal

_PACK_BYTES = 8 << 20


class Slice:
    """Elements `start:stop` of a parameter, in row-major order.

    `tensor` views the parameter's own memory where that is contiguous, and is a copy otherwise. It is flat,
    unless it covers the whole parameter.
    """

    def __init__(self, parameter: Tensor, counts: Sequence[int], position: int) -> None:
        self.parameter, self.counts, self._position = parameter, counts, position
        self.start = sum(counts[:position])
        self.stop = self.start + counts[position]
        self.is_whole = counts[position] == parameter.numel()
        self.is_pending = False  # some rank holds a gradient for this parameter
        self.had_gradient = False  # as `.grad` would be after `zero_grad(set_to_none=False)`
        self.tensor = torch.nn.Parameter(parameter.new_empty(0), requires_grad=False)
        self._bound_to: int | None = None
        self.bind()

    def bind(self) -> None:
        """Follows a parameter whose data the script has replaced, and refreshes a copy."""
        parameter = self.parameter
        if self._bound_to != parameter.data_ptr() or not parameter.is_contiguous():
            self._bound_to = parameter.data_ptr() if parameter.is_contiguous() else None
            self.flat = parameter.detach().contiguous().view(-1)
            self.runs = self.flat.split_with_sizes(self.counts)
            own = self.runs[self._position]
            self.tensor.data = own.view(parameter.shape) if self.is_whole else own

    def write_back(self) -> None:
        if self._bound_to is None:
            self.parameter.detach().copy_(self.flat.view(self.parameter.shape))
        else:
            torch.autograd.graph.increment_version(self.parameter)

    def add_gradient(self, mean: Tensor) -> None:
        """`mean` is our flat run, or the whole gradient if that is sparse."""
        self.is_pending = self.had_gradient = True
        if self.tensor.dtype is not mean.dtype or self.tensor.device != mean.device:
            self.bind()  # the model was converted or moved
        if self.start == self.stop:
            return
        if mean.is_sparse and not self.is_whole:
            mean = mean.to_dense().reshape(-1)[self.start : self.stop]
        elif self.is_whole and not mean.is_sparse:
            mean = mean.view(self.parameter.shape)
        if (earlier := self.tensor.grad) is not None:
            mean = earlier + mean if mean.is_sparse else mean + earlier
        self.tensor.grad = mean.coalesce() if mean.is_sparse else mean


class Slices:
    """Puts slices in the place of an optimizer's parameters, and keeps their gradients and weights in step.

    One more tensor, the probe, stands among them for GradScaler to find. Its gradient is [overflow, factor]:
    the first is NaN on all ranks if any rank's slice is not finite, so that all skip the step together, and
    the second starts at 1 and so records by how much the gradients were scaled since.
    """

    def __init__(self, group: OptimizerGroup, split: str, unsliced: set[Tensor]) -> None:
        self._group, self._split, self._unsliced = group, split, unsliced
        self.by_group: list[list[Slice]] = []
        self.all: list[Slice] = []
        self._of: dict[int, Slice] = {}
        self._sums: list[Tensor] = []
        self.probe = torch.nn.Parameter(torch.zeros(2), requires_grad=False)

    def add_group(self, group: dict[str, Any]) -> None:
        parameters = group["params"]
        whole = [self._split == TENSORS or parameter in self._unsliced for parameter in parameters]
        position = self._group.communicator.position()
        slices = [
            Slice(parameter, counts, position)
            for parameter, counts in zip(parameters, deal(parameters, whole, self._group.size), strict=True)
        ]
        group["params"] = [slice_.tensor for slice_ in slices]
        if not self.by_group:
            group["params"].append(self.probe)
        if slices and not self.all:
            self.probe.data = self.probe.data.to(slices[0].tensor.device)
        self.by_group.append(slices)
        self.all += slices
        self._of.update((id(slice_.parameter), slice_) for slice_ in slices)

    def deal_again(self, groups: list[dict[str, Any]]) -> None:
        """For a new generation. All gradients are dropped."""
        for group, slices in zip(groups, self.by_group, strict=True):
            group["params"] = [slice_.parameter for slice_ in slices]
        if gloo.has_abandoned_calls():
            # Gloo cannot abort, so a lost peer's slice may still arrive. Let it land in the old memory.
            for slice_ in self.all:
                if slice_.parameter.is_cpu:
                    slice_.parameter.data = slice_.parameter.data.clone()
        self.by_group, self.all, self._of, self._sums, self.probe.grad = [], [], {}, [], None
        for group in groups:
            self.add_group(group)

    @contextmanager
    def showing(self, groups: list[dict[str, Any]], attribute: str) -> Iterator[None]:
        """Makes the groups list each slice's "parameter", or its "tensor", and not the probe."""
        shown = [group["params"] for group in groups]
        try:
            for group, slices in zip(groups, self.by_group, strict=True):
                group["params"] = [getattr(slice_, attribute) for slice_ in slices]
            yield
        finally:
            for group, tensors in zip(groups, shown, strict=True):
                group["params"] = tensors

    def counts_of(self, parameters: Sequence[Tensor]) -> list[Sequence[int]]:
        return [self._of[id(parameter)].counts for parameter in parameters]

    def holding(self, parameters: Sequence[Tensor]) -> list[int]:
        return [index for index, parameter in enumerate(parameters) if self._of[id(parameter)].is_pending]

    def keep_only(self, parameters: Sequence[Tensor], kept: Sequence[int] | None) -> None:
        self.clear(parameter for index, parameter in enumerate(parameters) if index not in (kept or ()))

    def flags(self) -> list[tuple[bool, bool]]:
        """What decides which slices a step updates, and so which of them the ranks then exchange."""
        return [(slice_.is_pending, slice_.had_gradient) for slice_ in self.all]

    def follow_flags(self, flags: Sequence[Sequence[bool]]) -> None:
        """For a joined rank, which has missed the others' `zero_grad`."""
        for slice_, (is_pending, had_gradient) in zip(self.all, flags, strict=True):
            if not is_pending:
                slice_.tensor.grad = None
            slice_.is_pending, slice_.had_gradient = is_pending, had_gradient

    def accumulate(
        self,
        parameters: Sequence[Tensor],
        means: Sequence[Tensor | None],
        stores: list[Tensor],
        earlier: float,
    ) -> None:
        """`earlier` is a factor for what the slices already hold."""
        for parameter, mean in zip(parameters, means, strict=True):
            if earlier != 1 and (held := self._of[id(parameter)].tensor.grad) is not None:
                held.mul_(earlier)
            if mean is not None:
                self._of[id(parameter)].add_gradient(mean)
        for store in stores:
            real = torch.view_as_real(store) if store.is_complex() else store
            self._sums.append(real.sum(dtype=torch.promote_types(real.dtype, torch.float32)))

    def clear(self, parameters: Iterable[Tensor], *, set_to_none: bool = True) -> None:
        for parameter in parameters:
            slice_ = self._of[id(parameter)]
            slice_.tensor.grad, slice_.is_pending = None, False
            slice_.had_gradient &= not set_to_none
        if self.probe.grad is not None and not any(slice_.is_pending for slice_ in self.all):
            self.probe.grad = None

    def gradients(self) -> list[Tensor]:
        return [slice_.tensor.grad for slice_ in self.all if slice_.tensor.grad is not None]

    def scale(self, factor: Tensor | float) -> None:
        for gradient in (*self.gradients(), self.probe.grad):
            if gradient is not None:
                gradient.mul_(factor.to(gradient.device) if isinstance(factor, Tensor) else factor)

    def factor(self) -> float:
        return 1.0 if self.probe.grad is None else float(self.probe.grad[1])

    def follow_scaling(self, factor: float) -> None:
        """Scales a joined rank's slices as the others' were, by GradScaler or by clipping."""
        if (own := self.factor()) not in (factor, 0):
            self.scale(factor / own)

    def norm_operation(self, norm_type: float) -> Operation:
        """Its result is the norm of the whole gradient."""
        is_double = any(slice_.tensor.dtype.to_real() is torch.float64 for slice_ in self.all)
        dtype, device = torch.float64 if is_double else torch.float32, self.probe.device

        def run(transport: Transport, match: Match) -> Tensor:
            if transport.index in match.absent:
                self.follow_scaling(next(note for note in match.notes if note is not None))
            values = [own for own in map(stored_values, self.gradients()) if own.numel()]
            norms = torch.zeros(transport.size, dtype=dtype, device=device)
            norms[transport.index] = torch.nn.utils.get_total_norm(values, norm_type)
            transport.allgather(norms, [1] * transport.size)
            return torch.linalg.vector_norm(norms, norm_type)

        note = self.factor() if self._group.is_joining else None
        return self._group.operation("norm", run, {"type": norm_type}, note=note, device=device)

    def overflow_operation(self) -> Operation:
        if self.probe.grad is None:
            if self.all and self.probe.device != (device := self.all[0].parameter.device):
                self.probe.data = self.probe.data.to(device)
            self.probe.grad = torch.arange(2.0, dtype=self.probe.dtype, device=self.probe.device)
        flag = self.probe.grad[:1]
        while self._sums:
            flag.add_(self._sums.pop().to(flag.device), alpha=0)  # adds nothing, unless the sum is not finite

        def run(transport: Transport, match: Match) -> None:
            if None in match.notes:  # from a GPU, which would have to be waited for, or a joined rank
                transport.allreduce(flag, flag, "sum")
            elif any(match.notes):
                flag.fill_(torch.nan)

        note = bool(flag) if flag.is_cpu else None
        return self._group.operation("overflow", run, note=note, device=flag.device)

    def prepare_step(self) -> None:
        self.probe.grad = None
        for slice_ in self.all:
            if slice_.had_gradient and not slice_.is_pending:
                slice_.add_gradient(slice_.parameter.new_zeros(slice_.stop - slice_.start))
            if slice_.is_pending:
                slice_.bind()

    def weights_operations(self) -> list[Operation]:
        """Give every rank the updated slices of all others. One for each device that has any."""
        by_device: dict[torch.device, list[Slice]] = {}
        for slice_ in self.all:
            if slice_.is_pending:
                by_device.setdefault(slice_.flat.device, []).append(slice_)

        return [self._weights_operation(part, slices) for part, slices in enumerate(by_device.values())]

    def consume_gradients(self) -> None:
        self.clear((slice_.parameter for slice_ in self.all), set_to_none=False)

    def _weights_operation(self, part: int, slices: list[Slice]) -> Operation:
        details, device = {"part": part, "tensors": len(slices)}, slices[0].flat.device
        return self._group.operation(
            "weights", lambda transport, _: _gather(transport, slices), details, device=device
        )


def _gather(transport: Transport, slices: Sequence[Slice]) -> None:
    small: dict[int, Slice] = {}
    for slice_ in slices:
        if slice_.flat.nbytes < transport.pack_below_bytes:
            small[id(slice_.flat)] = slice_
        else:
            transport.start_allgather(slice_.flat, slice_.counts)
    for pack in plan_buckets([slice_.flat for slice_ in small.values()], _PACK_BYTES):
        members = [small[id(flat)] for flat in pack]
        runs, totals = by_owner([slice_.runs for slice_ in members], [slice_.counts for slice_ in members])
        packed = torch.cat(runs)
        transport.start_allgather(packed, totals)
        transport.then(partial(torch.split_with_sizes_copy, packed, [run.numel() for run in runs], out=runs))
    transport.finish()
    for slice_ in slices:
        slice_.write_back()
