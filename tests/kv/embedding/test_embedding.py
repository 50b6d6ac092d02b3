import copy
from unittest import mock

import pytest
import torch
from torch import nn

import gradwire as gw
from gradwire.kv.client.client import Client
from tests.kv.embedding import programs
from tests.kv.helpers import seeded

ROWS = 40_001  # large enough to be split


def batch(step):
    ids = torch.randint(50, (12, 3), generator=torch.Generator().manual_seed(step))
    return ids * 800 + 800


def sgd(**options):
    return gw.kv.optimizer("sgd", learning_rate=0.1, **options)


def first_values(rows=ROWS):
    return gw.kv.Embedding(rows, 4, "local", seed=0).to_embedding(torch.arange(ROWS)).weight.detach()


def trained_by_torch(steps):
    layer = nn.Embedding.from_pretrained(first_values(), freeze=False, sparse=True)
    optimizer = torch.optim.SparseAdam(layer.parameters(), lr=0.1)
    for step in range(steps):
        optimizer.zero_grad()
        (layer(batch(step)).sin().sum() + layer(batch(step)[:, 0]).square().sum()).backward()
        optimizer.step()
    return layer.weight.detach()


def train(rows, store, share=slice(None), prefetch=None):
    table = gw.kv.Embedding(rows, 4, store, seed=0, optimizer=gw.kv.optimizer("adam", learning_rate=0.1))
    for step in range(4):
        ids, upcoming = batch(step)[share], batch(step + 1)[share]
        if prefetch == "before forward":
            table.prefetch(upcoming)
        loss = table(ids).sin().sum() + table(ids[:, 0]).square().sum()
        if prefetch == "before backward":
            table.prefetch(upcoming)
        loss.backward()
        if prefetch == "after backward":
            table.prefetch(upcoming)
    return table.to_embedding(torch.arange(ROWS)).weight.detach()


@pytest.mark.parametrize("rows", [ROWS, None])
def test_two_lookups_make_one_update_equal_to_sparse_adam(rows):
    torch.testing.assert_close(train(rows, "local"), trained_by_torch(4))


@pytest.mark.parametrize("rows", [ROWS, None])
@pytest.mark.slow
def test_any_layout_trains_like_one_process_and_prefetching_changes_no_bit(any_pool, rows):
    def work():
        share = slice(gw.rank() - 1, None, gw.size() - 1) if gw.rank() else slice(0)  # rank 0 has no samples
        moments = [None, "before forward", "before backward", "after backward"]
        plain, *prefetched = (train(rows, "dist_sync", share, moment) for moment in moments)
        assert all(torch.equal(plain, other) for other in prefetched)
        return plain

    for weight in any_pool.run(work):
        torch.testing.assert_close(weight, trained_by_torch(4))
        assert torch.equal(weight[1::2], first_values()[1::2])  # never looked up


def test_a_prefetched_batch_needs_no_pull(pool):
    def work():
        table = gw.kv.Embedding(ROWS, 4, optimizer=sgd())
        loss = table(batch(0)).sum()
        table.prefetch(batch(1))
        loss.backward()
        table._lookups._upcoming[0].fetch.result(30)
        with mock.patch.object(Client, "prepare_pull", side_effect=AssertionError):
            got = table(batch(1))
        assert torch.equal(got, table.to_embedding()(batch(1)))

    pool.run(work)


