"""Horovod's tensor collectives. Every rank of the process set must call.

Calls pair by kind and name, or without a name by their order. A trailing underscore means in place. The async
forms give a handle for `poll` and `synchronize`; leave their tensors alone until then. Gradients flow
through the blocking out-of-place forms only.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from gradwire.collectives import Operation, eager, operations, world
from horovod.common import session
from horovod.common.basics import (
    ccl_built,
    cross_rank,
    cross_size,
    cuda_built,
    ddl_built,
    gloo_built,
    gloo_enabled,
    init,
    is_homogeneous,
    is_initialized,
    local_rank,
    local_size,
    mpi_built,
    mpi_enabled,
    mpi_threads_supported,
    nccl_built,
    rank,
    rocm_built,
    shutdown,
    size,
    start_timeline,
    stop_timeline,
)
from horovod.common.exceptions import HorovodInternalError
from horovod.common.process_sets import ProcessSet, add_process_set, global_process_set, remove_process_set
from horovod.torch import calls, derivatives
from horovod.torch.calls import Adasum, Average, Max, Min, Product, Sum, choose_op, poll, synchronize
from horovod.torch.compression import Compression

# All of this is also `hvd.*`. Scripts import the basics, the ops and the process sets from here too.
__all__ = [
    "Adasum",
    "Average",
    "HorovodInternalError",
    "Max",
    "Min",
    "ProcessSet",
    "Product",
    "Sum",
    "add_process_set",
    "allgather",
    "allgather_async",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "alltoall",
    "alltoall_async",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "init",
    "is_homogeneous",
    "is_initialized",
    "join",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "poll",
    "rank",
    "reducescatter",
    "reducescatter_async",
    "remove_process_set",
    "rocm_built",
    "shutdown",
    "size",
    "sparse_allreduce_async",
    "start_timeline",
    "stop_timeline",
    "synchronize",
]

_first = itemgetter(0)


@eager
def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Multiplies by the prescale, reduces (by default to the average), then multiplies by the postscale."""
    how = choose_op(op, average), prescale_factor, postscale_factor
    sent, ctx = compression.compress(tensor)
    return compression.decompress(derivatives.allreduce("allreduce", [sent], name, how, process_set)[0], ctx)


@eager
def allreduce_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    how = choose_op(op, average), prescale_factor, postscale_factor
    calls.allreduce("allreduce", [tensor], name, how, process_set, in_place=True).run()
    return tensor


