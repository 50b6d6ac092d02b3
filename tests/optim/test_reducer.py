from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

import gradwire as gw
from tests.optim.reference import (
    assert_matches,
    batch,
    both,
    compare,
    large_mlp,
    loss_of,
    run,
    share,
    simple_step,
)
from tests.support.jobs import wait_until


def test_grad_is_the_mean_after_backward_or_else_absent(shard):
    def check():
        (model, _optimizer), (alone, _) = both(large_mlp, shard=shard)
        loss_of(model, share(batch(0))).backward()
        loss_of(alone, batch(0)).backward()
        for ours, theirs in zip(model.parameters(), alone.parameters(), strict=True):
            assert_close(ours.grad, None if shard else theirs.grad)

    run(check)


def test_buckets_are_reduced_while_backward_is_still_running():
    def check():
        (model, optimizer), _ = both(large_mlp)
        launched, hidden = optimizer._gradwire.reducer._launched, model[0](batch(0))
        hidden.register_hook(lambda _: wait_until(launched[0][0].done, "the first bucket") and None)
        model[1:](hidden).sum().backward()

    run(check)


def test_a_backward_that_fails_on_one_rank_is_an_error_on_all():
    def check():
        (model, optimizer), _ = both(bucket_bytes=100)
        hidden = model[0](batch(0))
        hidden.register_hook(lambda _: 1 / (gw.rank() != 1) and None)
        with pytest.raises(gw.MismatchError, match=r"failed midway on ranks \[1\]"):
            try:
                model[1:](hidden).sum().backward()
            except ZeroDivisionError:
                optimizer.zero_grad()

    run(check)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.tied, self.frozen = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 6)
        self.sometimes, self.never = nn.Linear(6, 1), nn.Linear(6, 1)
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.gain = nn.Parameter(torch.tensor(2.0))

    def forward(self, x, branch):
        hidden = self.tied(self.frozen(self.first(x)).tanh())
        return (self.sometimes(hidden) if branch else self.gain * hidden).square().mean()


@pytest.mark.parametrize("set_to_none", [True, False])
def test_tied_frozen_thawed_and_unused_parameters(shard, set_to_none):
    def check():
        (model, optimizer), (alone, plain) = both(Branches, shard=shard, bucket_bytes=64)
        for step in range(5):
            optimizer.zero_grad(set_to_none)
            plain.zero_grad(set_to_none)
            for network in (model, alone):
                network.frozen.requires_grad_(step > 2)
            model(share(batch(step)), branch=gw.rank() == step).backward()
            shares = enumerate(batch(step).tensor_split(3))
            (sum(alone(x, branch=rank == step) for rank, x in shares) / 3).backward()
            optimizer.step()
            plain.step()
        assert model.never.weight.grad is None
        assert_matches(model, alone)

    run(check)


def test_a_rank_that_runs_no_backward_still_gets_the_clipped_gradient():
    def check():
        (model, optimizer), (alone, plain) = both()
        if gw.rank():
            loss_of(model, batch(0)).backward()
        (loss_of(alone, batch(0)) * 2 / 3).backward()
        for network in (model, alone):
            nn.utils.clip_grad_norm_(network.parameters(), 0.01)
        optimizer.step()
        plain.step()
        assert_matches(model, alone)

    run(check)


class Offset(nn.Module):
    """With one sample, the offset's gradient is a view of one that backward goes on to read."""

    def __init__(self):
        super().__init__()
        self.layer, self.offset = nn.Linear(6, 40_000), nn.Parameter(torch.randn(40_000))

    def forward(self, x):
        return (self.layer(x).tanh() + self.offset.view(1, -1)).square()


def test_a_gradient_that_backward_still_reads_is_not_overwritten():
    def check():
        (model, optimizer), (alone, plain) = both(lambda: nn.Sequential(Offset()), bucket_bytes=1)
        optimizer._gradwire.reducer._buckets.reverse()  # so that the offset is not held back as the last
        optimizer._gradwire.reducer._bucket_of = {
            id(b[0]): n for n, b in enumerate(optimizer._gradwire.reducer._buckets)
        }
        launched = optimizer._gradwire.reducer._launched
        model[0].layer.register_forward_hook(
            lambda _, __, output: (
                output.register_hook(lambda _: wait_until(launched[0][0].done, "it") and None) and None
            )
        )
        simple_step(model, optimizer, share(batch(0, 2)))
        simple_step(alone, plain, batch(0, 2))
        assert_matches(model, alone)

    run(check, 2)


@pytest.mark.parametrize("make", [partial(optim.SGD, lr=0.1), optim.SparseAdam, optim.Adagrad])
def test_sparse_gradients(make, shard):
    def step(model, optimizer, x):
        optimizer.zero_grad()
        model((x.abs() * 5).long()).sin().mean().backward()
        assert shard or model.weight.grad.is_sparse
        optimizer.step()

    run(lambda: compare(step, lambda: nn.Embedding(30, 4, sparse=True), make, shard=shard) and None)


def test_channels_last_with_a_fused_optimizer(shard):
    def network():
        layers = nn.Unflatten(1, (2, 3, 1)), nn.Conv2d(2, 5000, (2, 1)), nn.Flatten(), nn.Linear(10_000, 1)
        return nn.Sequential(*layers).to(memory_format=torch.channels_last)

    run(
        lambda: (
            compare(make_model=network, make_optimizer=partial(optim.Adam, fused=True), shard=shard) and None
        )
    )


@pytest.mark.parametrize("compression", ["fp16", "bf16"])
def test_compression_rounds_and_does_no_more(compression, shard):
    def check():
        sgd = partial(optim.SGD, lr=0.01)
        job, reference = compare(
            simple_step, large_mlp, sgd, tolerance=1e-3, compression=compression, shard=shard
        )
        assert not torch.allclose(job[0][2].weight, reference[0][2].weight, rtol=0, atol=1e-9)

    run(check)
