import pytest

import gradwire as gw
from tests.support.pool import shared_pool


@pytest.mark.parametrize("total", [0, 2, 10, 200_003])
def test_the_sampler_neither_pads_nor_drops(total):
    def check():
        sampler = gw.Sampler(range(total), seed=3)
        first = list(sampler)
        sampler.set_epoch(1)
        assert len(first) == len(sampler)
        return first, list(sampler), list(gw.Sampler(range(total), shuffle=False))

    first, second, in_order = zip(*shared_pool(3).run(check), strict=True)
    for shares in (first, second, in_order):
        assert sorted(index for indices in shares for index in indices) == list(range(total))
    assert total < 10 or first != second