@eager
def allreduce_async(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    how = choose_op(op, average), prescale_factor, postscale_factor
    return calls.allreduce("allreduce", [tensor], name, how, process_set, in_place=False).submit(_first)


@eager
def allreduce_async_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    how = choose_op(op, average), prescale_factor, postscale_factor
    return calls.allreduce("allreduce", [tensor], name, how, process_set, in_place=True).submit(_first)


@eager
def grouped_allreduce(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    """`allreduce` of each tensor, in one operation. The tensors may differ in dtype."""
    how = choose_op(op, average), prescale_factor, postscale_factor
    return _compressed(
        compression, derivatives.allreduce, "grouped_allreduce", tensors, name, how, process_set
    )


@eager
def grouped_allreduce_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> tuple[Tensor, ...]:
    how = choose_op(op, average), prescale_factor, postscale_factor
    call = calls.allreduce("grouped_allreduce", list(tensors), name, how, process_set, in_place=True)
    return tuple(call.run())


@eager
def grouped_allreduce_async(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    how = choose_op(op, average), prescale_factor, postscale_factor
    call = calls.allreduce("grouped_allreduce", list(tensors), name, how, process_set, in_place=False)
    return call.submit(tuple)


@eager
def grouped_allreduce_async_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    how = choose_op(op, average), prescale_factor, postscale_factor
    call = calls.allreduce("grouped_allreduce", list(tensors), name, how, process_set, in_place=True)
    return call.submit(tuple)


@eager
def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """Calling the result gives the sparse average, or for any other `op` the sum. It is not coalesced."""
    how = Average if op == Average else Sum, 1, 1
    call = calls.allreduce("sparse_allreduce", [tensor], name, how, process_set, in_place=False)
    return partial(synchronize, call.submit(_first))


@eager
def allgather(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """All ranks' tensors, joined along the first dimension, which may differ."""
    return derivatives.allgather("allgather", [tensor], name, process_set)[0]


@eager
def allgather_async(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    return calls.allgather("allgather", [tensor], name, process_set).submit(lambda gathered: gathered[0][0])


@eager
def grouped_allgather(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> tuple[Tensor, ...]:
    return tuple(derivatives.allgather("grouped_allgather", list(tensors), name, process_set))


@eager
def grouped_allgather_async(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    call = calls.allgather("grouped_allgather", list(tensors), name, process_set)
    return call.submit(lambda gathered: tuple(map(_first, gathered)))


@eager
def broadcast(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """A new tensor with the root's values. `root_rank` is a global rank, also within a process set."""
    return derivatives.broadcast(tensor, root_rank, name, process_set)


@eager
def broadcast_(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    calls.broadcast(tensor, root_rank, name, process_set, in_place=True).run()
    return tensor


@eager
def broadcast_async(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    return calls.broadcast(tensor, root_rank, name, process_set, in_place=False).submit()


@eager
def broadcast_async_(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    return calls.broadcast(tensor, root_rank, name, process_set, in_place=True).submit()


@eager
def alltoall(
    tensor: Tensor,
    splits: Sequence[int] | Tensor | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor | tuple[Tensor, Tensor]:
    """Sends the next `splits[r]` rows to the r-th rank. With `splits`, also gives how many came from each."""
    traded = derivatives.alltoall(tensor, splits, name, process_set)
    return traded[0] if splits is None else _with_splits(splits, traded)


@eager
def alltoall_async(
    tensor: Tensor,
    splits: Sequence[int] | Tensor | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Its output is always the pair of the tensor and the received splits."""
    return calls.alltoall(tensor, splits, name, process_set).submit(partial(_with_splits, splits))


@eager
def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """This rank's rows of the reduced tensor. The lowest ranks take the rows that are left over."""
    how = op, prescale_factor, postscale_factor
    sent, ctx = compression.compress(tensor)
    (share,) = derivatives.reducescatter("reducescatter", [sent], name, how, process_set)
    return compression.decompress(share, ctx)


@eager
def reducescatter_async(
    tensor: Tensor,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    how = op, prescale_factor, postscale_factor
    return calls.reducescatter("reducescatter", [tensor], name, how, process_set).submit(_first)


@eager
def grouped_reducescatter(
    tensors: Sequence[Tensor],
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    how = op, prescale_factor, postscale_factor
    return _compressed(
        compression, derivatives.reducescatter, "grouped_reducescatter", tensors, name, how, process_set
    )


@eager
def grouped_reducescatter_async(
    tensors: Sequence[Tensor],
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    how = op, prescale_factor, postscale_factor
    return calls.reducescatter("grouped_reducescatter", list(tensors), name, how, process_set).submit(tuple)


@eager
def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Returns when every rank of the set has called it, or has joined."""
    call = calls.CollectiveCall("barrier", None, process_set)
    call.operation = operations.barrier(call.name)
    call.operation.joinable = True
    call.run()


@eager
def join(device: int = -1) -> int:
    """Feeds zeros into the other ranks' allreduces until all have joined. Gives the last rank to arrive."""
    current = session.for_collective()
    zeros_on = world.device() if device < 0 or not torch.cuda.is_available() else torch.device("cuda", device)
    arrived_at, stood_in = time.time(), 0

    def stand_in(name: str | None, signature: Mapping[str, Any]) -> Operation:
        nonlocal stood_in
        stood_in += 1
        if signature["kind"] == "barrier":
            return operations.barrier(name)
        return operations.stand_in_for_allreduce(name, signature, zeros_on)

    current.default_group.join(stand_in)
    # Whoever stood in for fewer operations came later. Only ties are left to the hosts' clocks.
    arrivals = current.gather((-stood_in, arrived_at))
    return arrivals.index(max(arrivals))


def _compressed(
    compression: Any,
    collective: Callable[..., list[Tensor]],
    kind: str,
    tensors: Sequence[Tensor],
    *rest: Any,
) -> list[Tensor]:
    packed = [compression.compress(tensor) for tensor in tensors]
    results = collective(kind, [sent for sent, _ in packed], *rest)
    return [compression.decompress(result, ctx) for result, (_, ctx) in zip(results, packed, strict=True)]


def _with_splits(splits: Sequence[int] | Tensor | None, traded: Sequence[Any]) -> tuple[Tensor, Tensor]:
    device = splits.device if isinstance(splits, Tensor) else "cpu"
    return traded[0], torch.tensor(traded[1], dtype=torch.int32, device=device)
