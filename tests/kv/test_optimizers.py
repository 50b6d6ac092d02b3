import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import gradwire as gw
from tests.kv.helpers import rows_tensor, seeded

EVERY_KERNEL = [
    ("sgd", {}),
    ("sgd", {"momentum": 0.9}),
    ("nag", {"momentum": 0.9}),
    ("adam", {}),
    ("adagrad", {}),
    ("rowwise_adagrad", {}),
    ("adadelta", {}),
    ("rmsprop", {}),
    ("rmsprop", {"centered": True}),
    ("ftrl", {}),
]


def train(optimizer, weight, gradients):
    store = gw.kv.create()
    store.init("w", weight)
    store.set_optimizer(optimizer)
    for gradient in gradients:
        store.push("w", gradient)
    return store.pull("w")


@pytest.mark.parametrize(
    ("name", "options", "reference", "reference_options"),
    [
        ("sgd", {"momentum": 0.9, "wd": 0.1}, "SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        (
            "nag",
            {"momentum": 0.9, "wd": 0.1},
            "SGD",
            {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True},
        ),
        ("adam", {"wd": 0.1, "epsilon": 0}, "Adam", {"weight_decay": 0.1, "eps": 0}),
        ("adagrad", {"eps": 0.01}, "Adagrad", {"eps": 0, "initial_accumulator_value": 0.01}),
        ("adadelta", {}, "Adadelta", {"lr": 1, "eps": 1e-5}),
        ("rmsprop", {"epsilon": 0}, "RMSprop", {"alpha": 0.9, "eps": 0}),
    ],
)
def test_equals_torch_where_the_formulas_coincide(name, options, reference, reference_options):
    weight, gradients = seeded(0, 5, 7), seeded(1, 6, 5, 7)
    param = torch.nn.Parameter(weight.clone())
    optimizer = getattr(torch.optim, reference)([param], **{"lr": 0.05} | reference_options)
    for param.grad in gradients:
        optimizer.step()
    got = train(gw.kv.optimizer(name, learning_rate=0.05, **options), weight, gradients)
    torch.testing.assert_close(got, param.detach())


@pytest.mark.parametrize(("name", "options"), EVERY_KERNEL)
def test_a_lazy_update_is_the_dense_one_on_the_listed_rows_only(name, options):
    weight, gradients, ids = seeded(0, 6, 19), seeded(1, 4, 2, 19), [4, 1]
    sparse = [rows_tensor((6, 19), ids, gradient) for gradient in gradients]
    expected = weight.clone()
    expected[ids] = train(gw.kv.optimizer(name, wd=0.1, **options), weight[ids], gradients)
    assert torch.equal(train(gw.kv.optimizer(name, wd=0.1, **options), weight, sparse), expected)

    eager = train(gw.kv.optimizer(name, wd=0.1, lazy_update=False, **options), weight, sparse)
    dense = train(gw.kv.optimizer(name, wd=0.1, **options), weight, [g.to_dense() for g in sparse])
    assert torch.equal(eager, dense)


@pytest.mark.parametrize(("name", "options"), EVERY_KERNEL)
def test_clipping_does_not_hide_nan(name, options):
    optimizer = gw.kv.optimizer(name, clip_gradient=1, **options)
    got = train(optimizer, torch.ones(2), [torch.tensor([float("nan"), 1])])
    assert got.isnan().tolist() == [True, False]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_adagrad_rounds_each_element_as_numpy_does(dtype):
    weight, gradients = seeded(0, 3, 7).to(dtype), seeded(1, 4, 3, 7).to(dtype)
    expected, squares = weight.numpy(), 0
    for gradient in np.clip(0.7 * gradients.numpy(), -0.6, 0.6):
        squares = squares + gradient * gradient
        expected = expected - 0.3 * (gradient / np.sqrt(squares + 0.01) + 0.1 * expected)
    options = {"learning_rate": 0.3, "rescale_grad": 0.7, "clip_gradient": 0.6, "eps": 0.01, "wd": 0.1}
    assert np.array_equal(train(gw.kv.optimizer("adagrad", **options), weight, gradients), expected)


@pytest.mark.parametrize("name", ["rowwise_adagrad", "GroupAdaGrad"])
def test_row_wise_adagrad_follows_mxnets_rule_and_saves_one_number_a_row(name, tmp_path):
    weight, gradients = seeded(0, 5, 7), seeded(1, 6, 5, 7)
    options = {"learning_rate": 0.3, "rescale_grad": 0.5, "clip_gradient": 0.6}
    expected, history = weight.clone(), torch.zeros(5, 1)
    for gradient in (0.5 * gradients).clamp(-0.6, 0.6):
        history += gradient.square().mean(dim=1, keepdim=True)
        expected -= 0.3 * gradient / (history + 1e-5).sqrt()
    for half in gradients.split(3):
        store = gw.kv.create()
        store.init("w", weight)
        store.set_optimizer(gw.kv.optimizer(name, **options))
        if (tmp_path / "states").exists():
            store.load_optimizer_states(tmp_path / "states")
        for gradient in half:
            store.push("w", gradient)
        store.save_optimizer_states(tmp_path / "states")
        weight = store.pull("w")
    torch.testing.assert_close(weight, expected)
    torch.testing.assert_close(load_file(tmp_path / "states")["0.state0"], history)


def test_half_precision_keys_are_updated_in_float32():
    tiny = [torch.ones(1, dtype=torch.bfloat16)] * 250
    got = train(gw.kv.optimizer("sgd", learning_rate=1e-3), torch.ones(1, dtype=torch.bfloat16), tiny)
    assert (got.dtype, got.item()) == (torch.bfloat16, 0.75)


def test_a_scheduler_sees_the_update_count():
    optimizer = gw.kv.optimizer("sgd", lr_scheduler=lambda count: 10.0**-count, begin_num_update=1)
    got = train(optimizer, torch.zeros(1, dtype=torch.float64), torch.ones(2, 1, dtype=torch.float64))
    assert got.item() == pytest.approx(-0.011)
    assert (optimizer.num_update, optimizer.learning_rate) == (3, pytest.approx(0.001))
    with pytest.raises(gw.UsageError, match="lr_scheduler"):
        optimizer.set_learning_rate(1)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("lion", {}, "'lion'.*sgd, nag, adam"),
        ("adam", {"lr": 0.1}, "no option 'lr'.*learning_rate"),
        ("adam", {"beta1": 1}, "beta1 must be"),
        ("sgd", {"learning_rate": float("nan")}, "learning_rate must be"),
        ("sgd", {"learning_rate": "0.1"}, "learning_rate must be"),
        ("sgd", {"clip_gradient": 0}, "clip_gradient must be"),
        ("ftrl", {"learning_rate": 0}, "positive"),
    ],
)
def test_bad_options_are_named(name, options, message):
    with pytest.raises(gw.UsageError, match=message):
        gw.kv.optimizer(name, **options)
