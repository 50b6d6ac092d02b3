"""Collectives of several tensors at once, and reductions with scale factors.

Each function builds one operation, so a list costs one round of matching. Its result is a list in the order
of the inputs. Small dense tensors of one dtype also share their trip through the transport.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwire.collectives import operations, tensors
from gradwire.collectives.adasum import adasum
from gradwire.collectives.operation import Match, Operation
from gradwire.collectives.sparse import gather_rows
from gradwire.collectives.tensors import dtype_name, flatten, in_layout_of, is_flattenable, overwrite
from gradwire.collectives.transports import arithmetic
from gradwire.collectives.transports.base import Transport
from gradwire.errors import UsageError


class Reduction(NamedTuple):
    """Multiply by `prescale`, reduce by `op`, multiply by `postscale`.

    Integers are scaled in float64 and truncated toward zero. Adasum first averages each run of
    `adasum_run_length` neighbouring ranks.
    """

    op: str
    prescale: float = 1.0
    postscale: float = 1.0
    adasum_run_length: int = 1


def allreduce(inputs: Sequence[Tensor], how: Reduction, name: str | None, *, in_place: bool) -> Operation:
    """Ranks that have joined count as zeros, also in a mean: see `stand_in`.

    A sum or mean is sparse, and not coalesced, if any rank's tensor is. A dense tensor is then left as it
    was, even `in_place`, so that a rank with no gradient for an embedding may pass plain zeros.
    """
    signature, device = _describe("allreduce", inputs, name)
    signature.update(_details(how))
    sparse_dims = []
    for index, tensor in enumerate(inputs):
        arithmetic.check_allreduce_op(how.op, tensor.dtype)
        if tensor.is_sparse and how.op in ("sum", "mean"):
            sparse_dims.append((index, tensor.sparse_dim()))
        elif in_place and not is_flattenable(tensor):
            tensors.check_writable(tensor, "allreduce_")

    def run(transport: Transport, match: Match) -> list[Tensor]:
        if len(inputs) == 1 and not any(match.notes):
            return [_reduce_single(transport, inputs[0], how, in_place)]
        results = list(inputs)
        sparse = dict(pair for pairs in match.notes if pairs for pair in pairs)
        for index, sparse_dim in sparse.items():
            total = _gather_sparse(transport, inputs[index], sparse_dim, how)
            results[index] = (
                overwrite(inputs[index], total) if in_place and inputs[index].is_sparse else total
            )
        pack_below_bytes = 0 if how.op == "adasum" else transport.pack_below_bytes
        packs: dict[torch.dtype, list[int]] = {}
        for index, tensor in enumerate(inputs):
            if index in sparse:
                continue
            if tensor.numel() * tensor.itemsize < pack_below_bytes:
                packs.setdefault(tensor.dtype, []).append(index)
            else:
                results[index] = _reduce_single(transport, tensor, how, in_place)
        for indices in packs.values():
            reduced = _reduce_packed(transport, [inputs[index] for index in indices], how, in_place)
            for index, result in zip(indices, reduced, strict=True):
                results[index] = result
        return results

    return Operation(name, signature, run, note=sparse_dims or None, device=device, joinable=True)


def stand_in(name: str | None, signature: Mapping[str, Any], device: torch.device) -> Operation:
    """What a joined rank runs in place of the others' `allreduce`."""
    device = device if signature["device"] == device.type else torch.device(signature["device"])
    zeros = [
        torch.zeros(shape, dtype=getattr(torch, dtype), device=device)
        for dtype, shape in signature["tensors"]
    ]
    how = Reduction(**{field: signature[field] for field in Reduction._fields if field in signature})
    return allreduce(zeros, how, name, in_place=True)


def allgather(inputs: Sequence[Tensor], name: str | None) -> Operation:
    """Each of its results is a gathered tensor and each rank's number of rows."""
    _describe("allgather", inputs, name)
    return _in_turn([operations.allgather(tensor, name) for tensor in inputs])


def reducescatter(inputs: Sequence[Tensor], how: Reduction, name: str | None) -> Operation:
    """For a sum or a mean."""
    _describe("reducescatter", inputs, name)
    return _in_turn([_scaled_reducescatter(tensor, how, name) for tensor in inputs])


def _describe(
    kind: str, inputs: Sequence[Tensor], name: str | None
) -> tuple[dict[str, Any], torch.device | None]:
    operations.check_name(name)
    if not inputs:
        raise UsageError(f"a grouped {kind} needs at least one tensor")
    device = None
    layout: list[tuple[str, torch.Size]] = []
    for tensor in inputs:
        tensors.check_tensor(tensor, kind)
        own_device = None if tensor.is_cpu else tensor.device
        if layout and own_device != device:
            raise UsageError(f"a grouped {kind} takes tensors on one device: make a call for each device")
        device = own_device
        layout.append((dtype_name(tensor.dtype), tensor.shape))
    return {"kind": kind, "tensors": layout, "device": "cpu" if device is None else device.type}, device


