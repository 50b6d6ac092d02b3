"""Builds the operation behind each tensor collective. Arguments are checked here, before anything is sent."""

import math
import operator
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from gradwire.collectives import tensors
from gradwire.collectives.group import Communicator
from gradwire.collectives.header import Match
from gradwire.collectives.operation import Operation
from gradwire.collectives.reduction import Reduction, reduce_each, reduce_flat, reduce_one
from gradwire.collectives.sparse import empty_sparse, gather_rows, sum_sparse
from gradwire.collectives.tensors import (
    dtype_name,
    flatten,
    in_layout_of,
    is_flattenable,
    overwrite,
    unflatten,
)
from gradwire.collectives.transports import arithmetic
from gradwire.collectives.transports.base import Transport, even_counts
from gradwire.errors import UsageError
from gradwire.runtime.torch_compat import sparse_count, sparse_values

_UNSCALED = {op: Reduction(op) for op in (*arithmetic.OPS, *arithmetic.BITWISE_OPS, "adasum")}


def allreduce(tensor: Tensor, op: str, name: str | None, *, in_place: bool) -> Operation:
    """Ranks that have joined are left out, also of a mean. A sparse sum or mean is coalesced."""
    signature, device = _describe("allreduce", tensor, name)
    signature["op"] = op
    arithmetic.check_allreduce_op(op, tensor.dtype)
    if tensor.is_sparse and op in ("sum", "mean"):
        return _sparse_allreduce(tensor, name, signature, in_place)
    direct = in_place and is_flattenable(tensor)
    if in_place and not direct:
        tensors.check_writable(tensor, "allreduce_")
    source = tensors.flat_view(tensor) if direct else flatten(tensor)

    def run(transport: Transport, match: Match) -> Tensor:
        out = source if direct else torch.empty_like(source)
        reduce_flat(transport, source, out, _UNSCALED[op], len(match.absent))
        if direct:
            return tensor
        transport.finish()
        return unflatten(tensor, out, in_place)

    return Operation(name, signature, run, device=device, joinable=True)


def _sparse_allreduce(
    tensor: Tensor, name: str | None, signature: dict[str, Any], in_place: bool
) -> Operation:
    signature["sparse_dim"] = tensor.sparse_dim()
    own = tensor.detach().coalesce()

    def run(transport: Transport, match: Match) -> Tensor:
        total = sum_sparse(transport, own, [entries or 0 for entries in match.notes])
        if signature["op"] == "mean":
            arithmetic.divide_(sparse_values(total), transport.size - len(match.absent))
        return overwrite(tensor, total) if in_place else total

    return Operation(name, signature, run, note=sparse_count(own), device=tensor.device, joinable=True)


def grouped_allreduce(
    inputs: Sequence[Tensor], how: Reduction, name: str | None, *, in_place: bool
) -> Operation:
    """One round of pairing for a list of tensors on one device. Its result is a list too.

    Ranks that have joined count as zeros, also in a mean. A sum or mean is sparse, and not coalesced, if any
    rank's tensor is. A dense tensor is then left as it was, even `in_place`, so that a rank with no gradient
    for an embedding may pass plain zeros.
    """
    check_name(name)
    layout, sparse_dims, devices = [], [], set()
    for index, tensor in enumerate(inputs):
        tensors.check_tensor(tensor, "allreduce")
        arithmetic.check_allreduce_op(how.op, tensor.dtype)
        if tensor.is_sparse and how.op in ("sum", "mean"):
            sparse_dims.append((index, tensor.sparse_dim()))
        elif in_place and not is_flattenable(tensor):
            tensors.check_writable(tensor, "allreduce_")
        layout.append((dtype_name(tensor.dtype), tensor.shape))
        devices.add(None if tensor.is_cpu else tensor.device)
    device = _only_device(devices)

    def run(transport: Transport, match: Match) -> list[Tensor]:
        if len(inputs) == 1 and not any(match.notes):
            return [reduce_one(transport, inputs[0], how, in_place)]
        everyones = dict(pair for pairs in match.notes if pairs for pair in pairs)
        return reduce_each(transport, inputs, how, in_place, everyones)

    where = "cpu" if device is None else device.type
    signature = {"kind": "allreduce", "tensors": layout, "device": where, **_describe_reduction(how)}
    return Operation(name, signature, run, note=sparse_dims or None, device=device, joinable=True)


