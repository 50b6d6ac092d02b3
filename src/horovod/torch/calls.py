"""Turns Horovod's arguments into gradwire's operations, and keeps the handles of those in flight.

An operation's name starts with its kind, because Horovod pairs calls by both. Unnamed calls of a kind share
one name, and so pair by their order.
"""

import operator
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwire.collectives import Communicator, Future, Operation, Reduction, operations
from gradwire.errors import UsageError
from horovod.common import basics, session
from horovod.common.exceptions import HorovodInternalError
from horovod.common.process_sets import ProcessSet, global_process_set, group_of

Average, Sum, Adasum, Min, Max, Product = range(6)
_OP_NAMES = {Average: "mean", Sum: "sum", Adasum: "adasum", Min: "min", Max: "max", Product: "product"}

# An op, its prescale factor and its postscale factor.
ScaledOp = tuple[int, float, float]


class _Pending(NamedTuple):
    future: Future[Any]
    key: tuple[Communicator, str]
    queued_until: float

    def is_done(self) -> bool:
        """A call counts as queued for one cycle, so `poll` and a repeated name answer alike on all ranks."""
        return self.future.done() and time.monotonic() >= self.queued_until


class CollectiveCall:
    """One collective call on a process set: construct it, build its operation, then `run` or `submit`."""

    __slots__ = ("group", "key", "name", "operation", "session")
    operation: Operation

    def __init__(
        self, kind: str, name: str | None, process_set: ProcessSet, tensors: Sequence[Tensor] | None = None
    ) -> None:
        self.session = current = session.for_collective()
        self.group = group_of(process_set)
        self.name = kind if name is None else f"{kind}.{name}"
        self.key = None if name is None else (self.group, self.name)
        if current.in_flight and self.key in current.in_flight and not current.in_flight[self.key].is_done():
            raise UsageError(
                f"rank {current.slot.rank} already has a {kind} named {name!r} in flight: "
                "synchronize it first, or choose another name"
            )
        if tensors is not None:
            _check_tensors(kind, tensors)

    def run(self) -> Any:
        return self.group.run(self.operation)

    def submit(self, finish: Callable[[Any], Any] | None = None) -> int:
        """Gives a handle. `finish` turns the operation's result into that of `synchronize`."""
        current, handle = self.session, next(session.process.handle_numbers)
        future = self.group.submit(self.operation, finish)
        pending = current.handles[handle] = _Pending(
            future, (self.group, self.name), time.monotonic() + current.options.cycle_s
        )
        if self.key is not None:
            current.in_flight[self.key] = pending
        return handle


def poll(handle: int) -> bool:
    """Whether `synchronize` would return without waiting for other ranks."""
    pending = session.current().handles.get(handle)
    if pending is None:
        raise UsageError(f"{handle!r} is not a handle, or has been synchronized already")
    return bool(pending.is_done())


def synchronize(handle: int) -> Any:
    """Waits for the output of an async call. None for a handle that is unknown or has been used."""
    current = session.process.session
    if current is None or handle not in current.handles:
        return None
    pending: _Pending = current.handles.pop(handle)
    try:
        return pending.future.wait()
    finally:
        if current.in_flight.get(pending.key) is pending:
            del current.in_flight[pending.key]


def choose_op(op: int | None, average: bool | None) -> int:
    if average is None:
        return Average if op is None else op
    if op is not None:
        raise UsageError("give op or average, not both: op=hvd.Average and op=hvd.Sum replace average")
    warnings.warn(
        "`average` is deprecated: use op=hvd.Average or op=hvd.Sum", DeprecationWarning, stacklevel=4
    )
    return Average if average else Sum


def reduction(
    op: int, prescale: float, postscale: float, process_set: ProcessSet, sample: Tensor
) -> Reduction:
    if op not in _OP_NAMES:
        raise UsageError(f"op={op!r} is not one of hvd.Average, Sum, Adasum, Min, Max and Product")
    run_length = _adasum_run_length(process_set, sample) if op == Adasum else 1
    return Reduction(_OP_NAMES[op], float(prescale), float(postscale), run_length)


def allreduce(
    kind: str,
    tensors: Sequence[Tensor],
    name: str | None,
    how: ScaledOp,
    process_set: ProcessSet,
    *,
    in_place: bool,
) -> CollectiveCall:
    call = CollectiveCall(kind, name, process_set, tensors)
    scaled = reduction(*how, process_set, tensors[0])
    call.operation = operations.grouped_allreduce(tensors, scaled, call.name, in_place=in_place)
    return call


