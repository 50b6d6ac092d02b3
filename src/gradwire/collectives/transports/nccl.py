"""Collectives among distinct GPUs."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradwire.collectives.mesh.links import PeerLinks
from gradwire.collectives.transports import algorithms
from gradwire.collectives.transports.algorithms import Shift, as_bytes
from gradwire.collectives.transports.base import Transport, even_counts, only, windows
from gradwire.collectives.transports.process_group import (
    BACKEND_TIMEOUT,
    MESSAGE_BYTES,
    begin_alltoall,
    broadcast_on,
    store_for,
)
from gradwire.runtime import torch_compat
from gradwire.trace.meter import meter

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.uint8, torch.int8, torch.int32, torch.int64)
_SCRATCH_BYTES = 8 << 20
# By default torch answers a lost peer by waiting a minute for a dump, and then aborts the whole process.
# A survivor must raise instead, so that it can name the cause or recover.
LEAVE_FAILURES_TO_US = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    "TORCH_NCCL_DESYNC_DEBUG": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
}


class NcclTransport(Transport):
    """Calls only queue work on the current stream: a `wait` holds up that stream, and not this thread.

    The backend is made from its class. From torch 2.15 the name "nccl" stands for another implementation,
    whose way of failing gradwire has not been fitted to.
    """

    name = "nccl"

    def __init__(self, links: PeerLinks, purpose: str, device: torch.device) -> None:
        self.index, self.size = links.position, len(links.ranks)
        self._links, self._store = links, store_for(links, f"{self.name}/{purpose}", links.check)
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        torch_compat.set_timeout(options, BACKEND_TIMEOUT)
        with environment(LEAVE_FAILURES_TO_US):
            backend = dist.ProcessGroupNCCL(self._store, self.index, self.size, options)
        self._backend: Any = backend
        links.directory.unless_disrupted(lambda: backend.eager_connect_single_device(device))

    def allreduce(self, source: Tensor, out: Tensor, op: str) -> None:
        if not out.numel():
            return
        if not _reduces(out.dtype, op):
            counts = even_counts(out.numel(), self.size)
            self.reducescatter(source, counts, out.split(counts)[self.index], op)
            self.allgather(out, counts)
            return
        if out.data_ptr() != source.data_ptr():
            out.copy_(source)
        meter.moved_bytes += out.nbytes
        self._backend.allreduce([out], _reducing(dist.AllreduceOptions(), op)).wait()

    def reducescatter(self, source: Tensor, counts: Sequence[int], out: Tensor, op: str) -> None:
        meter.moved_bytes += source.nbytes - out.nbytes
        runs = list(source.split(list(counts)))
        if not (source.numel() and out.dtype in _FLOATS and op in ("sum", "mean")):
            for window in windows(max(counts), max(_SCRATCH_BYTES // self.size // source.itemsize, 1)):
                algorithms.reducescatter_directly(self, [run[window] for run in runs], out[window], op)
            return
        options = _reducing(dist.ReduceScatterOptions(), op)
        if min(counts) == max(counts):
            torch_compat.reduce_scatter_single(self._backend, out, source, options).wait()
        else:  # torch launches a reduction to each rank, all as one call
            self._backend.reduce_scatter([out], [runs], options).wait()

    def allgather(self, out: Tensor, counts: Sequence[int]) -> None:
        runs = list(out.split(list(counts)))
        meter.moved_bytes += runs[self.index].nbytes
        if not (out.numel() and out.dtype in _FLOATS):
            self._trade_all([runs[self.index]] * self.size, runs, max(counts))
        elif min(counts) == max(counts):
            torch_compat.allgather_single(self._backend, out, runs[self.index]).wait()
        else:
            self._backend.allgather([runs], [runs[self.index]]).wait()

    def alltoall(self, source: Tensor, counts: Sequence[Sequence[int]], out: Tensor) -> None:
        sent, received = begin_alltoall(self.index, source, counts, out)
        self._trade_all(sent, received, max(map(max, counts)))

    def broadcast(self, tensor: Tensor, root: int) -> None:
        if tensor.numel():
            meter.moved_bytes += tensor.nbytes if root == self.index else 0
            broadcast_on(self._backend, tensor, root)

    def trade(self, shifts: Sequence[Shift]) -> None:
        """Each shift is a collective, so all ranks must have as many."""
        for outgoing, target, incoming, origin in shifts:
            sizes = only(origin, incoming.nbytes, self.size), only(target, outgoing.nbytes, self.size)
            tensors = as_bytes(incoming), as_bytes(outgoing)
            self._backend.alltoall_base(*tensors, *sizes, dist.AllToAllOptions()).wait()

    def scratch(self, like: Tensor, count: int) -> Tensor:
        return like.new_empty(count)

    def is_broken(self) -> bool:
        """Whether a kernel that is still running may wait for ever."""
        member, backend = self._links.member, self._backend
        if member.ended.is_set() or member.disruption:
            return True
        if backend is not None and backend.get_error().name != "SUCCESS":
            return True
        return any(map(self._links.directory.departure, self._links.ranks))

    def abort(self) -> None:
        """Ends kernels that wait for a lost peer, and with them any wait of the script for the GPU."""
        if (backend := self._backend) is not None:
            backend.abort()

    def close(self) -> None:
        self.abort()
        self._backend = None

    def _trade_all(self, sent: Sequence[Tensor], received: Sequence[Tensor], longest: int) -> None:
        for window in windows(longest, MESSAGE_BYTES // sent[0].itemsize):
            algorithms.trade_directly(self, [run[window] for run in sent], [run[window] for run in received])


def _reduces(dtype: torch.dtype, op: str) -> bool:
    """Whether NCCL's own allreduce will do. Its min and max drop NaNs."""
    if dtype in _INTEGERS:
        return op in ("sum", "min", "max", "product")
    return dtype in _FLOATS and (op in ("sum", "mean") or (op == "product" and dtype.itemsize > 2))


def _reducing(options: Any, op: str) -> Any:
    options.reduceOp = getattr(dist.ReduceOp, "AVG" if op == "mean" else op.upper())
    return options


@contextmanager
def environment(variables: dict[str, str]) -> Iterator[None]:
    """A backend reads its variables as it is made, so the script's own groups keep their settings."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
