"""Collectives for accelerator tensors that NCCL cannot serve, such as those of ranks that share a GPU."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradwire.collectives.transports.base import Transport, offsets

_STAGE_BYTES = 32 << 20


class StagedTransport(Transport):
    """Copies through host memory, on the current stream. Only allreduce and broadcast do so in pieces."""

    def __init__(self, inner: Transport) -> None:
        self._inner = inner
        self.name, self.index, self.size = f"{inner.name} through host memory", inner.index, inner.size

    def allreduce(self, source: Tensor, out: Tensor, op: str) -> None:
        count = _STAGE_BYTES // source.itemsize
        for piece, result in zip(source.split(count), out.split(count), strict=True):
            staged = piece.to("cpu", copy=True)
            self._inner.allreduce(staged, staged, op)
            result.copy_(staged)

    def reducescatter(self, source: Tensor, counts: Sequence[int], out: Tensor, op: str) -> None:
        staged = torch.empty_like(out, device="cpu")
        self._inner.reducescatter(source.cpu(), counts, staged, op)
        out.copy_(staged)

    def allgather(self, out: Tensor, counts: Sequence[int]) -> None:
        start, stop = offsets(counts)[self.index : self.index + 2]
        staged = torch.empty_like(out, device="cpu")
        staged[start:stop] = out[start:stop]
        self._inner.allgather(staged, counts)
        out.copy_(staged)

    def alltoall(self, source: Tensor, counts: Sequence[Sequence[int]], out: Tensor) -> None:
        staged = torch.empty_like(out, device="cpu")
        self._inner.alltoall(source.cpu(), counts, staged)
        out.copy_(staged)

    def broadcast(self, tensor: Tensor, root: int) -> None:
        for piece in tensor.split(_STAGE_BYTES // tensor.itemsize):
            staged = piece.cpu()
            self._inner.broadcast(staged, root)
            if self.index != root:
                piece.copy_(staged)
