"""Halving and doubling at sizes that no pool has. The ranks are threads."""

import queue
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from gradwire.collectives.transports import algorithms


class ThreadPeers:
    def __init__(self, index, size, queues):
        self.index, self.size, self._queues = index, size, queues
        self.partners, self.hops, self.sent = set(), 0, 0

    def trade(self, shifts):
        ((outgoing, target, incoming, origin),) = shifts
        self._queues[self.index][target].put(outgoing.clone())
        arrived = self._queues[origin][self.index].get(timeout=30)
        assert arrived.shape == incoming.shape
        incoming.copy_(arrived)
        self.partners |= {target, origin}
        self.hops, self.sent = self.hops + 1, self.sent + len(outgoing)

    def scratch(self, like, count):
        return like.new_full((count,), torch.nan)


@pytest.mark.parametrize("size", [2, 3, 5, 6, 7, 8, 13, 22])
@pytest.mark.parametrize("op", ["mean", "max"])
def test_halving_and_doubling_reduce_unequal_runs_in_few_hops_and_no_extra_bytes(size, op):
    counts = random.Random(size).choices([0, 1, 2, 9], k=size)
    parts = torch.randint(99, (size, sum(counts)), generator=torch.Generator().manual_seed(size)).double()
    queues = [[queue.SimpleQueue() for _ in range(size)] for _ in range(size)]

    def allreduce(index):
        peers, source, out = (
            ThreadPeers(index, size, queues),
            parts[index].clone(),
            torch.empty_like(parts[0]),
        )
        algorithms.reducescatter_by_halving(peers, source.split(counts), out.split(counts)[index], op)
        algorithms.allgather_by_doubling(peers, out.split(counts))
        assert torch.equal(source, parts[index])
        assert torch.equal(out, parts.sum(0) / size if op == "mean" else parts.amax(0))
        assert peers.hops == 2 * (size - 1).bit_length()
        assert peers.partners == algorithms.halving_partners(index, size)
        return peers.sent

    with ThreadPoolExecutor(size) as threads:
        assert sum(threads.map(allreduce, range(size))) == 2 * (size - 1) * sum(counts)
