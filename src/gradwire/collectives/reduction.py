"""What an allreduce does once the ranks have paired it. Every dense tensor goes through `reduce_flat`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradwire.collectives.adasum import adasum
from gradwire.collectives.sparse import gather_entries, gather_rows, sparse_tensor
from gradwire.collectives.tensors import flat_view, flatten, is_flattenable, overwrite, unflatten
from gradwire.collectives.transports.arithmetic import mean_by_sum
from gradwire.collectives.transports.base import Transport
from gradwire.runtime import torch_compat


class Reduction(NamedTuple):
    """Multiply by `prescale`, reduce by `op`, multiply by `postscale`.

    Integers are scaled in float64 and truncated toward zero. Adasum first averages each run of
    `adasum_run_length` neighbouring ranks.
    """

    op: str
    prescale: float = 1.0
    postscale: float = 1.0
    adasum_run_length: int = 1

    def summand(self, tensor: Tensor) -> Tensor:
        """A prescaled copy. Integers are widened for a mean, whose sum alone might overflow."""
        scaled = _times(tensor, self.prescale, tensor.dtype)
        return scaled.long() if self.op == "mean" and _is_whole(tensor) else scaled

    def from_sum(self, total: Tensor, size: int, dtype: torch.dtype) -> Tensor:
        """The result of a sum or a mean, from the total of `size` summands."""
        factor = self.postscale / size if self.op == "mean" else self.postscale
        return total.to(dtype) if factor == 1 else _times(total, factor, dtype)


def reduce_flat(transport: Transport, source: Tensor, out: Tensor, how: Reduction, absent: int = 0) -> None:
    """`out` may be `source`. A mean leaves out `absent` ranks, which have joined and send zeros.

    Like `Transport.start_allreduce`, it may return before the result is there.
    """
    op, prescale, postscale, run_length = how
    if op == "mean" and (prescale != 1 or postscale != 1):
        total = how.summand(source)
        transport.allreduce(total, total, "sum")
        out.copy_(how.from_sum(total, transport.size - absent, out.dtype))
        return
    if prescale != 1:
        source = out.copy_(_times(source, prescale, source.dtype))
    if op == "adasum":
        adasum(transport, source, out, run_length)
    elif absent and op == "mean":
        mean_by_sum(transport, source, out, transport.size - absent)
    else:
        transport.start_allreduce(source, out, op)
    if postscale != 1:
        transport.then(lambda: out.copy_(_times(out, postscale, out.dtype)))


def reduce_one(transport: Transport, tensor: Tensor, how: Reduction, in_place: bool) -> Tensor:
    """`reduce_flat` for any shape and layout."""
    direct = in_place and is_flattenable(tensor)
    source = flat_view(tensor) if direct else flatten(tensor)
    out = source if direct else torch.empty_like(source)
    reduce_flat(transport, source, out, how)
    if direct:
        return tensor
    transport.finish()
    return unflatten(tensor, out, in_place)


def reduce_each(
    transport: Transport,
    tensors: Sequence[Tensor],
    how: Reduction,
    in_place: bool,
    sparse_dims: Mapping[int, int],
) -> list[Tensor]:
    """Small tensors of one dtype share a trip. Those with an index in `sparse_dims` travel sparse."""
    results = list(tensors)
    pack_below_bytes = 0 if how.op == "adasum" else transport.pack_below_bytes
    packs: dict[torch.dtype, list[int]] = {}
    for index, tensor in enumerate(tensors):
        if index in sparse_dims:
            total = _reduce_sparse(transport, tensor, sparse_dims[index], how)
            results[index] = overwrite(tensor, total) if in_place and tensor.is_sparse else total
        elif tensor.numel() * tensor.itemsize < pack_below_bytes:
            packs.setdefault(tensor.dtype, []).append(index)
        else:
            results[index] = reduce_one(transport, tensor, how, in_place)
    for indices in packs.values():
        reduced = _reduce_packed(transport, [tensors[index] for index in indices], how, in_place)
        for index, result in zip(indices, reduced, strict=True):
            results[index] = result
    return results


def _reduce_packed(
    transport: Transport, tensors: list[Tensor], how: Reduction, in_place: bool
) -> list[Tensor]:
    sources = [flatten(tensor) for tensor in tensors]
    packed = torch.cat(sources)
    reduce_flat(transport, packed, packed, how)
    parts = packed.split_with_sizes([source.numel() for source in sources])
    if in_place and all(map(is_flattenable, tensors)):
        transport.then(lambda: torch_compat.copy_each(sources, parts))
        return tensors
    transport.finish()
    # Copies, because a view would keep the whole pack alive, and be saved with it.
    return [unflatten(tensor, part.clone(), in_place) for tensor, part in zip(tensors, parts, strict=True)]


def _reduce_sparse(transport: Transport, tensor: Tensor, sparse_dim: int, how: Reduction) -> Tensor:
    own = tensor.detach()
    if not (own.is_sparse and own.sparse_dim() == sparse_dim):
        own = own.to_dense().to_sparse(sparse_dim)
    count = torch.tensor([torch_compat.sparse_count(own)], device=own.device)
    indices, values = gather_entries(
        transport, own, gather_rows(transport, count, [1] * transport.size).tolist()
    )
    if how.prescale != 1:
        values = _times(values, how.prescale, own.dtype)
    return sparse_tensor(indices, how.from_sum(values, transport.size, own.dtype), own.shape)


def _times(tensor: Tensor, factor: float, dtype: torch.dtype) -> Tensor:
    """Always a new tensor."""
    if factor == 1:
        return tensor.to(dtype, copy=True)
    return ((tensor.double() if _is_whole(tensor) else tensor) * factor).to(dtype)


def _is_whole(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())