def test_first_values_are_normal_and_depend_on_seed_and_name():
    store = gw.kv.create()
    one, other = (
        gw.kv.Embedding(20_000, 5, store, std=0.01).to_embedding().weight.detach() for _ in range(2)
    )
    reseeded = gw.kv.Embedding(20_000, 5, "local", std=0.01, seed=1).to_embedding().weight.detach()
    assert one.std() == pytest.approx(0.01, rel=0.02)
    assert (one.abs() < 0.01).float().mean() == pytest.approx(0.683, abs=0.01)
    correlations = torch.corrcoef(torch.cat([one, other, reseeded, one.roll(1, 0)], 1).t())
    assert (correlations - torch.eye(20)).abs().max() < 0.04


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_equal_torchs(mode):
    bag = gw.kv.EmbeddingBag(9, 3, "local", mode=mode, optimizer=sgd())
    expected = bag.to_embedding_bag()
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.1)
    ragged = [torch.tensor([8, 1, 1, 3, 8]), torch.tensor([0, 3, 3]), seeded(0, 5) if mode == "sum" else None]
    for arguments in (ragged, [torch.tensor([[1, 2], [2, 7]], dtype=torch.int32)]):
        optimizer.zero_grad()
        got, wanted = bag(*arguments), expected(*arguments)
        torch.testing.assert_close(got, wanted)
        (got.square().sum() + wanted.square().sum()).backward()
        optimizer.step()
    torch.testing.assert_close(bag.to_embedding().weight, expected.weight)


def test_any_int64_is_an_id_and_only_training_adds_rows(any_pool):
    def work():
        table, ids = gw.kv.Embedding(None, 3, optimizer=sgd()), torch.tensor([2**63 - 1, -(2**63), -1, 0])
        with torch.no_grad():
            unseen = table(ids)
        assert table.ids().tolist() == []
        table.store.barrier()
        table(ids).sum().backward()
        torch.testing.assert_close(table.to_embedding(ids).weight, unseen - 0.1 * gw.size())
        assert table.ids().tolist() == sorted(ids.tolist())

    any_pool.run(work)


def test_a_full_table_is_an_error_and_stays_usable(pool):
    def work():
        table = gw.kv.Embedding(None, 10, optimizer=gw.kv.optimizer("adam"), max_bytes=100 * (3 * 40 + 20))
        table(torch.arange(100)).sum().backward()
        before = table.to_embedding().weight
        with pytest.raises(gw.UsageError, match=r"'embedding0' is full.*max_bytes=14000 holds 100 rows"):
            table(torch.arange(99, 101))
        assert torch.equal(table.to_embedding().weight, before)
        table(torch.arange(100)).sum().backward()
        assert not torch.equal(table.to_embedding().weight, before)

    pool.run(work)


def test_no_sync_accumulates_and_a_frozen_table_stays():
    table = gw.kv.Embedding(3, 2, "local", std=0)
    table.store.set_optimizer(sgd(clip_gradient=1.5))
    with table.no_sync():
        table(torch.tensor([0, 1])).sum().backward()
    assert not table.to_embedding().weight.any()
    table(torch.tensor(1)).mul_(1).sum().backward()
    torch.testing.assert_close(table.to_embedding().weight[:, 0], torch.tensor([-0.1, -0.15, 0]))
    assert not table.requires_grad_(False)(torch.tensor([0])).requires_grad
    assert not table.state_dict() and not list(table.parameters())


@pytest.mark.parametrize(
    "program", [programs.reentrant_checkpoints, programs.other_checkpoints, programs.frozen_and_thawed]
)
@pytest.mark.parametrize("store", ["dist_sync", "dist_async"])
def test_with_no_wrapper_a_backward_pass_is_one_update(program, store):
    assert programs.compare(program, programs.Run, model=programs.Model(store)) == []


@pytest.mark.parametrize("store", ["dist_sync", "dist_async"])
def test_a_gradient_that_is_not_finite_is_left_out_and_named(pool, store):
    def work():
        table = gw.kv.Embedding(3, 2, store, std=0, optimizer=sgd())
        with programs.warnings() as logged:
            (table(torch.tensor([0])).sum() * (1 if gw.rank() else torch.inf)).backward()
        table.store.barrier()
        assert table.to_embedding().weight[0].tolist() == pytest.approx([-0.1, -0.1])
        return [line for line in logged if "not finite" in line]

    assert list(map(len, pool.run(work))) == [1, 0]


