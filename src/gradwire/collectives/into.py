"""Builds operations that write into tensors which the caller supplies, as those of MPI and torch do.

Lists go by position in the group. Whether what one rank sends fits the room that another has made is
checked after pairing, so that every rank gets the same `MismatchError` and nothing is written.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradwire.collectives import operations
from gradwire.collectives.group import Communicator
from gradwire.collectives.header import Match
from gradwire.collectives.operation import Misfit, Operation
from gradwire.collectives.tensors import (
    Form,
    check_writable,
    dtype_name,
    fits,
    flatten,
    form,
    name_form,
    overwrite,
    room_for,
    settle,
)
from gradwire.collectives.transports import arithmetic
from gradwire.collectives.transports.base import Transport, only
from gradwire.errors import UsageError

# By position: what a rank sends to each rank, and what it expects from each. None is nothing.
_Plan = tuple[Sequence[Form | None], Sequence[Form | None]]
_Run = Callable[[Transport, Match], None]
_Item = TypeVar("_Item")


def allgather(group: Communicator, out: Tensor, own: Tensor) -> Operation:
    """`out` takes all ranks' elements in order. `own` may be this rank's part of it."""
    source, room = flatten(own), room_for(out, "allgather")
    count = source.numel()

    def run(transport: Transport, match: Match) -> None:
        mine = room[transport.index * count : (transport.index + 1) * count]
        if mine.data_ptr() != source.data_ptr():
            mine.copy_(source)
        transport.allgather(room, [count] * transport.size)
        settle(out, room)

    return _in_shares(group, "allgather", run, whole=out, share=own)


def reducescatter(group: Communicator, out: Tensor, whole: Tensor, op: str) -> Operation:
    """`out` takes this rank's equal share of the reduced elements."""
    arithmetic.check_op(op, whole.dtype)
    source, room = flatten(whole), room_for(out, "reducescatter")

    def run(transport: Transport, match: Match) -> None:
        transport.reducescatter(source, [room.numel()] * transport.size, room, op)
        settle(out, room)

    return _in_shares(group, "reducescatter", run, whole=whole, share=out, op=op)


def allgather_each(group: Communicator, outs: Sequence[Tensor], own: Tensor) -> Operation:
    """Each rank's tensor goes into its own of `outs`. Their shapes may differ."""
    _require_one_each(group, "allgather", outs)
    for out in outs:
        check_writable(out, "allgather")
    source, counts = flatten(own), [out.numel() for out in outs]

    def run(transport: Transport, match: Match) -> None:
        room = source.new_empty(sum(counts))
        room.split(counts)[transport.index].copy_(source)
        transport.allgather(room, counts)
        _distribute(room, outs)

    return _planned(group, "allgather", run, ([form(own)] * group.size, list(map(form, outs))))


def reducescatter_each(group: Communicator, out: Tensor, parts: Sequence[Tensor], op: str) -> Operation:
    """Rank r gets the reduction of all ranks' r-th part. The parts' shapes may differ."""
    _require_one_each(group, "reducescatter", parts)
    arithmetic.check_op(op, out.dtype)
    source, room = torch.cat(list(map(flatten, parts))), room_for(out, "reducescatter")

    def run(transport: Transport, match: Match) -> None:
        transport.reducescatter(source, [part.numel() for part in parts], room, op)
        settle(out, room)

    return _planned(group, "reducescatter", run, (list(map(form, parts)), [form(out)] * group.size), op=op)


def reduce(group: Communicator, out: Tensor, own: Tensor, root: int, op: str) -> Operation:
    """Only the rank at position `root` has its `out` written, which may be `own`."""
    arithmetic.check_op(op, own.dtype)
    is_root, source = group.position() == root, flatten(own)
    room = room_for(out, "reduce") if is_root else source[:0]

    def run(transport: Transport, match: Match) -> None:
        transport.reducescatter(source, only(root, source.numel(), transport.size), room, op)
        if is_root:
            settle(out, room)

    plan = _just(root, form(own), group.size), [form(out) if is_root else None] * group.size
    return _planned(group, "reduce", run, plan, op=op, root=group.ranks[root])


def gather(group: Communicator, outs: Sequence[Tensor], own: Tensor, root: int) -> Operation:
    """`outs` matters only at position `root`."""
    received = outs if group.position() == root else [None] * group.size
    return _trade(group, "gather", received, _just(root, own, group.size), root=group.ranks[root])


def scatter(group: Communicator, out: Tensor, parts: Sequence[Tensor], root: int) -> Operation:
    """`parts` matters only at position `root`."""
    sent = parts if group.position() == root else [None] * group.size
    return _trade(group, "scatter", _just(root, out, group.size), sent, root=group.ranks[root])


def alltoall_each(group: Communicator, outs: Sequence[Tensor], parts: Sequence[Tensor]) -> Operation:
    return _trade(group, "alltoall", outs, parts)


