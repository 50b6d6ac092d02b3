"""Collectives for every dtype and for unequal counts, which Gloo and NCCL lack.

All are built from one move that both offer: send a run to one rank while receiving a run from another.
A direct algorithm takes one hop, and a message for every peer. Halving and doubling move as many bytes in
log2(size) hops of one message each, for any size: a rank's partners lie at fixed distances on a ring.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from gradwire.collectives.transports.arithmetic import divide_, reduce_into
from gradwire.collectives.transports.base import offsets


class Shift(NamedTuple):
    """A run for one rank, and room for another's. Either may be empty, as its other end then knows."""

    outgoing: Tensor
    target: int
    incoming: Tensor
    origin: int


class Peers(Protocol):
    @property
    def index(self) -> int: ...

    @property
    def size(self) -> int: ...

    def trade(self, shifts: Sequence[Shift]) -> None:
        """Returns once later torch calls of this thread will see what has come in."""

    def scratch(self, like: Tensor, count: int) -> Tensor:
        """Flat memory, until the next call."""


def trade_directly(peers: Peers, sent: Sequence[Tensor], received: Sequence[Tensor]) -> None:
    """Sends `sent[r]` to each other rank r, and receives `received[r]` from it."""
    pairs = (_at_distance(peers.index, peers.size, distance) for distance in range(1, peers.size))
    peers.trade([Shift(sent[ahead], ahead, received[behind], behind) for ahead, behind in pairs])


def reducescatter_directly(peers: Peers, runs: Sequence[Tensor], out: Tensor, op: str) -> None:
    """Rank r gets the reduction of everybody's `runs[r]`, in rank order and rounded once."""
    parts = list(peers.scratch(out, peers.size * len(out)).view(peers.size, len(out)))
    parts[peers.index] = runs[peers.index]
    trade_directly(peers, runs, parts)
    reduce_into(out, parts, op)


def allgather_directly(peers: Peers, runs: Sequence[Tensor]) -> None:
    trade_directly(peers, [runs[peers.index]] * peers.size, runs)


def reducescatter_by_halving(peers: Peers, runs: Sequence[Tensor], out: Tensor, op: str) -> None:
    """For a dtype that can hold a partial result. In each hop, a rank passes on half of the runs it holds."""
    rotated = [*runs[peers.index :], *runs[: peers.index]]
    starts = offsets([len(run) for run in rotated])
    held, arrived = peers.scratch(out, 2 * starts[-1]).view(2, starts[-1])
    torch.cat(rotated, out=held)
    for before, after in _halvings(peers.size):
        ahead, behind = _at_distance(peers.index, peers.size, after)
        kept, incoming = held[: starts[before - after]], arrived[: starts[before - after]]
        peers.trade([Shift(held[starts[after] : starts[before]], ahead, incoming, behind)])
        reduce_into(kept, [kept, incoming], "sum" if op == "mean" else op)
    out.copy_(held[: len(out)])
    if op == "mean":
        divide_(out, peers.size)


def allgather_by_doubling(peers: Peers, runs: Sequence[Tensor]) -> None:
    """Halving, backwards."""
    rotated = [*runs[peers.index :], *runs[: peers.index]]
    counts = [len(run) for run in rotated]
    starts = offsets(counts)
    held = peers.scratch(rotated[0], starts[-1])
    held[: counts[0]] = rotated[0]
    for after, before in reversed(list(_halvings(peers.size))):
        ahead, behind = _at_distance(peers.index, peers.size, before)
        peers.trade(
            [Shift(held[: starts[after - before]], behind, held[starts[before] : starts[after]], ahead)]
        )
    torch.split_with_sizes_copy(held[counts[0] :], counts[1:], out=rotated[1:])


def halving_partners(index: int, size: int) -> set[int]:
    """All with whom a rank trades in halving and doubling."""
    return {peer for _, distance in _halvings(size) for peer in _at_distance(index, size, distance)}


def as_bytes(tensor: Tensor) -> Tensor:
    # A view as bytes needs a stride of one, which a tensor of under two elements may lack.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _halvings(size: int) -> Iterator[tuple[int, int]]:
    """How many runs a rank holds before and after each hop."""
    while size > 1:
        yield size, (size := (size + 1) // 2)


def _at_distance(index: int, size: int, distance: int) -> tuple[int, int]:
    return (index + distance) % size, (index - distance) % size
