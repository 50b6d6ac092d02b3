"""`state.load(strict=False)`."""

import pytest
import torch
from torch import nn

import gradwire as gw
from tests.kv.helpers import splitting_at
from tests.state.checkpoint.support import assert_identical
from tests.support.pool import shared_pool

IDS = torch.arange(6)


def tables(store, seed, **shapes):
    """A shape is rows, width and the optimizer's options. Without a store, each table has its own."""
    made = nn.ModuleDict()
    with splitting_at(10):
        for name, (rows, width, options) in shapes.items():
            optimizer = gw.kv.optimizer(**{"name": "adam", "learning_rate": 0.1} | options)
            made[name] = gw.kv.Embedding(rows, width, store or "dist_sync", optimizer=optimizer, seed=seed)
    return made


def step(model):
    (sum(table(IDS).square().sum() for table in model.values()) * (gw.rank() == 0)).backward()


def rows_of(model):
    return {
        name: table.to_embedding(torch.arange(table.num_embeddings or 6)).weight.data
        for name, table in model.items()
    }


def change_every_table(place, kind):
    same = {"same": (8, 2, {}), "growing": (None, 2, {})}
    sgd = {"name": "sgd"}
    old = tables(
        kind and gw.kv.create(kind),
        0,
        dropped=(8, 2, {}),
        **same,
        longer=(8, 2, {}),
        wider=(8, 2, {}),
        retuned=(None, 2, {}),
        momentum=(8, 2, sgd),
    )
    for _ in range(2):
        step(old)
        gw.State(model=old, epoch=3).save(place, incremental=True)
    saved = rows_of(old)
    step(old)

    # On one store, "added" has the key that "dropped" had, and the others have each other's.
    new = tables(
        kind and gw.kv.create(kind),
        1,
        added=(8, 2, {}),
        momentum=(8, 2, sgd | {"momentum": 0.5}),
        retuned=(None, 2, sgd),
        wider=(8, 3, {}),
        longer=(21, 2, {}),
        **same,
    )
    state, first = gw.State(model=new, epoch=0, extra=7), rows_of(new)
    with pytest.raises(gw.UsageError):
        state.load(place)
    assert state.load(place, strict=False) and (state.epoch, state.extra) == (3, 7)
    expected = {name: saved.get(name, first[name]) for name in first} | {"wider": first["wider"]}
    expected["longer"] = torch.cat([saved["longer"], first["longer"][8:]])
    assert_identical(rows_of(new), expected)

    step(new)
    state.save(place / "next", incremental=True)
    after = rows_of(new)
    step(new)
    for name in ("same", "growing", "longer"):  # Adam's state went on
        assert_identical(after[name][:8], rows_of(old)[name])
    torch.testing.assert_close(after["retuned"], 0.8 * saved["retuned"])
    torch.testing.assert_close(rows_of(new)["momentum"][:6], (0.8 * 0.8 - 0.1) * saved["momentum"][:6])
    assert state.load(place / "next")
    assert_identical(rows_of(new), after)


@pytest.mark.parametrize("kind", [None, "dist_sync", "local"])
def test_tables_may_be_added_dropped_enlarged_or_get_another_optimizer(tmp_path, kind, caplog):
    change_every_table(tmp_path, kind)
    (warning,) = [message for message in caplog.messages if "warm start" in message]
    assert sorted(line.strip().partition(" is ")[0] for line in warning.splitlines()[1:]) == [
        "extra: nothing was saved under that name",
        "model.added: was not saved",
        "model.dropped: was saved, but",
        "model.longer: the rows from 8 on were not saved",
        "model.wider: was saved as float32 of shape (8, 2), and",
        "the optimizer state of model.momentum: it was saved for sgd, not sgd_momentum",
        "the optimizer state of model.retuned: it was saved for adam, not sgd",
    ]


@pytest.mark.parametrize("kind", [None, "dist_sync"])
def test_the_same_holds_on_two_shards(tmp_path, kind):
    shared_pool(workers=2).run(change_every_table, tmp_path, kind)


