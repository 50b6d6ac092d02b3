"""Tables in checkpoints and in state dicts."""

import pytest
import torch
from torch import nn

import gradwire as gw
from gradwire.runtime.participant import tables_in_state_dicts
from tests.kv.embedding.programs import Model, batch, warnings
from tests.kv.helpers import splitting_at
from tests.support.jobs import gradwire_run, write_script

IDS = torch.arange(9)


def rows(table):
    return table.to_embedding(IDS).weight.detach()


def tables_built(order, name):
    store = gw.kv.create(name)
    options = {
        "users": {"rows": 9, "optimizer": gw.kv.optimizer("adam", learning_rate=0.1)},
        "goods": {"rows": 9, "optimizer": gw.kv.optimizer("adagrad", learning_rate=0.3)},
        "tags": {"rows": None, "optimizer": gw.kv.optimizer("sgd", momentum=0.5), "max_bytes": 1 << 16},
        "named": {"rows": 9, "optimizer": gw.kv.optimizer("sgd"), "name": "named"},
    }
    with splitting_at(100):
        return nn.ModuleDict({key: gw.kv.Embedding(dim=2, store=store, **options[key]) for key in order})


@pytest.mark.parametrize("name", ["dist_sync", "local"])
def test_unnamed_tables_are_matched_by_their_place(any_pool, tmp_path, name):
    def train(model, ids):
        sum(table(ids).square().sum() for table in model.values()).backward()
        return {key: rows(table) for key, table in model.items()}

    def work():
        first = tables_built(["users", "goods", "tags", "named"], name)
        train(first, IDS[:5])
        second = tables_built(["named", "tags", "users", "goods"], name)
        with warnings() as logged:
            gw.State(model=first).save(tmp_path)
            assert gw.State(model=second).load(tmp_path)
        assert logged == []
        torch.testing.assert_close(train(second, IDS[2:]), train(first, IDS[2:]), rtol=0, atol=0)

    any_pool.run(work)


def test_tables_with_defaults_start_unlike_each_other_and_alike_in_each_run():
    def build(**options):
        return [rows(table) for table in [gw.kv.Embedding(9, 2, **options) for _ in range(3)]]

    first = build()
    assert len({row.item() for table in first for row in table[0]}) == 6
    assert all(map(torch.equal, first, build()))
    for options in ({"seed": 0}, {"name": "words"}):
        assert torch.equal(*build(**options)[1:])


def step_of(folder, act, reduce="sum", rescale=lambda: 1 / gw.size()):
    """How far one step moves a row whose gradient is 1 on every worker, and the warnings."""
    gw.init()
    sgd = gw.kv.optimizer("sgd", learning_rate=1, rescale_grad=rescale())
    table = gw.kv.Embedding(9, 1, optimizer=sgd, std=0, reduce=reduce)
    with warnings() as logged:
        getattr(gw.State(table=table), act)(folder)
    table(IDS).sum().backward()
    return -rows(table)[0].item(), logged


@pytest.mark.parametrize(("reduce", "rescale"), [("sum", lambda: 1 / gw.size()), ("mean", lambda: 1)])
def test_the_mean_follows_the_size_of_a_resumed_job(pool, tmp_path, reduce, rescale):
    step_of(tmp_path / "one", "save", reduce, rescale)
    assert pool.run(step_of, tmp_path / "one", "load", reduce, rescale) == [(1, [])] * 2
    pool.run(step_of, tmp_path / "two", "save", reduce, rescale)
    assert step_of(tmp_path / "two", "load", reduce, rescale) == (1, [])


def test_a_script_may_move_to_the_mean_between_a_save_and_a_load(pool, tmp_path):
    pool.run(step_of, tmp_path, "save")
    assert pool.run(step_of, tmp_path, "load", "mean", lambda: 1) == [(1, [])] * 2


def test_any_other_factor_stays_and_says_so(pool, tmp_path):
    pool.run(step_of, tmp_path, "save", rescale=lambda: 0.25 / gw.size())
    moved, [logged] = step_of(tmp_path, "load", rescale=lambda: 0.25 / gw.size())
    assert moved == 0.125
    assert "rescale_grad stays at 0.125" in logged


def test_a_state_dict_without_the_rows_is_not_silent():
    model = nn.Sequential(gw.kv.Embedding(9, 2, "local", name="words"), nn.Linear(2, 1))
    with warnings() as logged:
        for _ in range(2):
            model.load_state_dict(model.state_dict())
    saving, loading = logged
    assert "'words' is left out of state_dict()" in saving
    assert "'words' keeps its present rows" in loading


def test_rows_in_a_state_dict_are_loaded(any_pool):
    def work():
        with splitting_at(10):
            trained, fresh = Model(), Model()
        trained(batch(0)).sum().backward()
        with tables_in_state_dicts("include"):
            saved = trained.state_dict()
        with warnings() as logged:
            fresh.load_state_dict(saved)
        assert logged == []
        assert saved["inner.bag.ids"].tolist() == batch(0).unique().tolist()
        torch.testing.assert_close(fresh.twin().state_dict(), trained.twin().state_dict(), rtol=0, atol=0)
        with pytest.raises(gw.UsageError, match=r"needs a weight of \(12, 3\), not \(2, 3\)"):
            fresh.load_state_dict(saved | {"words.weight": torch.ones(2, 3)})

    any_pool.run(work)


@pytest.mark.slow
def test_sagemaker_saves_tables_whose_shards_are_in_workers_that_have_finished(tmp_path):
    script = write_script(
        tmp_path,
        """
        import torch
        import gradwire as gw

        def train():
            sgd = gw.kv.optimizer("sgd", learning_rate=1)
            sizes = {"fixed": 2, "growing": None}
            tables = {name: gw.kv.Embedding(rows, 1, optimizer=sgd, std=0) for name, rows in sizes.items()}
            tables["fixed"](torch.tensor(1)).backward()
            tables["growing"](torch.arange(7, 10 + gw.rank())).sum().backward()
            return torch.nn.ModuleDict(tables)

        gw.sagemaker.run(train)
        """,
    )
    gradwire_run("--on", "sagemaker-local", "--output-dir", tmp_path, "--hosts", "a,b", script).succeeded()
    saved = {key: value.flatten().tolist() for key, value in torch.load(tmp_path / "model/model.pt").items()}
    assert saved == {
        "fixed.weight": [0, -2],
        "growing.weight": [-2, -2, -2, -1],
        "growing.ids": [7, 8, 9, 10],
    }
