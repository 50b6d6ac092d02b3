"""Real workers and servers."""

import time
from unittest import mock

import psutil
import pytest
import torch

import gradwire as gw
from gradwire.kv import protocol
from gradwire.kv.client import client, connections
from gradwire.wire import Connection
from tests.kv.conftest import pool_of
from tests.kv.helpers import rows_tensor, seeded, splitting_at

SHAPES = {
    "scalar": (),
    "none": (0, 4),
    "bias": (5,),
    "matrix": (1001, 150),
    "kernel": (7, 3, 6301),
    4: (2, 70_000),
}


def gradients(rank, step):
    values = {key: seeded(10 * step + rank, shape) for key, shape in SHAPES.items()}
    if step == 1 or (step == 2 and rank):
        ids = [] if (step, rank) == (1, 1) else [1000, 3, 500 + rank, 3]
        values["matrix"] = rows_tensor(SHAPES["matrix"], ids, seeded(rank, len(ids), 150))
    return values


def train(name, ranks, optimizer):
    store, keys = gw.kv.create(name), list(SHAPES)
    store.init(keys, [seeded(ranks[0], shape) for shape in SHAPES.values()])
    if optimizer:
        store.set_optimizer(gw.kv.optimizer(optimizer, wd=0.1))
    for step in range(4):
        time.sleep(0.01 * ((step + ranks[0]) % 3))  # another order of arrival at each step
        by_rank = [gradients(rank, step) for rank in ranks]
        store.push(
            keys,
            [
                [values[key].coalesce() if values[key].is_sparse else values[key] for values in by_rank]
                for key in keys
            ],
        )
    return [
        *store.pull(keys),
        store.row_sparse_pull("matrix", row_ids=torch.tensor([1000, 3, 7, 3])).to_dense(),
    ]


@pytest.mark.parametrize("optimizer", [None, "adam"])
def test_rounds_give_the_very_bits_of_one_process(any_pool, optimizer):
    expected = train("local", range(any_pool.workers), optimizer)
    for results in any_pool.run(lambda: train("dist_sync", [gw.rank()], optimizer)):
        assert all(map(torch.equal, results, expected))


def test_properties_broadcast_and_sums_of_every_dist_store(any_pool):
    def work():
        seen = {}
        for name in ("dist", "dist_device_sync", "dist_sync_device", "horovod"):
            store, out, total = gw.kv.create(name), torch.empty(2), torch.full((2,), 1.0 + gw.rank())
            store.broadcast("w", torch.full((2,), 10.0 + gw.rank()), out)
            store.pushpull("w", total)
            store.barrier()
            seen[name] = store.rank, store.local_rank, store.num_workers, out.tolist(), total.tolist()
        return seen

    size = any_pool.workers
    for rank, seen in enumerate(any_pool.run(work)):
        assert list(seen.values()) == [(rank, rank, size, [10, 10], [size * (size + 1) / 2] * 2)] * 4


def test_keys_initialised_in_opposite_orders_keep_their_own_values(any_pool):
    def work():
        store = gw.kv.create("dist_sync")
        for key in "ab" if store.rank else "ba":
            store.init(key, torch.tensor([float(ord(key) + store.rank)]))
        return [value.item() for value in store.pull(["a", "b"])]

    assert any_pool.run(work) == [[ord("a"), ord("b")]] * any_pool.workers


def test_rounds_count_workers_not_pushes(pool):
    def work():
        store = gw.kv.create("dist_sync")
        store.init("w", torch.zeros(10_000))
        store.set_optimizer(gw.kv.optimizer("sgd", learning_rate=1, clip_gradient=3))
        if store.rank:
            gw.barrier()
        for step in range(3 * protocol.MAX_UNSETTLED_PUSHES):
            store.push("w", torch.full((10_000,), 4.0 if store.rank else -2.0))
            if step == 2 and not store.rank:
                gw.barrier()
        return store.pull("w").unique().tolist()

    assert pool.run(work) == [[-2.0 * 3 * protocol.MAX_UNSETTLED_PUSHES]] * 2


@pytest.mark.parametrize("name", ["dist_sync", "dist_async"])
def test_an_optimizer_that_only_rank_0_sets_applies_and_so_does_its_new_rate(pool, name):
    def work():
        store, optimizer = gw.kv.create(name), gw.kv.optimizer("sgd", learning_rate=1)
        if store.rank == 0:
            store.set_optimizer(optimizer)
        store.init("w", torch.zeros(1))
        store.push("w", torch.ones(1))
        optimizer.set_learning_rate(10)
        store.push("w", torch.tensor([1.0 - store.rank]))
        store.barrier()
        return store.pull("w").item()

    assert pool.run(work) == [-12, -12]


def frames_of(action):
    """The payload bytes of each frame that this thread's process sends."""
    with mock.patch.object(Connection, "send", autospec=True, side_effect=Connection.send) as send:
        action()
    calls = [call.args for call in send.call_args_list]
    return [sum(p.nbytes for p in args[2]) for args in calls if len(args) == 3]


def test_many_keys_travel_together_through_shared_memory_unless_tcp_is_forced():
    def work():
        store, keys, values = gw.kv.create("dist_sync"), list(range(40)), [torch.ones(1000)] * 40
        store.init(keys, values)
        frames = frames_of(lambda: store.push(keys, values))
        store.barrier()
        return frames

    assert pool_of("one server").run(work) == [[0]] * 2
    for frames in pool_of("three servers over tcp").run(work):
        assert (len(frames), sum(frames)) == (3, 40 * 4000)


