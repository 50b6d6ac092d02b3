"""What Gloo and NCCL share: collectives on a `torch.distributed` backend, for every dtype.

The backends reduce only some dtypes, and take only equal counts. Everything else is built from one move that
both offer: send a run of bytes to one rank while receiving a run from another.
"""

from abc import abstractmethod
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from gradwire.collectives.mesh.links import PeerLinks
from gradwire.collectives.store import CoordinatorStore
from gradwire.collectives.transports.arithmetic import divide_, reduce_into
from gradwire.collectives.transports.base import Transport, even_counts, offsets
from gradwire.trace.meter import meter

# Liveness checks end our waits. This is only the backends' last resort.
BACKEND_TIMEOUT = timedelta(hours=24)
_INTEGERS = frozenset({torch.uint8, torch.int8, torch.int32, torch.int64})
# For two windows. Each costs Gloo a millisecond on busy cores, but larger ones are slower at 1 Gbit/s.
_SCRATCH_BYTES = 8 << 20
_MESSAGE_BYTES = 1 << 30  # the backends count bytes in 32 bits here and there
_REDUCE_OPS = {"sum": "SUM", "mean": "SUM", "min": "MIN", "max": "MAX", "product": "PRODUCT"}


class Shift(NamedTuple):
    """Bytes for one rank, and room for another's. Either may be empty, as its other end then knows."""

    outgoing: Tensor
    target: int
    incoming: Tensor
    origin: int


class ProcessGroupTransport(Transport):
    _backend: Any  # a subclass makes it, on `_store`

    def __init__(self, links: PeerLinks, positions: Sequence[int], purpose: str) -> None:
        """All of these `positions` of the group construct it together."""
        self.index, self.size = positions.index(links.position), len(positions)
        prefix = f"{links.directory.prefix}/{links.key}/{self.name}/{purpose}/"  # new for each `init`
        self._links, self._store = links, CoordinatorStore(links.member, prefix, links.check, BACKEND_TIMEOUT)

    @abstractmethod
    def _start(self, shifts: Sequence[Shift]) -> list[Any]:
        """Gives the works for `_finish`."""

    @abstractmethod
    def _finish(self, works: Sequence[Any]) -> None:
        """Returns once later torch calls of this thread will see the results."""

    def _reduces(self, dtype: torch.dtype, op: str) -> bool:
        """Whether the backend's own reduction gives what `reduce_into` does. Its min and max drop NaNs."""
        if dtype in _INTEGERS:
            return op in _REDUCE_OPS and op != "mean"
        return dtype in (torch.float32, torch.float64) and op not in ("min", "max")

    def allreduce(self, source: Tensor, out: Tensor, op: str) -> None:
        if not out.numel():
            return
        if not self._reduces(out.dtype, op):
            counts = even_counts(out.numel(), self.size)
            self.reducescatter(source, counts, out.split(counts)[self.index], op)
            self.allgather(out, counts)
            return
        if out.data_ptr() != source.data_ptr():
            out.copy_(source)
        meter.moved_bytes += out.nbytes
        options = _options(dist.AllreduceOptions(), reduceOp=getattr(dist.ReduceOp, _REDUCE_OPS[op]))
        self._finish([self._backend.allreduce([message], options) for message in _messages(out)])
        if op == "mean":
            divide_(out, self.size)

    def reducescatter(self, source: Tensor, counts: Sequence[int], out: Tensor, op: str) -> None:
        runs = source.split(list(counts))
        step = max(_SCRATCH_BYTES // 2 // self.size // source.itemsize, 1)
        scratch = source.new_empty(2, self.size, min(step, counts[self.index]))

        def start(done: int) -> tuple[list[Any], list[Tensor]]:
            sent = [run[done : done + step] for run in runs]
            parts = list(scratch[done // step % 2, :, : sent[self.index].numel()])
            parts[self.index] = sent[self.index]
            return self._trade(sent, parts), parts

        # One window travels while the one before it is reduced.
        following = None
        for done in range(0, max(counts), step):
            works, parts = following or start(done)
            following = start(done + step) if done + step < max(counts) else None
            self._finish(works)
            reduce_into(out[done : done + step], parts, op)

    def allgather(self, out: Tensor, counts: Sequence[int]) -> None:
        runs = out.split(list(counts))
        self._trade_all([runs[self.index]] * self.size, runs, max(counts))

    def alltoall(self, source: Tensor, counts: Sequence[Sequence[int]], out: Tensor) -> None:
        sent = source.split(list(counts[self.index]))
        starts = offsets([row[self.index] for row in counts])
        received = [out[starts[rank] : starts[rank + 1]] for rank in range(self.size)]
        received[self.index].copy_(sent[self.index])
        self._trade_all(sent, received, max(map(max, counts)))

    def broadcast(self, tensor: Tensor, root: int) -> None:
        if tensor.numel():
            meter.moved_bytes += tensor.nbytes if root == self.index else 0
            options = _options(dist.BroadcastOptions(), rootRank=root)
            self._finish([self._backend.broadcast([part], options) for part in _messages(_bytes(tensor))])

    def _trade_all(self, sent: Sequence[Tensor], received: Sequence[Tensor], longest: int) -> None:
        step = _MESSAGE_BYTES // sent[0].itemsize
        for done in range(0, longest, step):
            window = slice(done, done + step)
            self._finish(self._trade([run[window] for run in sent], [run[window] for run in received]))

    def _trade(self, sent: Sequence[Tensor], received: Sequence[Tensor]) -> list[Any]:
        """Starts sending `sent[r]` to each other rank r, and receiving `received[r]` from it, in place."""
        shifts = []
        for distance in range(1, self.size):
            target, origin = (self.index + distance) % self.size, (self.index - distance) % self.size
            shifts.append(Shift(_bytes(sent[target]), target, _bytes(received[origin]), origin))
            meter.moved_bytes += sent[target].nbytes
        return self._start(shifts)


def _options(options: Any, **values: Any) -> Any:
    options.timeout = BACKEND_TIMEOUT
    for name, value in values.items():
        setattr(options, name, value)
    return options


def _bytes(tensor: Tensor) -> Tensor:
    # A view as bytes needs a stride of one, which a tensor of under two elements may lack.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _messages(tensor: Tensor) -> Sequence[Tensor]:
    return tensor.split(_MESSAGE_BYTES // tensor.itemsize)
