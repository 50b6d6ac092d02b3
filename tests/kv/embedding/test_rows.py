"""A table's life as a script sees it: bounded growth, and rows that are loaded and deleted."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch import nn

import gradwire as gw
from gradwire.cli.main import main
from gradwire.kv import protocol
from tests.kv.helpers import seeded, splitting_at
from tests.kv.store.test_elastic import strike_once
from tests.trace.support import recording


def table_of(rows=None, store="local", **options):
    optimizer = gw.kv.optimizer("rowwise_adagrad", learning_rate=0.1)
    return gw.kv.Embedding(rows, 4, store, seed=0, optimizer=optimizer, **options)


def learn(table, *batches):
    for ids in batches:
        table(torch.tensor(ids, dtype=torch.int64)).square().sum().backward()


def rows_in(table, ids=None):
    return table.to_embedding(None if ids is None else torch.tensor(ids)).weight.detach()


def test_an_id_gets_its_row_in_its_second_update():
    table = table_of(admit_after=2)
    first = rows_in(table, [1, 2])
    learn(table, [1, 1, 1, 2])
    assert table.ids().tolist() == []
    learn(table, [2, 3])
    assert table.ids().tolist() == [2]
    assert (rows_in(table, [1, 2]) == first).all(dim=1).tolist() == [True, False]


@pytest.mark.parametrize(("evict", "kept"), [("lru", [2, 3]), ("lfu", [1, 3])])
def test_the_policy_chooses_the_row_that_goes(evict, kept):
    table = table_of(max_rows=2, evict=evict)
    learn(table, [1], [1], [2], [3])
    assert table.ids().tolist() == kept


def test_in_eval_mode_no_id_is_added_or_counted_and_rows_still_learn():
    table = table_of(max_rows=8, admit_after=2)
    learn(table, [1], [1])
    before = rows_in(table)
    table.eval()
    table.prefetch(torch.tensor([1, 2]))
    learn(table, [1, 2], [1, 2], [2])
    table.train()
    learn(table, [2])
    assert table.ids().tolist() == [1]
    assert not torch.equal(rows_in(table), before)


@pytest.mark.parametrize("options", [{"rows": 9}, {}, {"max_rows": 4, "admit_after": 5}])
def test_a_loaded_row_is_the_value_given(options):
    table = table_of(**options)
    learn(table, [1, 2])
    with torch.no_grad():
        table.prefetch(torch.tensor([2, 3]))
        table.load_rows(torch.tensor([2, 3, 2]), torch.tensor([0.0, 7, 7]).view(3, 1).expand(3, 4).half())
        assert table(torch.tensor([2, 3])).unique().tolist() == [7]
    table.load_rows([], np.empty((0, 4)))
    table.load_rows(np.array([1, 2], np.uint64), np.asfortranarray(np.arange(8).reshape(2, 4)))
    assert rows_in(table, [1, 2]).flatten().tolist() == list(range(8))


@pytest.mark.parametrize("options", [{"rows": 9}, {}, {"max_rows": 4}])
def test_a_deleted_id_is_as_if_never_seen(options):
    table, reference = table_of(**options), table_of(**options)
    learn(table, [1, 2, 3])
    learn(reference, [2, 3])
    table.delete_rows(torch.tensor([1, 1, 8]))
    assert torch.equal(table.ids(), reference.ids())
    for each in (table, reference):
        learn(each, [1, 3])
    assert torch.equal(rows_in(table), rows_in(reference))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: table_of(9, max_rows=4), "fixed size"),
        (lambda: table_of(max_rows=0), "max_rows must be a positive int, not 0"),
        (lambda: table_of(max_rows=4, max_bytes=99), "not both"),
        (lambda: table_of(max_rows=4, evict="fifo"), "lru or lfu, not 'fifo'"),
        (lambda: table_of(evict="lfu"), "needs max_rows"),
        (lambda: table_of(admit_after=0), "admit_after must be an int from 1"),
        (lambda: table_of(9).load_rows([9], torch.ones(1, 4)), "id 9 is out of range"),
        (lambda: table_of().load_rows([1, 2], torch.ones(1, 4)), r"\(2, 4\), not \(1, 4\)"),
        (lambda: table_of().load_rows(None, torch.ones(0, 4)), "needs ids"),
        (lambda: table_of().load_rows([1], torch.ones(1, 4, device="meta")), "real numbers"),
        (lambda: table_of().delete_rows(torch.tensor([1.0])), "needs ids"),
        (lambda: table_of().delete_rows(torch.tensor([True])), "needs ids"),
        (lambda: gw.kv.Embedding.from_pretrained(torch.ones(3), store="local"), "needs a matrix"),
        (lambda: gw.kv.Embedding.from_pretrained(torch.ones(3, 2), ids=[1]), "1 ids for 3 embeddings"),
    ],
)
def test_wrong_arguments_are_named(call, message):
    with pytest.raises(gw.UsageError, match=message):
        call()


def test_from_pretrained_is_torchs():
    weight, ids = seeded(0, 6, 4), torch.tensor([[5, 0], [2, 2]])
    bag = gw.kv.EmbeddingBag.from_pretrained(weight, store="local", mode="sum")
    assert torch.equal(bag(ids), nn.EmbeddingBag.from_pretrained(weight, mode="sum")(ids))
    assert not bag(ids).requires_grad
    table = gw.kv.Embedding.from_pretrained(weight, False, ids=torch.arange(6) * -(10**15), store="local")
    assert torch.equal(table(ids * -(10**15)), weight[ids])
    assert table(ids).requires_grad


def test_a_memory_mapped_table_is_streamed(tmp_path, monkeypatch):
    monkeypatch.setattr(protocol, "BATCH_BYTES", 1 << 18)
    np.save(tmp_path / "rows.npy", seeded(0, 50_000, 32).half().numpy())
    rows, table = np.load(tmp_path / "rows.npy", mmap_mode="r"), gw.kv.Embedding(50_000, 32, "local")
    ids = np.arange(50_000)
    table.load_rows(ids[:1], rows[:1])
    tracemalloc.start()
    table.load_rows(ids, rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000_000  # of 6.4 MB
    assert np.array_equal(rows_in(table).numpy(), rows)


@pytest.mark.slow
def test_one_worker_loads_and_deletes_for_all(any_pool):
    def work():
        weight = seeded(0, 30, 4)
        with splitting_at(20):
            given = weight if gw.rank() == 0 else weight.to("meta")
            tables = [gw.kv.Embedding.from_pretrained(given, ids=ids) for ids in (None, range(30))]
        for table in tables:
            ids = torch.arange(30)
            assert torch.equal(table(ids), weight)
            table.prefetch(ids)
            table.store.barrier()
            table.prefetch(ids)
            if gw.rank() == 1:
                table.load_rows(ids[:10], torch.full((10, 4), 7.0))
                table.delete_rows(ids[20:])
            table.store.barrier()
            got = table(ids)
            assert got[:10].unique().tolist() == [7]
            assert torch.equal(got[10:20], weight[10:20])
            assert not (got[20:] == weight[20:]).any()
        bounded = table_of(None, "dist_sync", max_rows=30)
        learn(bounded, [gw.rank()])
        learn(bounded.eval(), [0, 99], [])
        assert bounded.ids().tolist() == list(range(gw.size()))
        return tables[1].ids().tolist()

    assert all(ids == list(range(20)) for ids in any_pool.run(work))


def train(folder, faults, stop=14):
    """`faults` maps a step to the rank that dies after its update. Rank 0 alone deletes rows."""
    torch.manual_seed(0)
    bounds = {"max_rows": 30, "admit_after": 2, "reduce": "mean"}
    tables = nn.ModuleList(table_of(None, "dist_sync", evict=evict, **bounds) for evict in ("lru", "lfu"))
    model = nn.ModuleList([tables, nn.Linear(4, 1)])
    optimizer = gw.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.1), model)
    state = gw.State(model=model, optimizer=optimizer, step=0)
    state.load(Path(folder, "checkpoints"))

    @gw.elastic
    def run(state):
        while state.step < stop:
            ids = (seeded(state.step, 24) * 15).long()[gw.rank() :: gw.size()]
            optimizer.zero_grad()
            model[1](tables[0](ids) * tables[1](ids)).square().mean().backward()
            optimizer.step()
            if state.step % 4 == 3 and gw.rank() == 0:
                tables[0].delete_rows([0, 1, 2])
            if faults.get(state.step) == gw.rank():
                tables[1].ids()  # the update is applied, and must be undone
                strike_once(folder, f"fault-{state.step}", gw.rank())
            state.step += 1
            if state.step % 2 == 0:
                state.commit()
        state.save(Path(folder, "checkpoints"))

    run(state)
    return [part for table in tables for part in (table.ids(), rows_in(table))]


@pytest.mark.slow
def test_a_resumed_and_a_recovered_job_keep_every_bit(pool, tmp_path_factory):
    expected = pool.run(train, tmp_path_factory.mktemp("calm"), {})[0]
    assert len(expected[2]) == 30
    folder = tmp_path_factory.mktemp("faults")
    pool.run(train, folder, {}, stop=6)
    results = gw.run(lambda: train(folder, {11: 1}), workers=2, servers=1, max_restarts=1)
    assert (folder / "fault-11").exists()
    for result in results:
        assert all(map(torch.equal, result, expected))


def test_the_report_counts_rows_admissions_and_evictions(pool, tmp_path):
    def work():
        with recording(tmp_path):
            store = gw.kv.create("dist_sync")
            tables = [table_of(None, store, name="ads", max_rows=4), table_of(None, store, name="users")]
            for step in range(5):
                for table in tables:
                    learn(table, [2 * step + gw.rank()])
                gw.log(step=step)
            for table in tables:
                rows_in(table, [0])

    pool.run(work)
    output = CliRunner().invoke(main, ["report", str(tmp_path)]).output
    assert "table ads: 4 rows, 10 admissions, 6 evictions\ntable users: 10 rows\n" in output
    page = next(tmp_path.glob("*/report.html")).read_text()
    assert "<td>ads</td><td>4</td><td>10</td><td>6</td>" in page