def allgather(
    kind: str, tensors: Sequence[Tensor], name: str | None, process_set: ProcessSet
) -> CollectiveCall:
    call = CollectiveCall(kind, name, process_set, tensors)
    if any(tensor.dim() == 0 for tensor in tensors):
        raise IndexError(f"{kind} joins the first dimension, which a 0-d tensor lacks: use tensor.reshape(1)")
    call.operation = operations.grouped([operations.allgather(tensor, call.name) for tensor in tensors])
    return call


def broadcast(
    tensor: Tensor, root_rank: int, name: str | None, process_set: ProcessSet, *, in_place: bool
) -> CollectiveCall:
    call = CollectiveCall("broadcast", name, process_set, [tensor])
    root = job_rank(root_rank, process_set)
    call.operation = operations.broadcast(tensor, root, call.name, call.group, in_place=in_place)
    return call


def alltoall(
    tensor: Tensor, splits: Sequence[int] | Tensor | None, name: str | None, process_set: ProcessSet
) -> CollectiveCall:
    call = CollectiveCall("alltoall", name, process_set, [tensor])
    counts = None if splits is None else _split_counts(splits)
    if counts is not None and tensor.dim() and 0 <= sum(counts) < len(tensor):
        tensor = tensor[: sum(counts)]
    call.operation = operations.alltoall(tensor, counts, call.name, call.group)
    return call


def reducescatter(
    kind: str, tensors: Sequence[Tensor], name: str | None, how: ScaledOp, process_set: ProcessSet
) -> CollectiveCall:
    call = CollectiveCall(kind, name, process_set, tensors)
    if how[0] not in (Average, Sum):
        raise HorovodInternalError(f"{kind} takes op=hvd.Average or op=hvd.Sum, not op={how[0]!r}")
    scaled = reduction(*how, process_set, tensors[0])
    parts = [operations.scaled_reducescatter(tensor, scaled, call.name) for tensor in tensors]
    call.operation = operations.grouped(parts)
    return call


def job_rank(root_rank: int, process_set: ProcessSet) -> int:
    """gradwire's number for a root, which Horovod counts in the global set."""
    if root_rank not in (process_set.ranks or ()):
        raise UsageError(f"root_rank={root_rank!r} is not in {process_set}; a root is a global rank")
    current = session.current()
    return current.job_ranks[root_rank or current.acting_root]


def _check_tensors(kind: str, tensors: Sequence[Tensor]) -> None:
    if not tensors:
        raise UsageError(f"{kind} needs at least one tensor")
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise AttributeError(
                f"{kind} takes a tensor, not {type(tensor).__name__}: use torch.tensor(value)"
            )
    if len(tensors) > 1 and len({tensor.device for tensor in tensors}) > 1:
        raise HorovodInternalError(f"the tensors of a {kind} must be on one device: make a call for each")


def _split_counts(splits: Sequence[int] | Tensor) -> list[int] | None:
    """An empty list means equal shares, as None does."""
    if isinstance(splits, Tensor) and splits.dtype is not torch.int32:
        raise UsageError(
            f"alltoall takes splits as a list or an int32 tensor, not {splits.dtype}: use .int()"
        )
    try:
        return list(map(operator.index, splits.tolist() if isinstance(splits, Tensor) else splits)) or None
    except TypeError:
        raise UsageError(f"alltoall takes one whole split for each rank, not {splits!r:.100}") from None


def _adasum_run_length(process_set: ProcessSet, sample: Tensor) -> int:
    """With NCCL, Horovod first averages within a host, for which scripts scale their learning rate."""
    if process_set is not global_process_set:
        raise NotImplementedError("Adasum works on the global process set only; gw.allreduce takes any group")
    run_length = 1
    if sample.is_cuda and basics.nccl_built():
        if not basics.is_homogeneous():
            raise NotImplementedError("Adasum on GPUs needs the same number of ranks on every host")
        run_length = basics.local_size()
    runs = basics.size() // run_length
    if runs & (runs - 1):
        raise NotImplementedError(f"Adasum needs a power of two of ranks, not {runs}; gw.allreduce takes any")
    return run_length
