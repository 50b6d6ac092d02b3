"""Collectives among distinct GPUs."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradwire.collectives.links import Links
from gradwire.collectives.transports.process_group import BACKEND_TIMEOUT, ProcessGroupTransport
from gradwire.collectives.transports.store import CoordinatorStore
from gradwire.job import Role
from gradwire.trace.meter import meter

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class NcclTransport(ProcessGroupTransport):
    """Calls only queue work on the current stream. All of the group's ranks construct it together."""

    name = "nccl"

    def __init__(self, links: Links, purpose: str) -> None:
        self._links = links
        self._store = CoordinatorStore(links, f"nccl/{purpose}")
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = BACKEND_TIMEOUT
        size = len(links.ranks)
        super().__init__(
            dist.ProcessGroupNCCL(self._store, links.position, size, options), links.position, size
        )

    def allreduce(self, source: Tensor, out: Tensor, op: str) -> None:
        if not (out.numel() and out.dtype in _FLOATS and op in ("sum", "mean")):
            super().allreduce(source, out, op)
            return
        if out.data_ptr() != source.data_ptr():
            out.copy_(source)
        meter.moved_bytes += out.nbytes
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.AVG if op == "mean" else dist.ReduceOp.SUM  # type: ignore[assignment]
        self._finish([self._backend.allreduce([out], options)])

    def reducescatter(self, source: Tensor, counts: Sequence[int], out: Tensor, op: str) -> None:
        if not (min(counts) == max(counts) > 0 and out.dtype in _FLOATS and op in ("sum", "mean")):
            super().reducescatter(source, counts, out, op)
            return
        meter.moved_bytes += source.nbytes - out.nbytes
        options = dist.ReduceScatterOptions()
        options.reduceOp = dist.ReduceOp.AVG if op == "mean" else dist.ReduceOp.SUM  # type: ignore[assignment]
        self._finish([self._backend._reduce_scatter_base(out, source, options)])

    def allgather(self, out: Tensor, counts: Sequence[int]) -> None:
        if not (min(counts) == max(counts) > 0 and out.dtype in _FLOATS):
            super().allgather(out, counts)
            return
        meter.moved_bytes += out.nbytes // self.size
        self._finish([self._backend._allgather_base(out, out.split(counts[0])[self.index])])

    def peer_is_gone(self) -> bool:
        member = self._links.directory.member
        if member.ended.is_set() or member.disruption:
            return True
        return any(member.departure(Role.WORKER, rank) for rank in self._links.ranks)

    def abort(self) -> None:
        """Ends kernels that wait for a lost peer, and with them any wait of the script for the GPU."""
        if (backend := self._backend) is not None:
            backend.abort()

    def close(self) -> None:
        self.abort()
        self._backend = None

    def _finish(self, works: Sequence[Any]) -> None:
        for work in works:
            work.wait()  # makes the current stream wait, not this thread
