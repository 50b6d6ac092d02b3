"""Collectives among distinct GPUs."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradwire.collectives.mesh.links import PeerLinks
from gradwire.collectives.transports.base import only
from gradwire.collectives.transports.process_group import BACKEND_TIMEOUT, ProcessGroupTransport, Shift
from gradwire.runtime import torch_compat
from gradwire.trace.meter import meter

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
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


class NcclTransport(ProcessGroupTransport):
    """Calls only queue work on the current stream.

    The backend is made from its class. From torch 2.15 the name "nccl" stands for another implementation,
    whose way of failing gradwire has not been fitted to.
    """

    name = "nccl"

    def __init__(self, links: PeerLinks, purpose: str, device: torch.device) -> None:
        super().__init__(links, range(len(links.ranks)), purpose)
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        torch_compat.set_timeout(options, BACKEND_TIMEOUT)
        with environment(LEAVE_FAILURES_TO_US):
            backend = self._backend = dist.ProcessGroupNCCL(self._store, self.index, self.size, options)
        links.directory.unless_disrupted(lambda: backend.eager_connect_single_device(device))

    def allreduce(self, source: Tensor, out: Tensor, op: str) -> None:
        if not (out.numel() and out.dtype in _FLOATS and op in ("sum", "mean")):
            super().allreduce(source, out, op)
            return
        if out.data_ptr() != source.data_ptr():
            out.copy_(source)
        meter.moved_bytes += out.nbytes
        self._finish([self._backend.allreduce([out], _reducing(dist.AllreduceOptions(), op))])

    def reducescatter(self, source: Tensor, counts: Sequence[int], out: Tensor, op: str) -> None:
        if not (source.numel() and out.dtype in _FLOATS and op in ("sum", "mean")):
            super().reducescatter(source, counts, out, op)
            return
        meter.moved_bytes += source.nbytes - out.nbytes
        options = _reducing(dist.ReduceScatterOptions(), op)
        if min(counts) == max(counts):
            self._finish([torch_compat.reduce_scatter_single(self._backend, out, source, options)])
        else:  # torch launches a reduction to each rank, all as one call
            self._finish([self._backend.reduce_scatter([out], [list(source.split(list(counts)))], options)])

    def allgather(self, out: Tensor, counts: Sequence[int]) -> None:
        if not (out.numel() and out.dtype in _FLOATS):
            super().allgather(out, counts)
            return
        runs = list(out.split(list(counts)))
        meter.moved_bytes += runs[self.index].nbytes
        if min(counts) == max(counts):
            self._finish([torch_compat.allgather_single(self._backend, out, runs[self.index])])
        else:
            self._finish([self._backend.allgather([runs], [runs[self.index]])])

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

    def _start(self, shifts: Sequence[Shift]) -> list[Any]:
        works, options = [], dist.AllToAllOptions()
        for outgoing, target, incoming, origin in shifts:
            sizes_in = only(origin, incoming.numel(), self.size)
            sizes_out = only(target, outgoing.numel(), self.size)
            works.append(self._backend.alltoall_base(incoming, outgoing, sizes_in, sizes_out, options))
        return works

    def _finish(self, works: Sequence[Any]) -> None:
        for work in works:
            work.wait()  # makes the current stream wait, not this thread


def _reducing(options: Any, op: str) -> Any:
    options.reduceOp = dist.ReduceOp.AVG if op == "mean" else dist.ReduceOp.SUM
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
