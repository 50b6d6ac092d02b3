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
from gradwire.optim import optimizer_state
from tests.optim.reference import (
    adam,
    assert_matches,
    batch,
    both,
    compare,
    large_mlp,
    loss_of,
    mlp,
    share,
    simple_step,
)
from tests.support.jobs import wait_until
from tests.support.pool import shared_pool

OPTIMIZERS = [
    partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True),
    partial(optim.Adam, amsgrad=True, foreach=True),
    partial(optim.AdamW, fused=True),
    *(optim.Adadelta, optim.Adagrad, optim.Adamax, optim.ASGD, optim.NAdam, optim.RAdam, optim.Rprop),
    partial(optim.RMSprop, centered=True, momentum=0.5),
    optim.Adafactor,
]


def run(check, workers=3):
    return shared_pool(workers).run(check)


@pytest.mark.parametrize(
    ("workers", "env"), [(2, None), (3, None), (4, None), (3, {"GRADWIRE_TRANSPORT": "gloo"})]
)
def test_weights_match_one_process_and_reruns(workers, env, shard):
    def check():
        first, second = (compare(make_model=large_mlp, shard=shard, overlap=o)[0][0] for o in (True, None))
        assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)

    shared_pool(workers, env=env).run(check)


def test_every_torch_optimizer_with_its_state(shard):
    def check():
        for make in OPTIMIZERS:
            (_, optimizer), (_, plain) = compare(make_optimizer=make, shard=shard)
            assert isinstance(optimizer, type(plain)) and isinstance(optimizer, gw.DistributedOptimizer)
            optimizer.consolidate()
            assert_close(optimizer.state_dict()["state"], plain.state_dict()["state"])
            assert optimizer.state_dict()["param_groups"] == plain.state_dict()["param_groups"]

    run(check)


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


def test_line_search_takes_the_same_path_everywhere():
    lbfgs = partial(optim.LBFGS, max_iter=4, line_search_fn="strong_wolfe")
    run(lambda: compare(with_closure, make_optimizer=lbfgs, steps=2) and None)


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
        model[0].offset.register_post_accumulate_grad_hook(
            lambda _: wait_until(launched[0][0].done, "it") and None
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


@pytest.mark.parametrize("compression", ["fp16", "bf16"])
def test_compression_rounds_and_does_no_more(compression, shard):
    def check():
        sgd = partial(optim.SGD, lr=0.01)
        job, reference = compare(
            simple_step, large_mlp, sgd, tolerance=1e-3, compression=compression, shard=shard
        )
        assert not torch.allclose(job[0][2].weight, reference[0][2].weight, rtol=0, atol=1e-9)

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


def test_only_rank_0_has_loaded_a_checkpoint(shard):
    def check():
        torch.manual_seed(0)
        alone = nn.Sequential(mlp(), nn.BatchNorm1d(1)).double()
        plain = optim.AdamW(alone.parameters(), lr=0.02)
        simple_step(alone, plain, batch(0))
        model = nn.Sequential(mlp(), nn.BatchNorm1d(1)).double()
        optimizer = optim.AdamW(model.parameters())
        if gw.rank() == 0:
            model.load_state_dict(alone.state_dict())
            optimizer.load_state_dict(copy.deepcopy(plain.state_dict()))
        optimizer = gw.DistributedOptimizer(optimizer, model, shard=shard)
        assert_matches(model, alone, 0)
        simple_step(model.eval(), optimizer, share(batch(1)))
        simple_step(alone.eval(), plain, batch(1))
        assert_matches(model, alone)

    run(check)


def test_sharded_state_is_divided_guarded_and_reloadable():
    def check():
        (model, optimizer), (alone, plain) = compare(make_model=large_mlp, shard=True)
        held = sum(piece.state["exp_avg"].nbytes for piece in optimizer_state.state_pieces(optimizer))
        assert held < 0.34 * sum(parameter.nbytes for parameter in model.parameters())
        with pytest.raises(gw.UsageError, match="consolidate"):
            optimizer.state_dict()
        optimizer.consolidate()
        saved = optimizer.state_dict()
        resumed = gw.DistributedOptimizer(optim.Adam(model.parameters()), model, shard=True)
        resumed.load_state_dict(saved)
        simple_step(model, resumed, share(batch(9)))
        simple_step(alone, plain, batch(9))
        assert_matches(model, alone)
        with pytest.raises(gw.UsageError, match="newer optimizer"):
            optimizer.step()

    run(check)


class Normalised(optim.SGD):
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter.grad /= parameter.grad.norm()
        return super().step(closure)


class Renamed(optim.Adam):
    pass


def test_an_optimizer_that_may_not_be_sliced_is_refused_or_split_by_tensors():
    def check():
        for make in (Normalised, optim.LBFGS):
            with pytest.raises(gw.UsageError, match="shard=False"):
                both(make_optimizer=make, shard=True)
        compare(make_optimizer=Normalised, shard="tensors")
        compare(make_optimizer=Renamed, shard=True)

    run(check)


def test_different_models_are_named():
    def check():
        model = nn.Linear(2, 3 + (gw.rank() == 2))
        with pytest.raises(gw.MismatchError, match=r"rank 2 has weight: torch.float32 \(4, 2\)"):
            gw.DistributedOptimizer(adam(model.parameters()), model)

    run(check)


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
