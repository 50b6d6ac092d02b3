import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradwire.feed.sampling.order import MAX_SIZE, shuffled


@pytest.mark.parametrize("size", [0, 1, 2, 97, 65536, 65537, 257 * 257, 100_003])
def test_every_index_appears_once(size):
    assert np.array_equal(np.sort(shuffled(size, 3, 1, 0, size)), np.arange(size))


@given(st.sampled_from([50, 70_000]), st.floats(0, 1), st.floats(0, 1))
def test_a_stretch_is_a_slice_of_the_whole(size, a, b):
    start, stop = sorted([int(a * size), int(b * size)])
    assert np.array_equal(shuffled(size, 1, 2, start, stop), shuffled(size, 1, 2, 0, size)[start:stop])


def test_seeds_and_epochs_are_not_interchangeable():
    orders = {tuple(shuffled(50, seed, epoch, 0, 50)) for seed in range(5) for epoch in range(5)}
    assert len(orders) == 25


def test_small_orders_are_uniform():
    counts = Counter(tuple(shuffled(4, 0, epoch, 0, 4)) for epoch in range(4800))
    assert len(counts) == 24
    assert sum((count - 200) ** 2 / 200 for count in counts.values()) < 49.7  # chi-squared at p = 0.001


def test_large_orders_mix_like_a_uniform_shuffle():
    size = 200_000
    order = shuffled(size, 0, 0, 0, size)
    for before, after in [(np.arange(size), order), (order[:-1], order[1:])]:
        table = np.histogram2d(before, after, bins=20)[0]
        assert ((table - 500) ** 2 / 500).sum() < 450  # chi-squared at p = 0.001


@pytest.mark.parametrize("size", [10**9, MAX_SIZE])
def test_a_huge_order_takes_constant_memory(size):
    tracemalloc.start()
    stretch = shuffled(size, 0, 0, size - 1000, size)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 << 20
    assert len(set(stretch)) == 1000 and 0 <= stretch.min() < size / 50 and 0.98 * size < stretch.max() < size


def test_positions_outside_the_epoch_are_refused():
    with pytest.raises(IndexError):
        shuffled(10, 0, 0, 5, 11)
