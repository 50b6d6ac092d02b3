import copy
import gc
import weakref
from operator import attrgetter
from unittest import mock

import pytest
import torch
from torch import nn

import gradwire as gw
from gradwire.kv.client.client import Client
from gradwire.kv.client.values import Absent
from gradwire.kv.trainer import early_pushes
from tests.kv.helpers import seeded

ONE_PROCESS = [
    {"kvstore": None},
    {},
    {"kvstore": "local", "update_on_kvstore": True},
    {"kvstore": "dist_async"},
]
CLUSTER = [
    {"kvstore": "dist_sync"},
    {"kvstore": "dist_sync", "update_on_kvstore": False},
    {"kvstore": "horovod"},
]


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def loss_of(model, step, share=slice(None)):
    return model(seeded(step, 12, 4)[share]).square().sum()


def assert_same_weights(model, reference):
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def reference(rates, before_step=lambda model: None):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=1, weight_decay=0.01)
    for step, optimizer.param_groups[0]["lr"] in enumerate(rates):
        optimizer.zero_grad()
        (loss_of(model, step) / 12).backward()
        before_step(model)
        optimizer.step()
    return model


@pytest.mark.parametrize("options", ONE_PROCESS)
@pytest.mark.parametrize(
    "zero", [lambda m: None, nn.Module.zero_grad, lambda m: m.zero_grad(set_to_none=False)]
)
def test_equals_torch_with_or_without_zero_grad_and_accumulates_between_steps(options, zero):
    model = network()
    trainer = gw.kv.Trainer(model.parameters(), "sgd", {"wd": 0.01}, **options)
    for step, rate in enumerate([0.1, 0.1, 0.02]):
        zero(model)
        trainer.set_learning_rate(rate)
        loss_of(model, step, slice(5)).backward()
        loss_of(model, step, slice(5, None)).backward()
        trainer.step(12)
    assert trainer.learning_rate == 0.02
    assert_same_weights(model, reference([0.1, 0.1, 0.02]))


@pytest.mark.parametrize("options", CLUSTER)
@pytest.mark.slow
def test_workers_sum_start_from_rank_0_and_follow_a_schedule(any_pool, options):
    def work():
        model, size = network(gw.rank()), gw.size()
        optimizer = gw.kv.optimizer(
            "sgd", wd=0.01, rescale_grad=1 / size, lr_scheduler=lambda count: 0.1 / count
        )
        trainer = gw.kv.Trainer(model, optimizer, **options)
        share = slice(gw.rank(), 12 if gw.rank() == size - 1 else gw.rank() + 1)  # very uneven
        with mock.patch.object(early_pushes, "BUCKET_BYTES", 64):
            for step in range(3):
                loss_of(model, step, share).backward()
                trainer.step(len(range(12)[share]))
        return model

    models = any_pool.run(work)
    assert_same_weights(models[0], reference([0.1, 0.1 / 2, 0.1 / 3]))
    assert all(torch.equal(model[0].weight, models[0][0].weight) for model in models)


def test_pushes_overlap_backward_and_a_later_edit_still_counts(pool):
    def work():
        model = network()
        trainer = gw.kv.Trainer(model, "sgd", {"learning_rate": 0.1, "wd": 0.01}, "dist_sync")
        during_backward, staged = [], []

        def wait_for_last_layer(_):
            during_backward.append(
                [key for _, sent in trainer._parameters._early_pushes._sent for key in sent.result(30)]
            )

        with (
            mock.patch.object(early_pushes, "BUCKET_BYTES", 1),
            mock.patch.object(Client, "push", autospec=True, side_effect=Client.push) as push,
        ):
            for step in range(4):
                hidden = model[:2](seeded(step, 12, 4)[gw.rank() :: 2])
                if step == 1:
                    model[0].weight.register_hook(wait_for_last_layer)
                model[2](hidden).square().sum().backward()
                if step == 2:
                    wait_for_last_layer(None)
                    model[2].weight.grad.data.zero_()
                trainer.step(12)
                staged.append(sum(value is Absent.STAGED for value in push.call_args.args[1].values()))
        return model, during_backward[0], staged

    steps = iter(range(4))
    expected = reference([0.1] * 4, lambda model: next(steps) == 2 and model[2].weight.grad.zero_())
    for model, sent_early, staged in pool.run(work):
        assert {2, 3} <= set(sent_early)
        assert staged == [0, 4, 3, 0]
        assert_same_weights(model, expected)


