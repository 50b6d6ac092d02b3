import copy
import gc
import io
import warnings
import weakref
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gradwire as gw
from tests.optim.reference import (
    adam,
    assert_matches,
    batch,
    both,
    compare,
    large_mlp,
    loss_of,
    mlp,
    run,
    share,
    simple_step,
)
from tests.support.pool import shared_pool

OPTIMIZERS = [
    partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True),
    partial(optim.Adam, amsgrad=True, foreach=True),
    partial(optim.AdamW, fused=True),
    *(optim.Adadelta, optim.Adagrad, optim.Adamax, optim.ASGD, optim.NAdam, optim.RAdam, optim.Rprop),
    partial(optim.RMSprop, centered=True, momentum=0.5),
    optim.Adafactor,
]


# The two jobs that the other tests use come last, so that they stay up.
@pytest.mark.parametrize(
    ("workers", "env"), [(4, None), (3, {"GRADWIRE_TRANSPORT": "gloo"}), (2, None), (3, None)]
)
def test_weights_match_one_process_and_reruns(workers, env):
    def check(shard):
        first, second = (compare(make_model=large_mlp, shard=shard, overlap=o)[0][0] for o in (True, None))
        assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)

    for shard in (False, True):
        shared_pool(workers, env=env).run(check, shard)


def test_every_torch_optimizer_with_its_state(shard):
    def check():
        for make in OPTIMIZERS:
            (_, optimizer), (_, plain) = compare(make_optimizer=make, shard=shard)
            assert isinstance(optimizer, type(plain)) and isinstance(optimizer, gw.DistributedOptimizer)
            optimizer.consolidate()
            assert_close(optimizer.state_dict()["state"], plain.state_dict()["state"])
            assert optimizer.state_dict()["param_groups"] == plain.state_dict()["param_groups"]

    run(check)


def accumulate(model, optimizer, x):
    optimizer.zero_grad(set_to_none=False)
    with optimizer.no_sync():
        loss_of(model, x).backward()
    loss_of(model, x * 2).backward()
    loss_of(model, x * 3).backward()
    optimizer.step()


def only_no_sync(model, optimizer, x):
    model.zero_grad()
    with optimizer.no_sync():
        loss_of(model, x).backward()
    optimizer.step()


def discard_through_the_model(model, optimizer, x):
    loss_of(model, x * 2).backward()
    model[0].zero_grad()
    loss_of(model, x).backward()
    optimizer.step()
    model.zero_grad()


def clip(model, optimizer, x):
    optimizer.zero_grad()
    loss_of(model, x).backward()
    assert optimizer.clip_grad_norm_(0.05) > 0.05
    assert optimizer.clip_grad_norm_(0.0001, torch.inf) > 0.0001
    optimizer.step()


def by_hand(model, optimizer, x):
    parameters = list(model.parameters())
    for parameter, gradient in zip(
        parameters, torch.autograd.grad(loss_of(model, x), parameters), strict=True
    ):
        parameter.grad = gradient
    optimizer.step()


def by_hand_after_a_discarded_backward(model, optimizer, x):
    loss_of(model, x * 2).backward()
    optimizer.zero_grad()
    by_hand(model, optimizer, x)


def with_closure(model, optimizer, x):
    def closure():
        optimizer.zero_grad()
        loss = loss_of(model, x)
        loss.backward()
        return loss

    optimizer.step(closure)


def checkpointed(model, optimizer, x):
    """The middle layer is used in two reentrant segments, so its gradient arrives twice."""
    optimizer.zero_grad()
    hidden = model[:2](x)
    halves = [checkpoint(model[2:], hidden * scale, use_reentrant=True) for scale in (1, 2)]
    (halves[0] - halves[1].sin()).square().mean().backward()
    optimizer.step()


def after_a_failed_backward(model, optimizer, x):
    hidden = model[0](x)
    hidden.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model[1:](hidden).sum().backward()
    simple_step(model, optimizer, x)


def replaced_data(model, optimizer, x):
    for parameter in model.parameters():
        parameter.data = parameter.data * 0.9
    simple_step(model, optimizer, x)


@pytest.mark.parametrize(
    "step",
    [
        *(accumulate, only_no_sync, discard_through_the_model, clip, by_hand, with_closure, checkpointed),
        *(by_hand_after_a_discarded_backward, after_a_failed_backward, replaced_data),
    ],
)
def test_training_loops_as_people_write_them(step, shard):
    run(lambda: compare(step, shard=shard, bucket_bytes=100) and None)


def test_line_search_takes_the_same_path_everywhere():
    lbfgs = partial(optim.LBFGS, max_iter=4, line_search_fn="strong_wolfe")
    run(lambda: compare(with_closure, make_optimizer=lbfgs, steps=2) and None)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("unscale", [False, True])
