"""What each backward pass counts for, and gradients that the script makes or edits itself."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import gradwire as gw
from tests.optim.reference import (
    assert_matches,
    batch,
    both,
    both_normalised,
    compare,
    large_mlp,
    loss_of,
    mlp,
    run,
    sgd,
    share,
    simple_step,
)

# By step, pass and rank.
COUNTS = [[[9, 1, 2]], [[0, 5, 1], [7, 0, 1], [2, 0, 30]], [[0, 0, 0], [3, 1, 0]], [[4, 0, 2], [0, 0, 0]]]


def passes(step):
    """This rank's batches, and all ranks' together."""
    everyones = [batch(10 * step + n, sum(counts)).split(counts) for n, counts in enumerate(COUNTS[step])]
    return [each[gw.rank()] for each in everyones], torch.cat([x for each in everyones for x in each])


def set_by_hand(model, loss, *, adds=False):
    parameters = list(model.parameters())
    for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
        if adds and parameter.grad is not None:
            parameter.grad += gradient
        else:
            parameter.grad = gradient


def reentrant_loss(model, x):
    hidden = model[:2](x)
    return sum(checkpoint(model[2:], hidden * scale, use_reentrant=True) for scale in (1, 2)).square().mean()


@pytest.mark.parametrize("how", ["no_sync", "synced", "two losses", "reentrant", "scaled", "by hand"])
def test_weighted_gives_the_mean_over_all_ranks_and_passes(shard, how):
    def check():
        (model, optimizer), (alone, plain) = both(mlp, sgd, shard=shard, bucket_bytes=100)
        scaler = torch.amp.GradScaler("cpu", enabled=how == "scaled")
        loss = reentrant_loss if how == "reentrant" else loss_of
        for step in range(len(COUNTS)):
            own, whole = passes(step)
            for number, x in enumerate(own, 1):
                is_local = how in ("no_sync", "scaled") and number < len(own)
                with (
                    optimizer.no_sync() if is_local else nullcontext(),
                    optimizer.weighted(torch.tensor(len(x))),
                ):
                    if how == "by hand":
                        set_by_hand(model, loss(model, x), adds=True)
                        continue
                    scaler.scale(loss(model, x) * (1 if len(x) else torch.nan)).backward()
                    if how == "two losses":
                        loss(model, 2 * x).backward()
            scaler.unscale_(optimizer)
            (loss(alone, whole) + (loss(alone, 2 * whole) if how == "two losses" else 0)).backward()
            assert_close(optimizer.clip_grad_norm_(0.5), plain.clip_grad_norm_(0.5))
            scaler.step(optimizer)
            scaler.update()
            plain.step()
            model.zero_grad(set_to_none=step % 2 == 0)
            plain.zero_grad()
        assert_matches(model, alone)

    run(check)


def test_weighted_around_whole_steps_with_batch_norm_and_join(shard):
    def check():
        (model, optimizer), (alone, plain) = both_normalised(shard=shard)
        with optimizer.join():
            for step in range(gw.rank() + 1):
                with optimizer.weighted(2 + 3 * gw.rank()):
                    simple_step(model, optimizer, batch(step + 10 * gw.rank(), 2 + 3 * gw.rank()))
        for step in range(3):
            simple_step(alone, plain, torch.cat([batch(step + 10 * r, 2 + 3 * r) for r in range(step, 3)]))
        assert_matches(model, alone)

    run(check)


def test_weighted_on_one_rank_alone_and_after_a_discarded_pass():
    def check():
        (model, optimizer), (alone, plain) = both()
        with optimizer.weighted(100):
            loss_of(model, batch(5)).backward()
        model.zero_grad(set_to_none=False)
        for x in batch(0).split([3, 9]):
            with optimizer.weighted(len(x)):
                loss_of(model, x).backward()
        optimizer.step()
        simple_step(alone, plain, batch(0))
        assert_matches(model, alone)

    run(check, 1)
    run(check)


def test_weighted_adds_no_round(shard):
    def check():
        (model, optimizer), _ = both(shard=shard, check_agreement=False)
        engine, rounds = optimizer._gradwire.group.communicator.engine, {False: [], True: []}
        for step in range(40):
            before = engine._serial
            with optimizer.weighted(1 + gw.rank()) if step % 2 else nullcontext():
                simple_step(model, optimizer, batch(step))
            rounds[step % 2].append(engine._serial - before)
        assert min(rounds[True]) == min(rounds[False]) == (3 if shard else 1)

    run(check)


def test_weighted_refuses_what_has_no_mean():
    def check():
        (model, optimizer), _ = both()
        for count in (-1, float("nan"), "3", None, torch.ones(2)):
            with pytest.raises(gw.UsageError, match="one number"), optimizer.weighted(count):
                pass
        with optimizer.weighted(1), pytest.raises(gw.UsageError, match="already"), optimizer.weighted(1):
            pass
        optimizer.zero_grad()
        loss_of(model, batch(0)).backward()
        with pytest.raises(gw.UsageError, match="outside weighted"), optimizer.weighted(2):
            loss_of(model, batch(0)).backward()
        optimizer.zero_grad()
        block = optimizer.weighted(2) if gw.rank() else nullcontext()
        with pytest.raises(gw.MismatchError, match="on every rank"), block:
            loss_of(model, batch(0)).backward()
        with pytest.raises(gw.UsageError, match="not a TensorDataset"):
            both(feed=TensorDataset(batch(0)))

    run(check)


@pytest.mark.parametrize("counts", [False, True])
def test_a_loop_that_fetches_ahead_from_a_padded_feed(shard, counts):
    def check():
        data = batch(0, 16)
        feed = gw.Feed(TensorDataset(data), global_batch_size=7, empty_share="pad")
        (model, optimizer), (alone, plain) = both(shard=shard, feed=feed)
        for (x,) in list(feed):
            with optimizer.weighted(len(x)) if counts else nullcontext():
                loss_of(model, x).backward()
        optimizer.step()
        sum(loss_of(alone, x) for x in data.split(16 if counts else 7)).backward()
        plain.step()
        assert_matches(model, alone)

    run(check)


def replaced_after_backward(model, optimizer, x):
    loss_of(model, 2 * x).backward()
    model.zero_grad()
    set_by_hand(model, loss_of(model, x))
    optimizer.step()
    optimizer.zero_grad()


def added_before_backward(model, optimizer, x):
    optimizer.zero_grad()
    set_by_hand(model, loss_of(model, 2 * x))
    loss_of(model, x).backward()
    optimizer.step()


def added_after_backward(model, optimizer, x):
    optimizer.zero_grad()
    loss_of(model, x).backward()
    set_by_hand(model, loss_of(model, 2 * x), adds=True)
    optimizer.clip_grad_norm_(0.1)
    optimizer.step()


def added_through_data(model, optimizer, x):
    optimizer.zero_grad()
    loss_of(model, x).backward()
    if (bias := model[0].bias).grad is None:
        bias.grad = torch.zeros_like(bias)
    bias.grad.data += x.mean()
    optimizer.step()


def expanded(model, optimizer, x):
    optimizer.zero_grad()
    model[0].weight.grad = x.mean().expand(model[0].weight.shape)
    optimizer.step()


def masked_by_hooks(model, optimizer, x):
    def mask(parameter):
        parameter.grad[0] = 0

    hooks = [model[2].weight.register_hook(lambda gradient: gradient.triu())]
    hooks += [each.register_post_accumulate_grad_hook(mask) for each in model.parameters()]
    optimizer.zero_grad()
    with optimizer.no_sync():
        loss_of(model, x).backward()
    loss_of(model, 2 * x).backward()
    optimizer.step()
    for hook in hooks:
        hook.remove()


@pytest.mark.parametrize(
    "step",
    [
        replaced_after_backward,
        added_before_backward,
        added_after_backward,
        added_through_data,
        expanded,
        masked_by_hooks,
    ],
)
def test_a_step_uses_the_mean_however_grad_was_made(shard, step):
    def check():
        compare(step, mlp, sgd, steps=12, shard=shard, bucket_bytes=100)
        sizes = [1, 8, 3]
        feed = SimpleNamespace(last_share=(sizes[gw.rank()], 12))
        (model, optimizer), (alone, plain) = both(mlp, sgd, shard=shard, feed=feed)
        for number in range(12):
            step(model, optimizer, batch(number).split(sizes)[gw.rank()])
            step(alone, plain, batch(number))
        assert_matches(model, alone)

    run(check)


def test_late_in_training_grad_may_be_replaced_or_harmlessly_touched_by_one_rank():
    def check():
        (model, optimizer), (alone, plain) = compare(make_model=large_mlp, make_optimizer=sgd, steps=3)
        for network, trainer, part in ((model, optimizer, share), (alone, plain, lambda x: x)):
            trainer.zero_grad()
            loss_of(network, part(batch(0))).backward()
            if gw.rank() == 0:
                nn.utils.clip_grad_norm_(network.parameters(), torch.inf)
            trainer.step()
            for number in range(3):
                replaced_after_backward(network, trainer, part(batch(number)))
        assert_matches(model, alone)

    run(check)


def test_a_conjugate_gradient_keeps_its_value(shard):
    def step(model, optimizer, x):
        optimizer.zero_grad()
        (model[0].conj() * torch.complex(x[:, :1], x[:, 1:2]).mean()).real.sum().backward()
        optimizer.step()

    def make():
        return nn.ParameterList([torch.zeros(40_000, dtype=torch.complex128)])

    run(lambda: compare(step, make, sgd, steps=2, shard=shard) and None)


def test_a_model_converted_after_wrapping(shard):
    def check():
        job, reference = both(mlp, sgd, shard=shard)
        for (model, optimizer), x in ((job, share(batch(0))), (reference, batch(0))):
            model[2:].float()
            for _ in range(2):
                optimizer.zero_grad()
                model[2:](model[:2](x).float()).square().mean().backward()
                optimizer.step()
        assert_matches(job[0], reference[0], 1e-6)

    run(check)


def test_a_scaler_sees_the_mean_of_gradients_that_no_backward_has_averaged(shard):
    def check():
        (model, optimizer), (alone, plain) = both(mlp, sgd, shard=shard)
        scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
        for step in range(3):
            optimizer.zero_grad()
            with optimizer.no_sync():
                overflow = torch.inf if step == gw.rank() == 1 else 1
                scaler.scale(loss_of(model, share(batch(step))) * overflow).backward()
            scaler.step(optimizer)
            scaler.update()
            if step != 1:
                simple_step(alone, plain, batch(step))
        assert scaler.get_scale() == 4
        assert_matches(model, alone)

    run(check)


def test_torchs_clipping_refuses_sharded_gradients():
    def check():
        (model, optimizer), (alone, _) = both(shard=True)
        for network in (model, alone):
            loss_of(network, batch(0)).backward()
        assert nn.utils.clip_grad_norm_(alone.parameters(), 1) > 0
        for parameters in (model.parameters(), optimizer.param_groups[0]["params"]):
            with pytest.raises(gw.UsageError, match=r"optimizer\.clip_grad_norm_"):
                nn.utils.clip_grad_norm_(parameters, 1)

    run(check)
