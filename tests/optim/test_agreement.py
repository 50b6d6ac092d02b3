"""Ranks that have drifted apart are told so."""

import itertools

import pytest
import torch
from torch import optim

import gradwire as gw
from gradwire.optim.agreement import checksum
from tests.optim.reference import (
    assert_matches,
    batch,
    both,
    large_mlp,
    loss_of,
    mlp,
    run,
    sgd,
    share,
    simple_step,
)


def train(model, optimizer, steps):
    for step in range(steps):
        simple_step(model, optimizer, share(batch(step)))


@pytest.mark.parametrize(("key", "value"), [("lr", 0.5), ("lr", torch.tensor(0.5)), ("betas", (0.5, 0.9))])
def test_a_hyperparameter_is_named_before_it_is_used(shard, key, value):
    def check():
        (model, optimizer), _ = both(large_mlp, shard=shard)
        train(model, optimizer, 3)
        before = checksum(model.parameters())
        if gw.rank() == 1:
            optimizer.param_groups[0][key] = value
        with pytest.raises(
            gw.MismatchError, match=rf"{key} of parameter group 0: .*0\.5.* on rank 1.*scheduler"
        ):
            train(model, optimizer, 1)
        assert checksum(model.parameters()) == before

    run(check)


def test_a_rate_that_differs_only_during_the_step_is_found_by_the_next(shard):
    def check():
        (model, optimizer), _ = both(large_mlp, sgd, shard=shard)
        train(model, optimizer, 3)
        with pytest.raises(gw.MismatchError, match="disagree about lr"):
            for _ in range(2):
                loss_of(model, batch(0)).backward()
                optimizer.param_groups[0]["lr"] = 0.01 * (1 + gw.rank())
                optimizer.step()
                optimizer.param_groups[0]["lr"] = 0.1

    run(check)


@pytest.mark.parametrize("steps_before", [0, 3])
def test_loss_scales(shard, steps_before):
    def check():
        (model, optimizer), _ = both(large_mlp, sgd, shard=shard)
        train(model, optimizer, steps_before)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0 ** gw.rank())
        with pytest.raises(gw.MismatchError, match=r"the loss scale: 1\.0 on rank 0, 2\.0 on rank 1"):
            for _ in range(2 if steps_before else 1):
                optimizer.zero_grad()
                scaler.scale(loss_of(model, batch(0))).backward()
                scaler.step(optimizer)
                scaler.update()

    run(check)


def test_weights_that_one_rank_edits_are_named_unless_it_restores_them(shard):
    def check():
        (model, optimizer), (alone, plain) = both(large_mlp, sgd, shard=shard)
        for step in range(5):
            with torch.no_grad():
                for _ in range(2 if gw.rank() == 0 and step == 2 else 0):
                    model[2].weight.neg_()
            simple_step(model, optimizer, share(batch(step)))
            simple_step(alone, plain, batch(step))
        assert_matches(model, alone)
        with torch.no_grad():
            for _ in range(gw.rank() == 2):
                model[2].weight.neg_()
        with pytest.raises(
            gw.MismatchError, match=r"'2\.weight' differ .*: ranks 0, 1 against rank 2\. Likely"
        ):
            train(model, optimizer, 1)

    run(check)


def test_an_edit_that_torch_does_not_count_is_found_in_time():
    def check():
        (model, optimizer), _ = both()
        train(model, optimizer, 20)
        model[0].bias.data[3] += 1e-9 * gw.rank()
        with pytest.raises(gw.MismatchError, match=r"'0\.bias' differ"):
            train(model, optimizer, 30)

    run(check)


def test_a_layer_that_a_plain_optimizer_trains_is_named():
    def check():
        model = mlp().double()
        optimizer = gw.DistributedOptimizer(sgd(model[:3].parameters()), model)
        forgotten = sgd(model[4].parameters())
        with pytest.raises(gw.MismatchError, match=r"'4\.weight' differ.*plain optimizer"):
            for _ in range(2):
                train(model, optimizer, 1)
                forgotten.step()

    run(check)


def test_a_rank_that_has_joined_gets_the_error_too(shard):
    def check():
        (model, optimizer), _ = both(shard=shard)
        with pytest.raises(gw.MismatchError, match=r"on rank 1, 0\.5 on rank 2"), optimizer.join():
            for step in range(3 if gw.rank() else 0):
                if step == gw.rank() == 2:
                    optimizer.param_groups[0]["lr"] = 0.5
                simple_step(model, optimizer, batch(0))

    run(check)


def test_a_join_leaves_the_scalers_equal():
    def check():
        (model, optimizer), _ = both()
        scaler = torch.amp.GradScaler("cpu", init_scale=1.0, growth_interval=1)
        for _ in range(2):
            with optimizer.join():
                for _ in range(1 + gw.rank()):
                    optimizer.zero_grad()
                    scaler.scale(loss_of(model, batch(0))).backward()
                    scaler.step(optimizer)
                    scaler.update()
        assert scaler.get_scale() == 2**6

    run(check)


def test_groups_are_compared_only_within_themselves():
    def check():
        groups = gw.new_group([0]), gw.new_group([1, 2])
        (model, optimizer), _ = both(group=groups[gw.rank() > 0])
        optimizer.param_groups[0]["lr"] = 0.1 if gw.rank() else 0.2
        train(model, optimizer, 2)
        optimizer.param_groups[0]["lr"] = 0.1 * gw.rank()
        if gw.rank():
            with pytest.raises(gw.MismatchError, match=r"0\.1 on rank 1, 0\.2 on rank 2"):
                train(model, optimizer, 1)

    run(check)


def test_the_check_can_be_turned_off():
    def check():
        (model, optimizer), _ = both(make_optimizer=optim.SGD, check_agreement=False)
        optimizer.param_groups[0]["lr"] *= 1 + gw.rank()
        train(model, optimizer, 3)
        return checksum(model.parameters())

    assert len(set(run(check))) == 3


def test_the_checksum_sees_values_and_their_places_but_not_the_layout():
    values = torch.arange(6.0).view(2, 3)
    assert checksum([values]) == checksum([values.t().contiguous().t(), None, torch.empty(0)])
    others = [
        values,
        -values,
        values.flip(0),
        values.bfloat16(),
        values.to_sparse(),
        values[0, 1],
        values[:1, 2],
    ]
    assert all(checksum([a]) != checksum([b]) for a, b in itertools.combinations(others, 2))
