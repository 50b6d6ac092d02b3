"""Builds the operation behind each tensor collective. Arguments are checked here, before anything is sent."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradwire.collectives import tensors
from gradwire.collectives.adasum import adasum
from gradwire.collectives.group import Communicator
from gradwire.collectives.operation import Match, Operation
from gradwire.collectives.sparse import empty_sparse, gather_rows, sum_sparse
from gradwire.collectives.tensors import dtype_name, flatten, in_layout_of, is_flattenable, overwrite
from gradwire.collectives.transports import arithmetic
from gradwire.collectives.transports.base import Transport, even_counts
from gradwire.errors import UsageError


def allreduce(tensor: Tensor, op: str, name: str | None, *, in_place: bool) -> Operation:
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
        if op == "adasum":
            adasum(transport, source, out)
        elif match.absent and op == "mean":
            arithmetic.mean_by_sum(transport, source, out, transport.size - len(match.absent))
        else:
            transport.allreduce(source, out, op)
        if direct:
            return tensor
        result = in_layout_of(tensor, out.view(tensor.shape))
        return overwrite(tensor, result) if in_place else result

    return Operation(name, signature, run, device=device, joinable=True)


def _sparse_allreduce(
    tensor: Tensor, name: str | None, signature: dict[str, Any], in_place: bool
) -> Operation:
    signature["sparse_dim"] = tensor.sparse_dim()
    own = tensor.detach().coalesce()

    def run(transport: Transport, match: Match) -> Tensor:
        total = sum_sparse(transport, own, [entries or 0 for entries in match.notes])
        if signature["op"] == "mean":
            arithmetic.divide_(total._values(), transport.size - len(match.absent))
        return overwrite(tensor, total) if in_place else total

    return Operation(name, signature, run, note=own._nnz(), device=tensor.device, joinable=True)


def stand_in_for_allreduce(name: str | None, signature: Mapping[str, Any], device: torch.device) -> Operation:
    """What a joined rank runs so that the others' allreduce is as if it were not there."""
    shape, dtype, op = signature["shape"], getattr(torch, signature["dtype"]), signature["op"]
    device = device if signature["device"] == device.type else torch.device(signature["device"])
    if "sparse_dim" in signature:
        return allreduce(
            empty_sparse(shape, signature["sparse_dim"], dtype, device), op, name, in_place=False
        )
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
        result = in_layout_of(tensor, out.view(tensor.shape))
        return overwrite(tensor, result) if in_place else result

    return Operation(name, signature, run, device=device)


def alltoall(
    tensor: Tensor, splits: Sequence[int] | Tensor | None, name: str | None, group: Communicator
) -> Operation:
    """Its result is the received tensor, the rows that came from each rank, and those that went to each."""
    signature, device = _describe("alltoall", tensor, name)
    rows, row_shape = _rows("alltoall", tensor)
    signature["shape"] = ("any", *row_shape)
    sent = _checked_splits(splits, rows, group.size)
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


def _rows(kind: str, tensor: Tensor) -> tuple[int, tuple[int, ...]]:
    if tensor.dim() == 0:
        raise UsageError(f"{kind} cuts the first dimension, which a 0-d tensor lacks: use tensor.reshape(1)")
    return tensor.shape[0], tuple(tensor.shape[1:])


def _checked_splits(splits: Sequence[int] | Tensor | None, rows: int, size: int) -> tuple[int, ...]:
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
