"""Ranks with unequal batches, or unequal numbers of them."""

from types import SimpleNamespace

import pytest
import torch
from torch import optim
from torch.testing import assert_close

import gradwire as gw
from tests.optim.reference import (
    assert_matches,
    batch,
    both,
    both_normalised,
    large_mlp,
    loss_of,
    mlp,
    sgd,
)
from tests.support.pool import shared_pool


def test_join_averages_over_the_ranks_still_training(shard):
    def check():
        (model, optimizer), (alone, plain) = both_normalised(shard=shard, bucket_bytes=64)
        schedulers = [optim.lr_scheduler.CosineAnnealingLR(each, 12) for each in (optimizer, plain)]

        def train(network, trainer, scheduler, x):
            trainer.zero_grad()
            loss_of(network, x).backward()
            trainer.clip_grad_norm_(0.1)
            trainer.step()
            scheduler.step()

        for counts in ([0, 4, 2], [2, 3, 1]):
            with optimizer.join():
                for step in range(counts[gw.rank()]):
                    train(model, optimizer, schedulers[0], batch(10 * step + gw.rank()))
                    active = [rank for rank in range(3) if counts[rank] > step]
                    assert gw.allreduce(torch.tensor(1.0 + gw.rank())) == 1 + sum(active) / len(active)
                    assert gw.allreduce(torch.tensor(gw.rank()), "min") == active[0]
            for step in range(max(counts)):
                x = torch.cat([batch(10 * step + rank) for rank in range(3) if counts[rank] > step])
                train(alone, plain, schedulers[1], x)
            assert_matches(model, alone, 1e-7 if shard else 1e-9)
            optimizer.consolidate()
            assert_close(optimizer.state_dict()["state"], plain.state_dict()["state"])

    shared_pool(3).run(check)


def test_join_with_a_scaler_and_an_overflow(shard):
    def check():
        (model, optimizer), (alone, plain) = both(large_mlp, sgd, shard=shard)
        scaler = torch.amp.GradScaler("cpu")
        with optimizer.join():
            for step in range(3 * gw.rank()):
                optimizer.zero_grad()
                scaler.scale(loss_of(model, batch(step)) * (torch.inf if step == 1 else 1)).backward()
                scaler.step(optimizer)
                scaler.update()
        for step in (0, 2):
            plain.zero_grad()
            loss_of(alone, batch(step)).backward()
            plain.step()
        assert_matches(model, alone)

    shared_pool(2).run(check)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_joined_rank_updates_the_same_unused_or_frozen_slices_as_the_others(set_to_none):
    def train(model, optimizer):
        for step in range(4):
            optimizer.zero_grad(set_to_none)
            model[4].requires_grad_(step != 2)
            (model[:3] if step == 1 else model)(batch(step)).square().mean().backward()
            optimizer.step()

    def check():
        (model, optimizer), (alone, plain) = both(mlp, sgd, shard=True, bucket_bytes=1)
        with optimizer.join():
            if gw.rank():
                train(model, optimizer)
        train(alone, plain)
        assert_matches(model, alone)

    shared_pool(2).run(check)


def test_a_skipped_step_counts_toward_whose_schedule_is_right():
    def train(model, optimizer, epochs):
        scaler = torch.amp.GradScaler("cpu")
        scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
        for gains in epochs:
            with optimizer.join():
                for gain in gains:
                    optimizer.zero_grad()
                    scaler.scale(gain * loss_of(model, batch(0))).backward()
                    scaler.step(optimizer)
                    scaler.update()
                    scheduler.step()

    def check():
        job, reference = both(mlp, sgd)
        train(*job, [[1, torch.inf][: 1 + gw.rank()], [1]])
        train(*reference, [[1, torch.inf], [1]])
        assert_matches(job[0], reference[0])

    shared_pool(2).run(check)


def test_a_collective_that_needs_the_joined_rank_is_an_error():
    def check():
        (_, optimizer), _ = both()
        with optimizer.join():
            if gw.rank():
                with pytest.raises(gw.MismatchError, match="rank 0 ran out of data"):
                    gw.allgather(torch.ones(1))

    shared_pool(2).run(check)


@pytest.mark.parametrize("synchronised_norm", [False, True])
def test_shares_are_weighted_by_their_samples(shard, synchronised_norm):
    def check():
        feed = SimpleNamespace(last_share=None)
        options = {"shard": shard, "feed": feed}
        (model, optimizer), (alone, plain) = (
            both_normalised(**options) if synchronised_norm else both(mlp, **options)
        )

        def backward(step, sizes):
            feed.last_share = (sizes[gw.rank()], sum(sizes))
            loss_of(model, batch(step, sum(sizes)).split(sizes)[gw.rank()]).backward()
            loss_of(alone, batch(step, sum(sizes))).backward()

        for step, sizes in enumerate([[4, 4, 4], [5, 1, 2], [1, 0, 1]]):
            optimizer.zero_grad()
            plain.zero_grad()
            with optimizer.no_sync():
                backward(step, sizes[::-1])
            backward(step + 10, sizes)
            optimizer.step()
            plain.step()
        assert_matches(model, alone)

    shared_pool(3).run(check)