def test_a_loss_scale_that_reaches_the_table_is_named():
    table, scaler = gw.kv.Embedding(3, 2, "local", optimizer=sgd()), torch.amp.GradScaler("cpu")
    with programs.warnings() as logged:
        scaler.scale(table(torch.tensor([0])).sum()).backward()
    assert "GradScaler's scale" in logged[0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda table: table(torch.tensor([5])), "id 5 is out of range for key 'words' of 5 rows"),
        (lambda table: table.prefetch(torch.tensor([-1])), "id -1 is out of range"),
        (lambda table: table(torch.tensor([1.0])), "int64"),
        (lambda table: table(torch.tensor([1])).sum().backward(), "'words' has no optimizer"),
        (lambda table: gw.kv.Embedding(5, 2, table.store, name="words"), "already initialised"),
        (lambda table: gw.kv.Embedding(0, 2), "rows must be"),
        (lambda table: gw.kv.Embedding(5, 2, max_bytes=9), "rows=None"),
        (lambda table: gw.kv.Embedding(5, 2, "horovod"), "holds no tables"),
        (lambda table: gw.kv.EmbeddingBag(5, 2, mode="median"), "sum, mean or max"),
        (lambda table: gw.kv.Embedding(5, 2, reduce="max"), "reduce is sum or mean"),
        (copy.deepcopy, "to_embedding"),
    ],
)
def test_bad_use_is_named(call, message):
    table = gw.kv.Embedding(5, 2, "local", name="words")
    before = table.to_embedding().weight
    with pytest.raises(gw.UsageError, match=message):
        call(table)
    assert torch.equal(table.to_embedding().weight, before)


def test_a_table_too_large_for_memory_is_refused_and_the_server_lives(pool):
    def work():
        store = gw.kv.create("dist_sync")
        if store.rank == 0:
            with pytest.raises(gw.Error, match="out of memory"):
                gw.kv.Embedding(10**15, 10, store)
        return gw.kv.Embedding(3, 2, store).to_embedding().weight.shape

    assert pool.run(work) == [(3, 2)] * 2


def model_around(table):
    torch.manual_seed(0)
    return nn.Sequential(table, nn.Flatten(), nn.Linear(12, 1))


@pytest.mark.parametrize("dense", ["DistributedOptimizer", "DDP", "Trainer"])
def test_mixes_with_each_way_to_train_dense_layers(pool, dense, tmp_path):
    def work():
        store = gw.kv.create("dist_sync")
        own = None if dense == "Trainer" else sgd(rescale_grad=1 / 2)
        network = model = model_around(gw.kv.Embedding(ROWS, 4, store, seed=0, optimizer=own))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        if dense == "DDP":
            torch.distributed.init_process_group(
                "gloo", f"file://{tmp_path}/group", rank=gw.rank(), world_size=2
            )
            network = nn.parallel.DistributedDataParallel(model)
        elif dense == "Trainer":
            optimizer = gw.kv.Trainer(model, sgd(), kvstore=store)
        else:
            optimizer = gw.DistributedOptimizer(optimizer, model)
        for step in range(3):
            optimizer.zero_grad()
            network(batch(step)[gw.rank() :: 2]).square().mean().backward()
            optimizer.step(*[2] * (dense == "Trainer"))
        if dense == "DDP":
            torch.distributed.destroy_process_group()
        model[0] = model[0].to_embedding()
        return model.state_dict()

    expected = model_around(nn.Embedding.from_pretrained(first_values(), freeze=False))
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.1)
    for step in range(3):
        optimizer.zero_grad()
        expected(batch(step)).square().mean().backward()
        optimizer.step()
    for state in pool.run(work):
        torch.testing.assert_close(state, expected.state_dict())


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag"])
def test_ids_on_a_gpu_give_rows_there(kind):
    tables = [getattr(gw.kv, kind)(ROWS, 4, "local", seed=0, optimizer=sgd()) for _ in range(2)]
    for table, device in zip(tables, ["cpu", "cuda"], strict=True):
        rows = table(batch(0).to(device))
        assert rows.device.type == device
        rows.square().sum().backward()
    torch.testing.assert_close(*(table.to_embedding().weight for table in tables))
