"""Collectives for several hosts with several ranks: each byte crosses the network once per host."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from gradwire.collectives.transports.arithmetic import divide_, mean_by_sum
from gradwire.collectives.transports.base import Neighbours, Transport, offsets, only, windows
from gradwire.collectives.transports.gloo import is_small
from gradwire.collectives.transports.pipeline import Pipeline, PipelinedTransport

_BLOCK_BYTES = 4 << 20  # the network is idle while the first is combined, and the last handed back
_HALVES = (torch.float16, torch.bfloat16)


class HierarchicalTransport(PipelinedTransport):
    """Ranks combine on their host, the first rank of each host goes over the network, and hands back.

    `hosts` lists each host's ranks, and they may differ in number. `across` is None on all but the first rank
    of a host. `flat` builds the transport for alltoall, whose bytes have only one receiver anyway.

    The three stages overlap. Results are handed back on the pipeline's thread, so they have a transport of
    their own, `back`, while the engine's thread already combines the next block over `within`.
    """

    name = "shm within hosts, gloo between them"

    def __init__(
        self,
        hosts: Sequence[Sequence[int]],
        index: int,
        pipeline: Pipeline,
        within: Transport,
        back: Transport,
        across: Transport | None,
        flat: Callable[[], Transport],
    ) -> None:
        super().__init__(pipeline)
        self.index, self.size = index, sum(map(len, hosts))
        self._hosts, self._within, self._back, self._across = hosts, within, back, across
        self._host = next(number for number, ranks in enumerate(hosts) if index in ranks)
        self._by_host = [rank for ranks in hosts for rank in ranks]
        self._in_rank_order = self._by_host == sorted(self._by_host)
        self._are_hosts_alike = len({len(ranks) for ranks in hosts}) == 1
        self._make_flat = flat
        self._flat: Transport | None = None

    @property
    def neighbours(self) -> Neighbours | None:
        return self._within.neighbours

    def start_allreduce(self, source: Tensor, out: Tensor, op: str) -> None:
        def hand_back(result: Tensor, neighbours: Transport) -> None:
            self._complete(result, op)
            neighbours.broadcast(result, 0)

        for window in windows(len(source), _BLOCK_BYTES // source.itemsize):
            block, result = source[window], out[window]
            if op == "mean" and not _averages_in_stages(block):
                mean_by_sum(self, block, result, self.size)
                continue
            host_op = self._reduce_on_host(block, result, op)
            if self._across is not None:
                self._across.start_allreduce(result, result, host_op)
            self._on_arrival(result.nbytes, partial(hand_back, result))

    def start_reducescatter(self, source: Tensor, counts: Sequence[int], out: Tensor, op: str) -> None:
        if not self._in_rank_order or not _averages_in_stages(source):
            whole = torch.empty_like(source)
            self.start_allreduce(source, whole, op)
            self.then(lambda: out.copy_(whole.split(list(counts))[self.index]))
            return
        combined = ours = source.new_empty(0 if self._across is None else source.numel())
        host_op = self._reduce_on_host(source, combined, op)
        if self._across is not None:
            host_counts = self._host_counts(counts)
            ours = combined.split(host_counts)[self._host]
            self._across.start_reducescatter(combined, host_counts, ours, host_op)
        local_counts = [counts[rank] for rank in self._hosts[self._host]]
        nothing = [0] * len(local_counts)

        def hand_back(neighbours: Transport) -> None:
            self._complete(ours, op)
            neighbours.alltoall(ours, [local_counts] + [nothing] * (len(local_counts) - 1), out)

        self._on_arrival(source.nbytes, hand_back)

    def start_allgather(self, out: Tensor, counts: Sequence[int]) -> None:
        runs = out.split(list(counts))
        by_host = out if self._in_rank_order else torch.cat([runs[rank] for rank in self._by_host])
        host_counts = self._host_counts(counts)
        start, stop = offsets(host_counts)[self._host : self._host + 2]
        self._within.allgather(by_host[start:stop], [counts[rank] for rank in self._hosts[self._host]])
        if self._across is not None:
            self._across.start_allgather(by_host, host_counts)

        def hand_back(neighbours: Transport) -> None:
            neighbours.broadcast(by_host[:start], 0)
            neighbours.broadcast(by_host[stop:], 0)
            if not self._in_rank_order:
                gathered = by_host.split([counts[rank] for rank in self._by_host])
                for rank, run in zip(self._by_host, gathered, strict=True):
                    runs[rank].copy_(run)

        self._on_arrival(out.nbytes, hand_back)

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
        """After the pipeline's own."""
        for transport in (self._within, self._across, self._flat):
            if transport is not None:
                transport.close()
        # Handing back must not write during a rollback. It ends by itself, or else Gloo reports it.
        has_gloo = self._across is not None or self._flat is not None
        if self._pipeline.await_end(0 if has_gloo else None):  # or else the memory goes with its last user
            self._back.close()

    def _on_arrival(self, nbytes: int, hand_back: Callable[[Transport], None]) -> None:
        if is_small(nbytes, len(self._hosts)):  # so it has arrived
            hand_back(self._within)
        else:
            self._pipeline.follow(hand_back, self._back)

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
        if self._are_hosts_alike:
            return "mean"
        own.mul_(self._within.size / self.size)
        return "sum"

    def _complete(self, combined: Tensor, op: str) -> None:
        if self._across is not None and op == "mean" and combined.dtype not in _HALVES:
            divide_(combined, self.size)

    def _host_counts(self, counts: Sequence[int]) -> list[int]:
        return [sum(counts[rank] for rank in ranks) for ranks in self._hosts]


def _averages_in_stages(tensor: Tensor) -> bool:
    """Integers and 8-bit floats would lose too much in a partial result."""
    return tensor.dtype in (*_HALVES, torch.float32, torch.float64)
