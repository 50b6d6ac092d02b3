"""Groups parameters into buckets, and averages one bucket's gradients over a transport."""

from collections.abc import Container, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwire.collectives import Communicator, Transport
from gradwire.collectives.sparse import empty_sparse, sum_sparse
from gradwire.runtime.torch_compat import flatten, shares_storage, sparse_count, sparse_values, unflatten

# The first bucket is small, so that the transfer starts early in backward.
_FIRST_BUCKET_BYTES = 1 << 20
_CPU_BUCKET_BYTES = 8 << 20
_GPU_BUCKET_BYTES = 25 << 20
_DENSE = "dense"

# What a rank holds for one parameter: None, _DENSE, or a sparse tensor's (entries, sparse dimensions).
Form = Any
Gradients = Sequence[Tensor | None]


def plan_buckets(parameters: Sequence[Tensor], bucket_bytes: int | None) -> list[list[Tensor]]:
    """Buckets of one dtype and device, in reverse order: roughly that in which backward fills them."""
    buckets: list[list[Tensor]] = []
    filling: dict[tuple[torch.dtype, torch.device], tuple[list[Tensor], int]] = {}
    for parameter in reversed(parameters):
        key = (parameter.dtype, parameter.device)
        bucket, nbytes = filling.pop(key, ([], 0))
        bucket.append(parameter)
        nbytes += parameter.nbytes
        default = _CPU_BUCKET_BYTES if parameter.is_cpu else _GPU_BUCKET_BYTES
        if nbytes >= (bucket_bytes or (default if buckets else _FIRST_BUCKET_BYTES)):
            buckets.append(bucket)
        else:
            filling[key] = (bucket, nbytes)
    return buckets + [bucket for bucket, _ in filling.values()]


def overlap_pays(group: Communicator, gradient: Tensor) -> bool:
    """Whether to reduce in the background. Shared memory is moved by the very cores that run backward."""
    engine = group.engine
    return engine is not None and not (gradient.is_cpu and engine.competes_for_cores)


def by_owner(
    cut: Sequence[Sequence[Tensor]], counts: Sequence[Sequence[int]]
) -> tuple[list[Tensor], list[int]]:
    """The runs of several tensors in the order of a pack, rank by rank, and each rank's total."""
    runs = [run for of_rank in zip(*cut, strict=True) for run in of_rank]
    return runs, [sum(of_rank) for of_rank in zip(*counts, strict=True)]


def zero_gradient(parameter: Tensor, sparse_dim: int | None) -> Tensor:
    if sparse_dim is None:
        return torch.zeros_like(parameter)
    return empty_sparse(parameter.shape, sparse_dim, parameter.dtype, parameter.device)


def stored_values(gradient: Tensor) -> Tensor:
    """The dense tensor that holds a gradient's numbers, not a copy."""
    return sparse_values(gradient) if gradient.is_sparse else gradient


def scaled(gradient: Tensor, factor: float) -> Tensor:
    """A new tensor, with the same entries if it is sparse. Zero times anything is zero, even times NaN."""
    if factor and not gradient.is_sparse:
        return gradient.detach() * factor
    result = gradient.detach().clone()
    if factor:
        stored_values(result).mul_(factor)
    else:
        stored_values(result).zero_()
    return result


def forms_of(gradients: Gradients) -> list[Form] | None:
    """What to tell the other ranks about our gradients. None stands for the usual case: all dense."""
    forms = [
        g if g is None else (sparse_count(g), g.sparse_dim()) if g.is_sparse else _DENSE for g in gradients
    ]
    return None if forms.count(_DENSE) == len(forms) else forms


def in_use(gradients: Gradients) -> set[int]:
    """The addresses of those whose memory the rest of backward may read: autograd hands out views.

    Ask at the launch. Later, another user of the memory may be gone while its kernels are still queued.
    """
    return {g.data_ptr() for g in gradients if g is not None and not g.is_sparse and shares_storage(g)}


