"""Collectives for several hosts with several ranks: each byte crosses the network once per host."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gradwire.collectives.transports.arithmetic import divide_, mean_by_sum
from gradwire.collectives.transports.base import Neighbours, Transport, offsets, only

_BLOCK_BYTES = 32 << 20
_HALVES = (torch.float16, torch.bfloat16)


class HierarchicalTransport(Transport):
    """Ranks combine on their host, the first rank of each host goes over the network, and hands back.

    `hosts` lists each host's ranks, and they may differ in number. `across` is None on all but the first rank
    of a host. `flat` builds the transport for alltoall, whose bytes have only one receiver anyway.
    """

    name = "shm within hosts, gloo between them"

    def __init__(
        self,
        hosts: Sequence[Sequence[int]],
        index: int,
        within: Transport,
        across: Transport | None,
        flat: Callable[[], Transport],
    ) -> None:
        self.index, self.size = index, sum(map(len, hosts))
        self._hosts, self._within, self._across = hosts, within, across
        self._host = next(number for number, ranks in enumerate(hosts) if index in ranks)
        self._by_host = [rank for ranks in hosts for rank in ranks]
        self._in_rank_order = self._by_host == sorted(self._by_host)
        self._make_flat = flat
        self._flat: Transport | None = None

    @property
    def neighbours(self) -> Neighbours | None:
        return self._within.neighbours

    def allreduce(self, source: Tensor, out: Tensor, op: str) -> None:
        count = _BLOCK_BYTES // source.itemsize
        for block, result in zip(source.split(count), out.split(count), strict=True):
            if op == "mean" and not _averages_in_stages(block):
                mean_by_sum(self, block, result, self.size)
                continue
            host_op = self._reduce_on_host(block, result, op)
            if self._across is not None:
                self._across.allreduce(result, result, host_op)
                self._complete(result, op)
            self._within.broadcast(result, 0)

    def reducescatter(self, source: Tensor, counts: Sequence[int], out: Tensor, op: str) -> None:
        if not self._in_rank_order or not _averages_in_stages(source):
            whole = torch.empty_like(source)
            self.allreduce(source, whole, op)
            out.copy_(whole.split(list(counts))[self.index])
            return
        leads = self._across is not None
        partial = source.new_empty(source.numel() if leads else 0)
        host_op = self._reduce_on_host(source, partial, op)
        host_counts = self._host_counts(counts)
        if self._across is not None:
            whole, partial = partial, partial.split(host_counts)[self._host]
            self._across.reducescatter(whole, host_counts, partial, host_op)
            self._complete(partial, op)
        local_counts = [counts[rank] for rank in self._hosts[self._host]]
        nothing = [0] * len(local_counts)
        self._within.alltoall(partial, [local_counts] + [nothing] * (len(local_counts) - 1), out)

    def allgather(self, out: Tensor, counts: Sequence[int]) -> None:
        runs = out.split(list(counts))
        by_host = out if self._in_rank_order else torch.cat([runs[rank] for rank in self._by_host])
        host_counts = self._host_counts(counts)
        start, stop = offsets(host_counts)[self._host : self._host + 2]
        self._within.allgather(by_host[start:stop], [counts[rank] for rank in self._hosts[self._host]])
        if self._across is not None:
            self._across.allgather(by_host, host_counts)
        self._within.broadcast(by_host[:start], 0)
        self._within.broadcast(by_host[stop:], 0)
        if not self._in_rank_order:
            gathered = by_host.split([counts[rank] for rank in self._by_host])
            for rank, run in zip(self._by_host, gathered, strict=True):
                runs[rank].copy_(run)

    def broadcast(self, tensor: Tensor, root: int) -> None:
        origin = next(number for number, ranks in enumerate(self._hosts) if root in ranks)
        if origin == self._host:
            self._within.broadcast(tensor, self._hosts[origin].index(root))
        if self._across is not None:
            self._across.broadcast(tensor, origin)
        if origin != self._host:
            self._within.broadcast(tensor, 0)

    def alltoall(self, source: Tensor, counts: Sequence[Sequence[int]], out: Tensor) -> None:
        self._flat = self._flat or self._make_flat()
        self._flat.alltoall(source, counts, out)

    def close(self) -> None:
        for transport in (self._within, self._across, self._flat):
            if transport is not None:
                transport.close()

    def _reduce_on_host(self, source: Tensor, out: Tensor, op: str) -> str:
        """Leaves the host's contribution in the first rank's `out`. Gives the op that combines the hosts'."""
        counts = only(0, source.numel(), self._within.size)
        own = out[: counts[self._within.index]]
        if op != "mean" or source.dtype not in _HALVES:
            op = "sum" if op == "mean" else op
            self._within.reducescatter(source, counts, own, op)
            return op
        # A sum could overflow, and widening would double the bytes on the network. So combine means.
        self._within.reducescatter(source, counts, own, "mean")
        if len({len(ranks) for ranks in self._hosts}) == 1:
            return "mean"
        own.mul_(self._within.size / self.size)
        return "sum"

    def _complete(self, combined: Tensor, op: str) -> None:
        if op == "mean" and combined.dtype not in _HALVES:
            divide_(combined, self.size)

    def _host_counts(self, counts: Sequence[int]) -> list[int]:
        return [sum(counts[rank] for rank in ranks) for ranks in self._hosts]


def _averages_in_stages(tensor: Tensor) -> bool:
    """Integers and 8-bit floats would lose too much in a partial result."""
    return tensor.dtype in (*_HALVES, torch.float32, torch.float64)
