"""Divides a data set's indices among the workers."""

from collections.abc import Iterator, Sized

import torch

from gradwire.collectives import world
from gradwire.feed.sampling.order import shuffled

_POSITIONS_AT_ONCE = 1 << 16


class Sampler(torch.utils.data.Sampler[int]):
    """Gives each index to exactly one worker per epoch: it neither pads nor drops.

    So lengths may differ by one; train inside `optimizer.join()` if that can change the number of batches.
    The order depends only on `seed` and on the epoch, which `set_epoch` sets.
    """

    def __init__(self, dataset: Sized, *, shuffle: bool = True, seed: int = 0) -> None:
        self._dataset, self._shuffle, self._seed = dataset, shuffle, seed
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return len(range(world.rank(), len(self._dataset), world.size()))

    def __iter__(self) -> Iterator[int]:
        total, epoch, rank, size = len(self._dataset), self._epoch, world.rank(), world.size()
        if not self._shuffle:
            yield from range(rank, total, size)
            return
        stride = _POSITIONS_AT_ONCE * size
        for start in range(0, total, stride):
            order = shuffled(total, self._seed, epoch, start, min(start + stride, total))
            yield from order[rank::size].tolist()
