"""Divides a data set's indices among the workers."""

from collections.abc import Iterator, Sized

import torch

from gradwire.collectives import runtime
from gradwire.feed.order import shuffled

_POSITIONS_AT_ONCE = 1 << 16


class Sampler(torch.utils.data.Sampler[int]):
    """Gives each index to exactly one worker per epoch: it neither pads nor drops.

    So lengths may differ by one; train inside `optimizer.join()` if that can change the number of batches.
    The order depends only on `seed` and on the epoch, which `set_epoch` sets.
    """

    def __init__(self, dataset: Sized, *, shuffle: bool = True, seed: int = 0) -> None:
        self._dataset, self._shuffle, self._seed = dataset, shuffle, seed
        self._rank, self._size = runtime.rank(), runtime.size()
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return len(range(self._rank, len(self._dataset), self._size))

    def __iter__(self) -> Iterator[int]:
        total, epoch = len(self._dataset), self._epoch
        if not self._shuffle:
            yield from range(self._rank, total, self._size)
            return
        stride = _POSITIONS_AT_ONCE * self._size
        for start in range(0, total, stride):
            order = shuffled(total, self._seed, epoch, start, min(start + stride, total))
            yield from order[self._rank :: self._size].tolist()