class Averaging(NamedTuple):
    """One bucket's reduction. A parameter for which no rank has a gradient gets none, as in one process.

    The lists that it gives are filled as the transport finishes.
    """

    transport: Transport
    parameters: Sequence[Tensor]
    gradients: Gradients
    forms: Sequence[Sequence[Form] | None]  # by rank
    contributors: int  # what the sum is divided by
    wire_dtype: torch.dtype | None
    used: Container[int] = ()  # from `in_use`

    def whole(self) -> list[Tensor | None]:
        """The mean gradients. Large ones that nothing else refers to are overwritten."""
        means, large, small = self._sort()

        def arrive(index: int, gradient: Tensor, out: Tensor, may_overwrite: bool) -> None:
            if out.dtype is not gradient.dtype and gradient.is_contiguous() and may_overwrite:
                out = gradient.view(-1).copy_(out)  # memory that is already mapped
            in_place = out.data_ptr() == gradient.data_ptr()
            mean = self._incoming(out, gradient.dtype)
            means[index] = gradient if in_place else mean.view(gradient.shape)

        def unpack(out: Tensor) -> None:
            unpacked = unflatten(self._incoming(out, packed[0].dtype), packed)
            for index, mean in zip(small, unpacked, strict=True):
                means[index] = mean

        for index, gradient in large.items():
            may_overwrite = self._may_overwrite(gradient)
            source, exclusive = self._outgoing(gradient)
            out = source if exclusive else torch.empty_like(source)
            self.transport.start_allreduce(source, out, "mean")
            self.transport.then(partial(arrive, index, gradient, out, may_overwrite))
        if packed := list(small.values()):
            source = self._on_wire(flatten(packed))
            out = source if len(packed) > 1 else torch.empty_like(source)  # one tensor is not copied
            self.transport.start_allreduce(source, out, "mean")
            self.transport.then(partial(unpack, out))
        return means

    def sliced(self, counts: Sequence[Sequence[int]]) -> tuple[list[Tensor | None], list[Tensor]]:
        """This rank's flat run of each mean gradient, where parameter i is cut by `counts[i]`.

        Sparse means stay whole. Also gives tensors that together hold all those values.
        """
        (means, large, small), own = self._sort(), self.transport.index
        stores = [stored_values(mean) for mean in means if mean is not None]

        def arrive(gradients: dict[int, Tensor], out: Tensor) -> None:
            stores.append(out := self._incoming(out, next(iter(gradients.values())).dtype))
            runs = out.split_with_sizes([counts[index][own] for index in gradients])
            for index, run in zip(gradients, runs, strict=True):
                means[index] = run

        for index, gradient in large.items():
            source, exclusive = self._outgoing(gradient)
            out = source.split_with_sizes(counts[index])[own]
            out = out if exclusive else torch.empty_like(out)
            self.transport.start_reducescatter(source, counts[index], out, "mean")
            self.transport.then(partial(arrive, {index: gradient}, out))
        if small:
            cut = [gradient.reshape(-1).split_with_sizes(counts[index]) for index, gradient in small.items()]
            runs, totals = by_owner(cut, [counts[index] for index in small])
            source = self._on_wire(torch.cat(runs))
            out = source.new_empty(totals[own])
            self.transport.start_reducescatter(source, totals, out, "mean")
            self.transport.then(partial(arrive, small, out))
        return means, stores

    def _sort(self) -> tuple[list[Tensor | None], dict[int, Tensor], dict[int, Tensor]]:
        """The means so far, and by index our dense gradients that travel alone, and those that are packed."""
        means: list[Tensor | None] = [None] * len(self.parameters)
        large: dict[int, Tensor] = {}
        small: dict[int, Tensor] = {}
        limit = self.transport.pack_below_bytes
        for index, gradient in self._average_sparse(means) if any(self.forms) else enumerate(self.gradients):
            assert gradient is not None
            (small if gradient.nbytes < limit else large)[index] = gradient
        return means, large, small

    def _average_sparse(self, means: list[Tensor | None]) -> Iterator[tuple[int, Tensor]]:
        """Averages what is sparse on all ranks that have it, and gives our dense part of everything else."""
        for index, (parameter, gradient) in enumerate(zip(self.parameters, self.gradients, strict=True)):
            forms: list[Form] = [_DENSE if theirs is None else theirs[index] for theirs in self.forms]
            if _DENSE in forms or len(sparse_dims := {form[1] for form in forms if form}) > 1:
                yield index, parameter.new_zeros(parameter.shape) if gradient is None else gradient.to_dense()
            elif sparse_dims:
                if gradient is None:
                    gradient = zero_gradient(parameter, sparse_dims.pop())
                entries = [form[0] if form else 0 for form in forms]
                mean = means[index] = sum_sparse(self.transport, gradient, entries)
                stored_values(mean).div_(self.contributors)

    def _outgoing(self, gradient: Tensor) -> tuple[Tensor, bool]:
        """The flat tensor to send, and whether it may be overwritten."""
        unshared = self._may_overwrite(gradient)
        source = self._on_wire(gradient.contiguous().view(-1))
        return source, unshared or source.data_ptr() != gradient.data_ptr()

    def _may_overwrite(self, gradient: Tensor) -> bool:
        return gradient.data_ptr() not in self.used and not shares_storage(gradient)

    def _on_wire(self, flat: Tensor) -> Tensor:
        return flat if self.wire_dtype is None or not flat.is_floating_point() else flat.to(self.wire_dtype)

    def _incoming(self, mean: Tensor, dtype: torch.dtype) -> Tensor:
        """Undoes the compression, and discounts the zeros of ranks that have joined."""
        if mean.dtype is not dtype:
            mean = mean.to(dtype)
        size = self.transport.size
        return mean if self.contributors == size else mean.mul_(size / self.contributors)