@pytest.mark.parametrize("layout", ["one server", "shards in three workers"])
def test_a_small_pull_on_one_host_reads_its_round_in_place(layout):
    def work():
        store, totals = gw.kv.create("dist_sync"), []
        store.broadcast("w", value := torch.zeros(100), value)

        def steps():
            for step in range(200):
                store.pushpull("w", value.fill_(step + store.rank))
                totals.extend(value.unique().tolist())

        with (
            mock.patch.object(client, "_SPIN_S", 60),
            mock.patch.object(connections.RemoteLink, "receive") as receive,
        ):
            steps()
        assert not receive.called
        with mock.patch.object(client, "_SPIN_S", 0):
            steps()
        return totals

    size = pool_of(layout).workers
    assert pool_of(layout).run(work) == [[size * step + sum(range(size)) for step in range(200)] * 2] * size


def test_compression_is_packed_on_the_wire_and_keeps_residuals():
    def work():
        store = gw.kv.create("dist_sync")
        store.set_gradient_compression({"type": "2bit", "threshold": 1})
        store.init("w", torch.zeros(600, 300))
        sent = sum(frames_of(lambda: store.push("w", seeded(store.rank, 600, 300))))
        store.push("w", torch.full((600, 300), 0.5))
        return sent, store.pull("w")

    def quantized(value):
        return value.sign() * (value.abs() >= 1)

    firsts = [seeded(rank, 600, 300) for rank in range(2)]
    for sent, result in pool_of("three servers over tcp").run(work):
        assert sent == 600 * 300 // 4
        assert torch.equal(result, sum(quantized(first - quantized(first) + 0.5) for first in firsts))


def test_values_larger_than_a_frame_or_than_the_shared_memory(any_pool):
    def work():
        with (
            mock.patch.object(protocol, "BATCH_BYTES", 10_000),
            mock.patch.object(connections, "ARENA_BYTES", 50_000),
            splitting_at(100),
        ):
            store, values = (
                gw.kv.create("dist_sync"),
                [seeded(0, 900, 40), seeded(1, 30_000), seeded(2, 6000)],
            )
            store.init([0, 1, 2], values)
            assert all(map(torch.equal, store.pull([0, 1, 2]), values))
            store.push([0, 1, 2], [value * (store.rank == 1) * 2 for value in values])
            assert all(map(torch.equal, store.pull([0, 1, 2]), [2 * value for value in values]))
            store.barrier()  # the limit is also that of the shard in this worker
            small = mock.patch.object(protocol, "LIMITS", protocol.Limits(payload_bytes=1000))
            with small, pytest.raises(gw.UsageError, match=r"key 0 needs \d+ bytes.*more servers"):
                store.push(0, values[0])
            store.barrier()

    any_pool.run(work)


def test_async_applies_each_push_alone_without_waiting(any_pool):
    def work():
        store, alone = gw.kv.create("dist_async"), None
        store.init("w", torch.zeros(200_000))
        with pytest.raises(gw.UsageError, match="no optimizer to apply to key 'w'"):
            store.push("w", torch.ones(200_000))
        store.barrier()
        store.set_optimizer(gw.kv.optimizer("sgd", learning_rate=1))
        if store.rank:
            gw.barrier()
        for _ in range(20):
            store.push("w", torch.ones(200_000))
        if not store.rank:
            alone = store.pull("w").unique().tolist()
            gw.barrier()
        store.barrier()
        return alone, store.pull("w").unique().tolist()

    results = any_pool.run(work)
    assert results[0][0] == [-20]
    assert [total for _, total in results] == [[-20 * any_pool.workers]] * any_pool.workers


@pytest.mark.parametrize("staleness", [0, 2])
def test_staleness_bounds_the_lead_but_a_finished_worker_holds_nobody_back(pool, staleness):
    def work():
        store, leads = gw.kv.create("dist_async", staleness=staleness), []
        store.init("steps", torch.zeros(2))
        store.set_optimizer(gw.kv.optimizer("sgd", learning_rate=1))
        mine = -torch.eye(2)[store.rank]
        for _ in range(2):
            for step in range(6 if store.rank else 12):
                if store.rank and step == 0:
                    gw.barrier()
                time.sleep(0.02 * store.rank)
                if not store.rank and step == staleness:
                    gw.barrier()  # not reached unless worker 0 may really be this far ahead
                store.push("steps", mine)
                fast, slow = store.pull("steps").tolist()
                leads.append(fast - slow)
            store.barrier()
        return leads

    leads = pool.run(work)[0]
    assert max(leads[:6]) == staleness
    assert max(leads[12:18]) == 6 + staleness
    assert leads[-1] == 12


def test_a_table_is_split_evenly_and_servers_run_without_torch():
    pool = pool_of("three servers over tcp")

    def work():
        table = gw.kv.Embedding(100_001, 4)
        return [count for count, _, _ in table.store.client.ask_all("describe", table.name)]

    assert sorted(pool.run(work)[0]) == [33_333, 33_334, 33_334]
    libraries = " ".join(region.path for region in psutil.Process(pool.pid("server", 0)).memory_maps())
    assert "numpy" in libraries and "libtorch" not in libraries


def test_workers_that_disagree_are_told_so():
    def work():
        store = gw.kv.create("dist_sync")
        outcomes = []
        for action in (
            lambda: store.init("w", torch.zeros(200_000 if store.rank else 2)),
            lambda: store.init("v", torch.zeros(1)),
            lambda: None if store.rank else store.pushpull("v", torch.ones(1)),
        ):
            try:
                action()
            except gw.MismatchError as error:
                outcomes.append(str(error))
        store.barrier()
        return outcomes

    first, second = pool_of("three servers over tcp").run(work)
    assert "worker 1 waits at the barrier and did not push key 'v'" in first[0]
    assert "'w' is float32 of shape (2,) on worker 0 but float32 of shape (200000,) here" in second[0]