def test_ranks_skip_an_overflow_together(shard, fused, unscale):
    def check():
        torch.manual_seed(0)
        model = mlp()
        alone = copy.deepcopy(model)
        optimizer = gw.DistributedOptimizer(
            optim.SGD(model.parameters(), 0.1, fused=fused), model, shard=shard
        )
        plain, scaler = optim.SGD(alone.parameters(), 0.1), torch.amp.GradScaler("cpu", init_scale=256.0)
        for step in range(3):
            x = batch(step).float()
            model.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = loss_of(model, share(x))
            if step == 1 and gw.rank() == 2:
                loss = loss + model[0].weight[0, 0] * torch.inf  # reaches only rank 0's slice
            scaler.scale(loss).backward()
            if unscale:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            if step != 1:
                simple_step(alone, plain, x)
        assert scaler.get_scale() == 128
        assert_matches(model, alone, 1e-3)

    run(check)


def test_schedulers_hooks_and_added_groups(shard):
    def check():
        def train(distributed):
            torch.manual_seed(gw.rank() * distributed)
            model = mlp().double()
            late = nn.Parameter(torch.randn(3, dtype=torch.float64))
            optimizer, calls = adam(model.parameters()), []
            optimizer.register_step_post_hook(lambda *_: calls.append(1))
            schedulers = [optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]
            if distributed:
                optimizer = gw.DistributedOptimizer(optimizer, model, shard=shard)
            schedulers.append(optim.lr_scheduler.StepLR(optimizer, 2))
            optimizer.add_param_group({"params": late, "lr": 0.3})
            with pytest.raises(ValueError, match="more than one"):
                optimizer.add_param_group({"params": late})
            for step in range(4):
                x = share(batch(step)) if distributed else batch(step)
                simple_step(lambda x: model(x) * late.sum(), optimizer, x)
                for scheduler in schedulers:
                    scheduler.step()
            assert len(calls) == 4
            model.late = late
            return model

        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert_matches(train(True), train(False))

    run(check)


def test_compiled_model(shard):
    def check():
        (model, optimizer), (alone, plain) = both(shard=shard)
        compiled = torch.compile(model, backend="aot_eager")
        for step in range(2):
            simple_step(compiled, optimizer, share(batch(step)))
            simple_step(alone, plain, batch(step))
        assert_matches(model, alone)

    run(check, 2)


def test_copies_are_ordinary_and_nothing_leaks(shard):
    def check():
        (model, optimizer), _ = compare(shard=shard)
        file = io.BytesIO()
        torch.save(model, file)
        assert b"gradwire" not in file.getvalue()
        if gw.rank() == 0:
            twin = copy.deepcopy(model)
            loss_of(twin, batch(0)).backward()
            twin.zero_grad()
            assert twin[0].weight.grad is None
            assert shard or type(copy.deepcopy(optimizer)) is optim.Adam
        weight = weakref.ref(model[0].weight)
        gc.disable()
        try:
            del optimizer
            if gw.rank() == 0:
                loss_of(model, batch(0)).backward()
            del model
            assert weight() is None
        finally:
            gc.enable()

    run(check)


def test_a_subgroup_trains_by_itself(shard):
    def check():
        if gw.rank() != 1:
            (model, optimizer), (alone, plain) = both(shard=shard, group=[0, 2])
            simple_step(model, optimizer, batch(0).tensor_split(2)[gw.rank() // 2])
            simple_step(alone, plain, batch(0))
            assert_close(model.state_dict(), alone.state_dict())

    run(check)


def test_alone(shard):
    compare(clip, shard=shard)
    gw.shutdown()


@pytest.mark.gpu
def test_on_gpus(shard):
    def check():
        def step(model, optimizer, x):
            clip(model, optimizer, x.to(gw.device()))

        model = gw.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(nn.BatchNorm1d(6), large_mlp()))
        model.double().to(gw.device())
        optimizer = gw.DistributedOptimizer(adam(model.parameters()), model, shard=shard)
        _, (alone, plain) = both(lambda: nn.Sequential(nn.BatchNorm1d(6), large_mlp()))
        alone.load_state_dict(model.state_dict())
        for number in range(3):
            step(model, optimizer, share(batch(number)))
            clip(alone, plain, batch(number))
        assert_matches(model.cpu(), alone)

    run(check, 2)


def test_horovods_wrapper_outlives_the_optimizer_that_it_wraps():
    def check():
        import horovod.torch as hvd

        hvd.init()
        try:
            (model, optimizer), (alone, plain) = both()
            optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
            gc.collect()
            for step in range(3):
                simple_step(model, optimizer, batch(step))
                simple_step(alone, plain, batch(step))
            assert_matches(model, alone)
        finally:
            hvd.shutdown()

    run(check, 1)