def alltoall(
    group: Communicator, out: Tensor, whole: Tensor, out_rows: Sequence[int], rows: Sequence[int]
) -> Operation:
    """`rows` go to each rank and `out_rows` come from each. An empty list stands for equal shares."""
    source, room = flatten(whole), room_for(out, "alltoall")
    sent, expected = (
        [(dtype_name(run.dtype), (run.numel(),)) for run in cut(group, tensor, splits)]
        for tensor, splits in ((whole, rows), (out, out_rows))
    )

    def run(transport: Transport, match: Match) -> None:
        transport.alltoall(source, _counts(match), room)
        settle(out, room)

    return _planned(group, "alltoall", run, (sent, expected))


def cut(group: Communicator, tensor: Tensor, rows: Sequence[int]) -> Sequence[Tensor]:
    """A run of rows for each rank: these many, or if the list is empty, equally many."""
    tensor = torch.atleast_1d(tensor)
    return tensor.split(list(operations.checked_splits(rows or None, len(tensor), group.size)))


def together(parts: Sequence[Operation]) -> Operation:
    """One round of pairing for several of this module's operations, of one kind."""
    whole = operations.grouped(parts)
    run_each = whole.run
    whole.run = lambda transport, match: next(filter(None, run_each(transport, match)), None)
    return whole


def _trade(
    group: Communicator,
    kind: str,
    outs: Sequence[Tensor | None],
    parts: Sequence[Tensor | None],
    **details: Any,
) -> Operation:
    _require_one_each(group, kind, outs)
    _require_one_each(group, kind, parts)
    received = [out for out in outs if out is not None]
    for out in received:
        check_writable(out, kind)
    sent = [flatten(part) for part in parts if part is not None]
    source = sent[0] if len(sent) == 1 else torch.cat(sent) if sent else received[0].new_empty(0)

    def run(transport: Transport, match: Match) -> None:
        room = source.new_empty(sum(out.numel() for out in received))
        transport.alltoall(source, _counts(match), room)
        _distribute(room, received)

    sent_forms, expected = ([None if each is None else form(each) for each in side] for side in (parts, outs))
    return _planned(group, kind, run, (sent_forms, expected), dtype=dtype_name(source.dtype), **details)


def _in_shares(
    group: Communicator, kind: str, run: _Run, *, whole: Tensor, share: Tensor, **details: Any
) -> Operation:
    """Ranks whose signatures agree have the same problem, if any."""

    def misfits(match: Match) -> Iterator[str]:
        if whole.dtype != share.dtype or whole.numel() != group.size * share.numel():
            yield f"{name_form(form(whole))} is not {group.size} times {name_form(form(share))}"

    signature = {"kind": kind, "whole": form(whole), "share": form(share), **details}
    return Operation(None, signature, _unless(misfits, run, group, kind))


def _planned(group: Communicator, kind: str, run: _Run, plan: _Plan, **details: Any) -> Operation:
    def misfits(match: Match) -> Iterator[str]:
        plans: Sequence[_Plan] = match.notes
        for sender, (sent, _) in enumerate(plans):
            for receiver, (_, expected) in enumerate(plans):
                given, wanted = sent[receiver], expected[sender]
                if given and wanted and not fits(given, wanted):
                    yield (
                        f"rank {group.ranks[sender]} sends {name_form(given)}, where "
                        f"rank {group.ranks[receiver]} expects {name_form(wanted)}"
                    )

    return Operation(None, {"kind": kind, **details}, _unless(misfits, run, group, kind), note=plan)


def _unless(
    misfits: Callable[[Match], Iterator[str]], run: _Run, group: Communicator, kind: str
) -> Callable[[Transport, Match], Misfit | None]:
    def checked(transport: Transport, match: Match) -> Misfit | None:
        for problem in misfits(match):
            return Misfit(f"worker {group.own_rank}: {kind} cannot run: {problem}. Make the tensors agree.")
        run(transport, match)
        return None

    return checked


def _counts(match: Match) -> list[list[int]]:
    return [[math.prod(each[1]) if each else 0 for each in sent] for sent, _ in match.notes]


def _just(position: int, item: _Item, size: int) -> list[_Item | None]:
    return [item if index == position else None for index in range(size)]


def _distribute(room: Tensor, outs: Sequence[Tensor]) -> None:
    for out, run in zip(outs, room.split([out.numel() for out in outs]) if outs else (), strict=True):
        overwrite(out, run.view(out.shape))


def _require_one_each(group: Communicator, kind: str, tensors: Sequence[Tensor | None]) -> None:
    if len(tensors) != group.size:
        raise UsageError(
            f"worker {group.own_rank}: {kind} needs a list of {group.size} tensors, not of {len(tensors)}"
        )
    for tensor in tensors:
        if tensor is not None and tensor.layout is not torch.strided:
            raise UsageError(f"worker {group.own_rank}: {kind} takes dense tensors: call to_dense() first")
