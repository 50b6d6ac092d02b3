"""The order of an epoch, as a function of (size, seed, epoch) that is evaluated at any position.

Saved cursors point into this order, so it must never change. It uses integer arithmetic only, and none of
NumPy's generators, whose streams may differ between releases.
"""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

MAX_SIZE = 1 << 62

_MASK = (1 << 64) - 1
# SplitMix64's constants (Steele, Lea and Flood, 2014).
_GAMMA, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
# A Feistel network shuffles a small range poorly, so those are sorted by hash instead.
_SORTED_UP_TO = 1 << 16
_BLOCK = 1 << 13
_ROUNDS = 6
_ORDERS_KEPT = 64  # a mixture reads from one for each of its sources


def derive(*numbers: int) -> int:
    """A 64-bit key that depends on every number, and on their order."""
    key = 0
    for number in numbers:
        key = (key + (number + 1) * _GAMMA) & _MASK
        key = ((key ^ key >> 30) * _FIRST) & _MASK
        key = ((key ^ key >> 27) * _SECOND) & _MASK
        key ^= key >> 31
    return key


def hashed(values: NDArray[np.integer], key: int) -> NDArray[np.uint64]:
    """One 64-bit hash per value. Different values have different hashes."""
    mixed = values.astype(np.uint64)
    mixed *= np.uint64(_GAMMA)
    mixed += np.uint64(key)
    mixed ^= mixed >> np.uint64(30)
    mixed *= np.uint64(_FIRST)
    mixed ^= mixed >> np.uint64(27)
    mixed *= np.uint64(_SECOND)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def shuffled(size: int, seed: int, epoch: int, start: int, stop: int) -> NDArray[np.int64]:
    """Positions `start:stop` of a permutation of `range(size)`. The result may be read-only.

    Time and memory follow `stop - start`, not `size`.
    """
    if not 0 <= start <= stop <= size <= MAX_SIZE:
        raise IndexError(f"positions {start}:{stop} are not within an epoch of {size} samples")
    if size <= _SORTED_UP_TO:
        return _sorted_by_hash(size, seed, epoch)[start:stop]
    if start == stop:
        return np.empty(0, np.int64)
    first, last = start // _BLOCK, (stop - 1) // _BLOCK
    blocks = [_block(size, seed, epoch, number) for number in range(first, last + 1)]
    covering = blocks[0] if first == last else np.concatenate(blocks)
    return covering[start - first * _BLOCK : stop - first * _BLOCK]


@lru_cache(maxsize=_ORDERS_KEPT)
def _sorted_by_hash(size: int, seed: int, epoch: int) -> NDArray[np.int64]:
    order = np.argsort(hashed(np.arange(size), derive(seed, epoch))).astype(np.int64, copy=False)
    order.flags.writeable = False
    return order


@lru_cache(maxsize=_ORDERS_KEPT)
def _block(size: int, seed: int, epoch: int, number: int) -> NDArray[np.int64]:
    side = math.isqrt(size - 1) + 1
    keys = [derive(seed, epoch, round_) for round_ in range(_ROUNDS)]
    positions = np.arange(number * _BLOCK, min((number + 1) * _BLOCK, size), dtype=np.uint64)
    values = _feistel(positions, side, keys)
    # The network permutes range(side ** 2). Following its cycles until they return makes that range(size).
    while (outside := np.flatnonzero(values >= np.uint64(size))).size:
        values[outside] = _feistel(values[outside], side, keys)
    order = values.view(np.int64)
    order.flags.writeable = False
    return order


def _feistel(values: NDArray[np.uint64], side: int, keys: list[int]) -> NDArray[np.uint64]:
    modulus, half = np.uint64(side), np.uint64(32)
    left, right = np.divmod(values, modulus)
    for key in keys:
        # Scaling the hash's upper half and subtracting once stand in for two slow divisions.
        total = left + ((hashed(right, key) >> half) * modulus >> half)
        left, right = right, np.minimum(total, total - modulus)
    return left * modulus + right
