from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gradwire as gw
from tests.optim.reference import (
    assert_matches,
    batch,
    both_normalised,
    sgd,
    share,
    simple_step,
)
from tests.support.pool import shared_pool


def test_batch_norm_forgets_the_feed_of_an_earlier_optimizer():
    def check():
        feed = SimpleNamespace(last_share=(gw.rank(), 3))  # a feed keeps the share of its last batch
        (model, _), (alone, plain) = both_normalised(feed=feed)
        simple_step(model, gw.DistributedOptimizer(sgd(model.parameters()), model), share(batch(0)))
        simple_step(alone, plain, batch(0))
        assert_matches(model, alone)

    shared_pool(3).run(check)


@pytest.mark.parametrize("options", [{}, {"affine": False, "momentum": None}, {"track_running_stats": False}])
def test_sync_batch_norm_equals_one_batch_norm_on_all_samples(options):
    def check():
        torch.manual_seed(0)
        sizes, whole = [5, 0, 1], (torch.randn(6, 3, 2, 2, dtype=torch.float64) + 1e4).requires_grad_()
        own = whole.detach().split(sizes)[gw.rank()].requires_grad_()
        norm, plain = gw.SyncBatchNorm(3, **options).double(), nn.BatchNorm2d(3, **options).double()
        output, expected = norm(own), plain(whole)
        output.sin().sum().backward()
        expected.sin().sum().backward()
        assert_close(output, expected.split(sizes)[gw.rank()])
        assert_close(own.grad, whole.grad.split(sizes)[gw.rank()])
        assert_close(norm.state_dict(), plain.state_dict())
        for ours, theirs in zip(norm.parameters(), plain.parameters(), strict=True):
            assert_close(gw.allreduce(ours.grad, "sum"), theirs.grad)
        halved = torch.randn(4, 3, dtype=torch.bfloat16, requires_grad=True)
        gw.SyncBatchNorm(3, **options)(halved).sum().backward()
        assert halved.grad.dtype is torch.bfloat16
        if gw.rank() == 0:
            assert_close(norm.eval()(own), plain.eval()(own))

    shared_pool(3).run(check)
