"""Which source of a mixture fills each position of an epoch. Saved cursors point into this order."""

from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray


def quotas(weights: Sequence[float], total: int) -> list[int]:
    """Whole numbers in proportion to the weights that add up to `total`, by largest remainder."""
    scale = total / sum(map(Fraction, weights), Fraction())
    exact = [Fraction(weight) * scale for weight in weights]
    counts = [int(share) for share in exact]
    by_remainder = sorted(range(len(exact)), key=lambda number: counts[number] - exact[number])
    for number in by_remainder[: total - sum(counts)]:
        counts[number] += 1
    return counts


def blend(counts: Sequence[int], start: int, stop: int) -> Iterator[tuple[int, range, NDArray[np.int64]]]:
    """For each source that has some of positions `start:stop`: its number, its draws, and where they go.

    A source's draws are spread evenly over the positions that the sources before it have left, as the steps
    of a line are over pixels. So every batch has nearly the proportions of the epoch.
    """
    free = np.arange(stop - start)
    total = sum(counts)
    for number, count in enumerate(counts):
        if start == stop:
            return
        draws = range(start * count // total, stop * count // total)
        if draws:
            taken = [((draw + 1) * total - 1) // count - start for draw in draws]
            yield number, draws, free[taken]
            free = np.delete(free, taken)
        start, stop, total = start - draws.start, stop - draws.stop, total - count