@pytest.mark.parametrize("name", ["dist_sync", "horovod"])
def test_allreduce_grads_leaves_the_sum_to_clip(pool, name):
    def work():
        model = network()
        trainer = gw.kv.Trainer(
            model, "sgd", {"learning_rate": 0.1, "wd": 0.01}, name, update_on_kvstore=False
        )
        loss_of(model, 9).backward()
        with pytest.raises(gw.UsageError, match="allreduce_grads"):
            trainer.update(12)
        trainer.allreduce_grads()  # and then dropped, as after an overflow
        for step in range(3):
            loss_of(model, step, slice(gw.rank(), None, 2)).backward()
            trainer.allreduce_grads()
            nn.utils.clip_grad_norm_(model.parameters(), 0.12)
            (trainer.update if step else trainer.step)(12)
        return model

    expected = reference([0.1] * 3, lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.01))
    for model in pool.run(work):
        assert_same_weights(model, expected)


@pytest.mark.parametrize("options", CLUSTER)
def test_stale_gradients_raise_or_add_nothing(pool, options):
    def work():
        params = {name: nn.Parameter(torch.ones(1)) for name in ("all", "one", "none")}
        trainer = gw.kv.Trainer(params, "sgd", {"learning_rate": 0.5, "wd": 1}, **options)
        (0 * sum(params.values())).backward()
        trainer.step(1)
        params["none"].grad.zero_()
        (params["all"] + (params["one"] if gw.rank() else 0)).backward()
        with pytest.raises(gw.UsageError, match=r"'none' \(number 1\) has had no backward pass"):
            trainer.step(1)
        trainer.step(1, ignore_stale_grad=True)
        return [param.item() for param in params.values()]

    assert pool.run(work) == [[-0.75, -0.25, 0.5]] * 2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "edited", [lambda weight: weight.detach(), attrgetter("data")], ids=["detach", "data"]
)
@pytest.mark.parametrize("options", CLUSTER)
def test_multipliers_frozen_parameters_and_edited_weights(pool, options, edited, device):
    def work():
        scaled, clamped, frozen = (nn.Parameter(torch.ones(1, device=device), n < 2) for n in range(3))
        scaled.lr_mult, scaled.wd_mult = 2, 0
        trainer = gw.kv.Trainer([scaled, clamped, frozen], "sgd", {"learning_rate": 1, "wd": 1}, **options)
        frozen += gw.rank() == 0
        for _ in range(2):
            (scaled + clamped * clamped).backward()
            trainer.step(1)
            last = clamped.item()
            edited(clamped).clamp_(-0.5, 0.5)
        return scaled.item(), last, frozen.item()

    assert pool.run(work) == [(-7, 2, 2)] * 2


def test_an_edit_through_data_under_dist_async_is_not_undone_in_silence():
    weight = nn.Parameter(torch.zeros(1))
    trainer = gw.kv.Trainer([weight], "sgd", {"learning_rate": 1}, "dist_async")
    weight.sum().backward()
    trainer.step(1)
    weight.data.fill_(5)
    weight.sum().backward()
    with pytest.warns(UserWarning, match="servers own the weights"):
        trainer.step(1)
    assert weight.item() == -2


def test_async_workers_take_unequal_numbers_of_steps(any_pool):
    def work():
        weight = nn.Parameter(torch.zeros(1))
        store = gw.kv.create("dist_async", staleness=1)
        trainer = gw.kv.Trainer([weight], "sgd", {"learning_rate": 1}, store)
        for _ in range(2 + 3 * gw.rank()):
            weight.sum().backward()
            trainer.step(1)
        store.barrier()
        weight.sum().backward()
        weight.detach().zero_()
        with pytest.raises(gw.UsageError, match="servers own the weights"):
            trainer.step(1)
        return store.pull(0).item()

    assert set(any_pool.run(work)) == {-sum(2 + 3 * rank for rank in range(any_pool.workers))}