def stand_in_for_allreduce(name: str | None, signature: Mapping[str, Any], device: torch.device) -> Operation:
    """What a joined rank runs in place of the others' `allreduce` or `grouped_allreduce`."""
    device = device if signature["device"] == device.type else torch.device(signature["device"])
    if layout := signature.get("tensors"):
        zeros = [torch.zeros(shape, dtype=getattr(torch, dtype), device=device) for dtype, shape in layout]
        how = Reduction(**{field: signature[field] for field in Reduction._fields if field in signature})
        return grouped_allreduce(zeros, how, name, in_place=True)
    shape, dtype, op = signature["shape"], getattr(torch, signature["dtype"]), signature["op"]
    if "sparse_dim" in signature:
        nothing = empty_sparse(shape, signature["sparse_dim"], dtype, device)
        return allreduce(nothing, op, name, in_place=False)
    return allreduce(arithmetic.neutral(shape, dtype, op, device), op, name, in_place=True)


def allgather(tensor: Tensor, name: str | None) -> Operation:
    """Its result is the gathered tensor and each rank's number of rows."""
    signature, device = _describe("allgather", tensor, name)
    shape = tuple(tensor.shape) or (1,)
    signature["shape"] = ("any", *shape[1:])
    own = flatten(tensor).view(shape)

    def run(transport: Transport, match: Match) -> tuple[Tensor, Sequence[int]]:
        return in_layout_of(tensor, gather_rows(transport, own, match.notes)), match.notes

    return Operation(name, signature, run, note=shape[0], device=device)


def broadcast(
    tensor: Tensor, root: int, name: str | None, group: Communicator, *, in_place: bool
) -> Operation:
    signature, device = _describe("broadcast", tensor, name)
    origin = group.position(root)
    signature["root"] = group.ranks[origin]
    sends = origin == group.position()
    direct = in_place and is_flattenable(tensor)
    if in_place and not direct:
        tensors.check_writable(tensor, "broadcast_")
    source = flatten(tensor)

    def run(transport: Transport, match: Match) -> Tensor:
        out = source if direct else source.clone() if sends else torch.empty_like(source)
        transport.broadcast(out, origin)
        if in_place and sends:
            return tensor
        if direct:
            torch.autograd.graph.increment_version(tensor)  # transports write behind autograd's back
            return tensor
        return unflatten(tensor, out, in_place)

    return Operation(name, signature, run, device=device)


def alltoall(
    tensor: Tensor, splits: Sequence[int] | Tensor | None, name: str | None, group: Communicator
) -> Operation:
    """Its result is the received tensor, the rows that came from each rank, and those that went to each."""
    signature, device = _describe("alltoall", tensor, name)
    rows, row_shape = _rows("alltoall", tensor)
    signature["shape"] = ("any", *row_shape)
    sent = checked_splits(splits, rows, group.size)
    source, row_length = flatten(tensor), math.prod(row_shape)

    def run(transport: Transport, match: Match) -> tuple[Tensor, list[int], Sequence[int]]:
        received = [their_splits[transport.index] for their_splits in match.notes]
        out = source.new_empty((sum(received), *row_shape))
        counts = [[rows * row_length for rows in their_splits] for their_splits in match.notes]
        transport.alltoall(source, counts, out.view(-1))
        return in_layout_of(tensor, out), received, sent

    return Operation(name, signature, run, note=sent, device=device)


def reducescatter(
    tensor: Tensor, op: str, name: str | None, row_counts: Sequence[int] | None = None
) -> Operation:
    signature, device = _describe("reducescatter", tensor, name)
    signature["op"] = op
    arithmetic.check_op(op, tensor.dtype)
    rows, row_shape = _rows("reducescatter", tensor)
    source, row_length = flatten(tensor), math.prod(row_shape)

    def run(transport: Transport, match: Match) -> Tensor:
        shares = row_counts or even_counts(rows, transport.size)
        out = source.new_empty((shares[transport.index], *row_shape))
        transport.reducescatter(source, [share * row_length for share in shares], out.view(-1), op)
        return in_layout_of(tensor, out)

    return Operation(name, signature, run, device=device)