def test_a_strict_load_refuses_another_optimizer_before_it_changes_a_row(tmp_path):
    gw.State(model=tables(None, 0, table=(8, 2, {}))).save(tmp_path)
    model = tables(None, 1, table=(8, 2, {"name": "sgd"}))
    before = rows_of(model)
    with pytest.raises(gw.UsageError, match="adam's, but the optimizer is sgd"):
        gw.State(model=model).load(tmp_path)
    assert_identical(rows_of(model), before)


def network(seed, rows, hidden):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Embedding(rows, 2), nn.Linear(2, 2), nn.Linear(2, hidden), nn.BatchNorm1d(hidden))


def test_a_module_takes_each_tensor_that_fits_and_an_optimizer_all_or_nothing(tmp_path, caplog):
    def trained(model, kind):
        optimizer = gw.DistributedOptimizer(kind(model.parameters(), lr=0.1), model)
        model(IDS).square().sum().backward()
        return gw.State(model=model, optimizer=optimizer)

    old = trained(network(0, 6, 3), torch.optim.Adam)
    old.optimizer.step()
    old.model(IDS).sum().backward()  # these gradients wait for a step
    old.save(tmp_path)
    saved = old.model.state_dict()

    same = trained(network(1, 6, 3), torch.optim.Adam)
    assert same.load(tmp_path, strict=False) and not caplog.messages
    assert_identical(same.optimizer.state_dict()["state"], old.optimizer.state_dict()["state"])

    other = trained(network(1, 6, 3), torch.optim.SGD)
    other.load(tmp_path, strict=False)
    assert_identical(other.model.state_dict(), saved)
    assert not other.optimizer.state and "optimizer: another kind of optimizer" in caplog.text

    new, expected = (
        gw.State(model=network(1, 9, 4).append(nn.Linear(4, 1))),
        network(1, 9, 4).append(nn.Linear(4, 1)).state_dict(),
    )
    new.optimizer = gw.DistributedOptimizer(torch.optim.Adam(new.model.parameters()), new.model)
    new.load(tmp_path, strict=False)
    expected["0.weight"][:6] = saved["0.weight"]
    expected |= {key: saved[key] for key in ("1.weight", "1.bias", "3.num_batches_tracked")}
    assert_identical(new.model.state_dict(), expected)
    assert not new.optimizer.state and new.model[1].weight.grad is None
    for line in (
        "model.4.bias: was not saved",
        "model.3.running_var: was saved with the shape (3,), not (4,)",
    ):
        assert line in caplog.text


def restart_a_trainer(place, change, **options):
    """The reference is a new Trainer on the weights that the load gave."""

    def train(model, trainer):
        model(IDS).square().sum().backward()
        trainer.step(1)
        return dict(model.named_parameters())

    old = network(0, 6, 3)
    trainer = gw.kv.Trainer(old, "adam", kvstore="dist_sync", **options)
    train(old, trainer)
    gw.State(model=old, trainer=trainer).save(place)
    hidden, name = (4, "adam") if change == "width" else (3, "adagrad")
    new, reference = network(1, 6, hidden), network(2, 6, hidden)
    trainer = gw.kv.Trainer(new, name, kvstore="dist_sync", **options)
    gw.State(model=new, trainer=trainer).load(place, strict=False)
    assert_identical(new[1].weight, old[1].weight)
    reference.load_state_dict(new.state_dict())
    assert_identical(
        train(new, trainer), train(reference, gw.kv.Trainer(reference, name, kvstore="dist_sync", **options))
    )


@pytest.mark.parametrize("on_store", [True, False])
@pytest.mark.parametrize("change", ["width", "optimizer"])
def test_a_trainer_starts_afresh_from_the_loaded_weights(tmp_path, change, on_store):
    restart_a_trainer(tmp_path / "alone", change, update_on_kvstore=on_store)
    shared_pool(workers=2).run(restart_a_trainer, tmp_path / "job", change, update_on_kvstore=on_store)