@lru_cache(maxsize=64)
def _details(how: Reduction) -> dict[str, Any]:
    """For a signature. Defaults are left out, since a small tensor costs little more than its header."""
    return {key: value for key, value in how._asdict().items() if value != how._field_defaults.get(key)}


def _in_turn(parts: Sequence[Operation]) -> Operation:
    def run(transport: Transport, match: Match) -> list[Any]:
        return [
            part.run(transport, Match([notes[index] for notes in match.notes], ()))
            for index, part in enumerate(parts)
        ]

    first = parts[0]
    signature = {"kind": first.signature["kind"], "tensors": [part.signature for part in parts]}
    return Operation(first.name, signature, run, note=[part.note for part in parts], device=first.device)


def _scaled_reducescatter(tensor: Tensor, how: Reduction, name: str | None) -> Operation:
    if how.prescale == how.postscale == 1:
        return operations.reducescatter(tensor, how.op, name)
    arithmetic.check_op(how.op, tensor.dtype)
    operation = operations.reducescatter(_summand(tensor.detach(), how), "sum", name)
    scatter = operation.run
    operation.run = lambda transport, match: _rescaled(
        scatter(transport, match), how, transport.size, tensor.dtype
    )
    operation.signature = {**operation.signature, **_details(how), "dtype": dtype_name(tensor.dtype)}
    return operation


def _reduce_single(transport: Transport, tensor: Tensor, how: Reduction, in_place: bool) -> Tensor:
    if in_place and is_flattenable(tensor):
        source = tensors.flat_view(tensor)
        _reduce(transport, source, source, how)
        return tensor
    source = flatten(tensor)
    out = torch.empty_like(source)
    _reduce(transport, source, out, how)
    result = in_layout_of(tensor, out.view(tensor.shape))
    return overwrite(tensor, result) if in_place else result


def _reduce_packed(
    transport: Transport, inputs: Sequence[Tensor], how: Reduction, in_place: bool
) -> Sequence[Tensor]:
    sources = [flatten(tensor) for tensor in inputs]
    packed = torch.cat(sources)
    _reduce(transport, packed, packed, how)
    lengths = [source.numel() for source in sources]
    if in_place and all(map(is_flattenable, inputs)):
        torch._foreach_copy_(sources, packed.split_with_sizes(lengths))
        return inputs
    # Copies, because a view would keep the whole pack alive, and be saved with it.
    pairs = zip(inputs, map(torch.clone, packed.split_with_sizes(lengths)), strict=True)
    results = [in_layout_of(tensor, part.view(tensor.shape)) for tensor, part in pairs]
    return list(map(overwrite, inputs, results)) if in_place else results


def _reduce(transport: Transport, source: Tensor, out: Tensor, how: Reduction) -> None:
    op, prescale, postscale, run_length = how
    if op == "mean" and (prescale != 1 or postscale != 1):
        total = _summand(source, how)
        transport.allreduce(total, total, "sum")
        out.copy_(_rescaled(total, how, transport.size, out.dtype))
        return
    if prescale != 1:
        source = out.copy_(_times(source, prescale, source.dtype))
    if op == "adasum":
        adasum(transport, source, out, run_length)
    else:
        transport.allreduce(source, out, op)
    if postscale != 1:
        out.copy_(_times(out, postscale, out.dtype))


def _gather_sparse(transport: Transport, tensor: Tensor, sparse_dim: int, how: Reduction) -> Tensor:
    own = tensor.detach()
    if not (own.is_sparse and own.sparse_dim() == sparse_dim):
        own = own.to_dense().to_sparse(sparse_dim)
    count = torch.tensor([own._nnz()], device=own.device)
    counts = gather_rows(transport, count, [1] * transport.size).tolist()
    indices = gather_rows(transport, own._indices().t(), counts).t()
    values = gather_rows(transport, _times(own._values(), how.prescale, own.dtype), counts)
    values = _rescaled(values, how, transport.size, own.dtype)
    return torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=False)


def _summand(tensor: Tensor, how: Reduction) -> Tensor:
    """A prescaled copy. Integers are widened for a mean, whose sum alone might overflow."""
    scaled = _times(tensor, how.prescale, tensor.dtype)
    return scaled.long() if how.op == "mean" and _is_whole(tensor) else scaled


def _rescaled(total: Tensor, how: Reduction, size: int, dtype: torch.dtype) -> Tensor:
    factor = how.postscale / size if how.op == "mean" else how.postscale
    return total.to(dtype) if factor == 1 else _times(total, factor, dtype)


def _times(tensor: Tensor, factor: float, dtype: torch.dtype) -> Tensor:
    """Always a new tensor."""
    if factor == 1:
        return tensor.to(dtype, copy=True)
    return ((tensor.double() if _is_whole(tensor) else tensor) * factor).to(dtype)


def _is_whole(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())