def scaled_reducescatter(tensor: Tensor, how: Reduction, name: str | None) -> Operation:
    """For a sum or a mean."""
    if how.prescale == how.postscale == 1:
        return reducescatter(tensor, how.op, name)
    tensors.check_tensor(tensor, "reducescatter")
    arithmetic.check_op(how.op, tensor.dtype)
    operation = reducescatter(how.summand(tensor.detach()), "sum", name)
    scatter = operation.run
    operation.run = lambda transport, match: how.from_sum(
        scatter(transport, match), transport.size, tensor.dtype
    )
    operation.signature = {
        **operation.signature,
        **_describe_reduction(how),
        "dtype": dtype_name(tensor.dtype),
    }
    return operation


def grouped(parts: Sequence[Operation]) -> Operation:
    """One round of pairing for operations of one kind, name and device. Its result is the list of theirs."""

    def run(transport: Transport, match: Match) -> list[Any]:
        return [
            part.run(transport, Match([notes[index] for notes in match.notes], ()))
            for index, part in enumerate(parts)
        ]

    device = _only_device({part.device for part in parts})
    signature = {"kind": parts[0].signature["kind"], "tensors": [part.signature for part in parts]}
    return Operation(parts[0].name, signature, run, note=[part.note for part in parts], device=device)


def barrier(name: str | None) -> Operation:
    """Pairing it is all that there is to do."""
    check_name(name)
    return Operation(name, {"kind": "barrier"}, lambda transport, match: None)


def check_name(name: str | None) -> None:
    if name is not None and not (isinstance(name, str) and len(name) <= 4096 and _is_text(name)):
        raise UsageError(f"name= takes text of at most 4096 characters, not {name!r:.100}")


def _is_text(name: str) -> bool:
    return name.isascii() or name.encode(errors="replace").decode() == name


def _describe(kind: str, tensor: Tensor, name: str | None) -> tuple[dict[str, Any], torch.device | None]:
    """The signature that all tensor collectives start from, and the device unless it is the CPU."""
    tensors.check_tensor(tensor, kind)
    if name is not None:
        check_name(name)
    device = None if tensor.is_cpu else tensor.device
    where = "cpu" if device is None else device.type
    return {"kind": kind, "dtype": dtype_name(tensor.dtype), "shape": tensor.shape, "device": where}, device


@lru_cache(maxsize=64)
def _describe_reduction(how: Reduction) -> dict[str, Any]:
    """Defaults are left out, since a small tensor costs little more than its header."""
    return {key: value for key, value in how._asdict().items() if value != how._field_defaults.get(key)}


def _only_device(devices: set[torch.device | None]) -> torch.device | None:
    if len(devices) != 1:
        raise UsageError(
            "a grouped call takes one or more tensors on one device: make a call for each device"
        )
    return devices.pop()


def _rows(kind: str, tensor: Tensor) -> tuple[int, tuple[int, ...]]:
    if tensor.dim() == 0:
        raise UsageError(f"{kind} cuts the first dimension, which a 0-d tensor lacks: use tensor.reshape(1)")
    return tensor.shape[0], tuple(tensor.shape[1:])


def checked_splits(splits: Sequence[int] | Tensor | None, rows: int, size: int) -> tuple[int, ...]:
    if splits is None:
        if rows % size:
            raise UsageError(f"alltoall cannot cut {rows} rows evenly among {size} ranks: pass splits")
        return (rows // size,) * size
    try:
        counts = tuple(map(operator.index, splits.tolist() if isinstance(splits, Tensor) else splits))
    except TypeError:
        counts = ()
    if len(counts) != size or min(counts) < 0 or sum(counts) != rows:
        raise UsageError(
            f"alltoall needs {size} whole splits, none negative, that add up to {rows}: got {splits}"
        )
    return counts