@pytest.mark.parametrize("on_store", [True, False])
def test_compression_params(pool, on_store):
    def work():
        weight = nn.Parameter(torch.zeros(1))
        trainer = gw.kv.Trainer(
            [weight], "sgd", {"learning_rate": 1}, "dist_sync", {"type": "2bit"}, on_store
        )
        history = []
        with mock.patch.object(early_pushes, "BUCKET_BYTES", 1):
            for step in range(4):
                for _ in range(1 + (step == 2)):  # the second pass replaces a gradient that was staged
                    (0.2 * weight).sum().backward()
                trainer.step(1)
                history.append(weight.item())
        return history

    assert pool.run(work) == [[0, 0, -1, -2]] * 2


@pytest.mark.parametrize("options", ONE_PROCESS)
def test_sparse_gradients_are_lazy_like_sparse_adam(options):
    layer = nn.Embedding(9, 3, sparse=True)
    expected = copy.deepcopy(layer)
    trainer, optimizer = (
        gw.kv.Trainer(layer, "adam", **options),
        torch.optim.SparseAdam(expected.parameters()),
    )
    for ids in torch.tensor([[1, 1, 4], [4, 0, 8]]):
        optimizer.zero_grad()
        (layer(ids).square().sum() + expected(ids).square().sum()).backward()
        trainer.step(1)
        optimizer.step()
    assert_same_weights(layer, expected)


@pytest.mark.parametrize("options", ONE_PROCESS[:3])
def test_half_precision_and_strided_parameters(options):
    half, strided = nn.Parameter(torch.ones(2, dtype=torch.bfloat16)), nn.Parameter(torch.ones(3, 2).t())
    trainer = gw.kv.Trainer([half, strided], "sgd", {"learning_rate": 1 / 1024}, **options)
    for _ in range(64):
        (half.sum() + strided[0].sum()).backward()
        trainer.step(1)
    assert (half.tolist(), strided.tolist()) == ([0.9375] * 2, [[0.9375] * 3, [1] * 3])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: gw.kv.Trainer(p, "sgd", kvstore="dist_async", update_on_kvstore=False), "needs update_on"),
        (lambda p: gw.kv.Trainer(p, "sgd", kvstore="horovod", update_on_kvstore=True), "runs optimizers"),
        (lambda p: gw.kv.Trainer(p, "sgd", kvstore=None, update_on_kvstore=True), "runs optimizers"),
        (lambda p: gw.kv.Trainer(p, gw.kv.optimizer("sgd"), {"wd": 1}), "optimizer object"),
        (lambda p: gw.kv.Trainer([p[0] * 2], "sgd"), "leaf"),
        (lambda p: gw.kv.Trainer(p, "sgd", kvstore="dist_sync").allreduce_grads(), "update_on_kvstore=False"),
        (lambda p: gw.kv.Trainer(p, "sgd").step(-1), "batch_size"),
        (lambda p: gw.kv.Trainer(p, "sgd").step(0, ignore_stale_grad=True), "batch_size"),
    ],
)
def test_bad_use_is_named(call, message):
    with pytest.raises(gw.UsageError, match=message):
        call([nn.Parameter(torch.ones(1))])


def test_a_dropped_trainer_lets_go_of_its_parameters():
    model = network()
    trainer = weakref.ref(gw.kv.Trainer(model, "sgd"))
    gc.collect()
    assert trainer() is None and not model[0].weight._backward_hooks


@pytest.mark.gpu
@pytest.mark.parametrize("on_store", [True, False])
def test_parameters_on_a_gpu(pool, on_store):
    def work():
        model = network().to(gw.device())
        trainer = gw.kv.Trainer(
            model, "sgd", {"learning_rate": 0.1, "wd": 0.01}, "dist_device_sync", None, on_store
        )
        with mock.patch.object(early_pushes, "BUCKET_BYTES", 1):
            for step in range(3):
                model(seeded(step, 12, 4)[gw.rank() :: 2].to(gw.device())).square().sum().backward()
                trainer.step(12)
        return model.cpu()

    assert_same_weights(pool.run(work)[0], reference([0.1] * 3))
