"""A collection against torch's own layers, and what it sends."""

import contextlib
from collections import Counter
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradwire as gw
from gradwire.kv import protocol
from gradwire.kv.client.client import pull_rows
from gradwire.kv.client.connections import RemoteLink
from tests.kv.embedding import programs
from tests.kv.embedding.programs import Run, compare, own
from tests.kv.helpers import seeded, splitting_at

ROWS, BATCH = 30, 6
RATES = {"user": 0.1, "item": 0.2, "tags": 0.3, "query": 0.4}


def build(store="dist_sync"):
    """Unless they are given a store, the tables have one each."""

    def options(name):
        return {"optimizer": gw.kv.optimizer("sgd", learning_rate=RATES[name]), "seed": 1, "name": name}

    with splitting_at(100):
        item = gw.kv.EmbeddingBag(ROWS, 19, store, mode="sum", **options("item"))
        return gw.kv.EmbeddingCollection(
            {
                "user": gw.kv.Embedding(ROWS, 2, store, padding_idx=-1, **options("user")),
                "items": item,
                "history": item,
                "tags": gw.kv.EmbeddingBag(None, 8, store, padding_idx=3, **options("tags")),
                "query": gw.kv.EmbeddingBag(ROWS, 5, store, mode="max", **options("query")),
            }
        )


def features(step, rank):
    draw = partial(torch.randint, ROWS, generator=torch.Generator().manual_seed(10 * step + rank))
    return {
        "user": draw((BATCH, 4)),
        "items": draw((BATCH, 1)).int(),
        "history": (draw((9,)), torch.tensor([0, 0, 2, 5, 5, 8]), seeded(step, 9)),
        "tags": [draw((20,)) % 6, torch.tensor([0, 1, 2, 3, 10, 20])],
        "query": draw((BATCH, 3)),
    }


def loss_of(outputs):
    return sum(output.sin().sum() for output in outputs.values())


def twins(tables):
    copy = {
        name: getattr(tables[name], "to_embedding_bag", tables[name].to_embedding) for name in features(0, 0)
    }
    layers = {name: make(torch.arange(ROWS)) for name, make in copy.items()}
    return layers | {"history": layers["items"]}


def call_each(layers, given):
    return {
        n: layers[n](*ids) if isinstance(ids, tuple | list) else layers[n](ids) for n, ids in given.items()
    }


def train(tables, forward, prefetch=False):
    for step in range(3):
        loss = loss_of(forward(features(step, gw.rank())))
        if prefetch:
            tables.prefetch(features(step + 1, gw.rank()))
        loss.backward()
    return {name: layer.weight.detach() for name, layer in twins(tables).items()}


@pytest.mark.parametrize("has_one_store", [False, True])
def test_it_trains_as_torch_does_and_prefetching_changes_no_bit(any_pool, has_one_store):
    def work():
        plain, ahead = (build(gw.kv.create("dist_sync") if has_one_store else "dist_sync") for _ in range(2))
        layers = twins(plain)
        groups = [
            {"params": layers[n.replace("item", "items")].parameters(), "lr": r} for n, r in RATES.items()
        ]
        optimizer = torch.optim.SGD(groups)
        torch.testing.assert_close(plain(features(0, 0)), call_each(layers, features(0, 0)))
        for step in range(3):
            optimizer.zero_grad()
            sum(loss_of(call_each(layers, features(step, rank))) for rank in range(gw.size())).backward()
            optimizer.step()
        trained = train(plain, plain)
        torch.testing.assert_close(trained, {name: layer.weight for name, layer in layers.items()})
        torch.testing.assert_close(train(ahead, ahead, prefetch=True), trained, rtol=0, atol=0)

    any_pool.run(work)


@contextlib.contextmanager
def counting_frames():
    sent, send = Counter(), RemoteLink.send

    def counted(link, operation, *rest):
        sent[operation] += 1
        send(link, operation, *rest)

    with mock.patch.object(RemoteLink, "send", counted):
        yield sent


@pytest.mark.parametrize("has_one_store", [False, True])
@pytest.mark.parametrize("name", ["dist_sync", "dist_async"])
def test_a_step_is_one_pull_and_one_push_for_each_shard(any_pool, name, has_one_store):
    def work():
        tables = build(gw.kv.create(name) if has_one_store else name)
        shards = len(tables["user"].store.client.links)
        with counting_frames() as sent:
            loss = loss_of(tables(features(0, 0)))
            tables.prefetch(features(1, 0))
            loss.backward()
            assert sent["push"] == shards
            tables["user"]._lookups._upcoming[0].fetch.result(30)
            assert sent["pull_rows"] == 2 * shards
            tables(features(1, 0))
            assert sent["pull_rows"] == 2 * shards

    any_pool.run(work)


def test_tables_too_large_for_one_frame_take_several(pool):
    def work():
        whole, divided = build(), build()
        expected = train(whole, whole)
        with mock.patch.object(protocol, "BATCH_BYTES", 300), counting_frames() as sent:
            divided(features(0, 0))
            assert sent["pull_rows"] > 1
            torch.testing.assert_close(train(divided, divided), expected, rtol=0, atol=0)

    pool.run(work)


class Model(programs.Model):
    """Its tables have a store each, and are looked up together."""

    def __init__(self):
        super().__init__()
        options = {"optimizer": self.sgd, "reduce": "mean", "seed": 0}
        self.words = gw.kv.Embedding(programs.ROWS, 3, **options)
        self.inner["bag"] = gw.kv.EmbeddingBag(None, 3, max_bytes=1 << 16, **options)
        self.tables = gw.kv.EmbeddingCollection({"words": self.words, "bag": self.inner["bag"]})

    def look_up(self, ids):
        return self.tables({"words": ids[:, 0], "bag": ids}).values()


@pytest.mark.parametrize("wrapper", ["DistributedOptimizer", "DDP"])
def test_it_takes_part_in_the_step_as_single_tables_do(pool, wrapper, tmp_path):
    def wrap(model, optimizer):
        if wrapper == "DDP":
            network = nn.parallel.DistributedDataParallel(model)
            return Run(model, optimizer, network=network, share=own, no_sync=network.no_sync)
        optimizer = gw.DistributedOptimizer(optimizer, model)
        return Run(model, optimizer, share=own, no_sync=optimizer.no_sync)

    def work():
        gw.init()
        dist.init_process_group("gloo", f"file://{tmp_path}/group", rank=gw.rank(), world_size=gw.size())
        try:
            for program in programs.ANY_WRAPPER:
                model = Model()
                model.inner["bag"].store.barrier()
                assert compare(program, wrap, model=model) == [], program
            with counting_frames() as sent:
                compare(programs.plain_steps, wrap, model=Model())
            assert sent["push"] == 3
        finally:
            dist.destroy_process_group()

    pool.run(work)


def test_a_table_whose_output_is_unused_or_that_is_frozen_stays():
    tables = build("local")
    before = twins(tables)
    tables["tags"].requires_grad_(False)
    outputs = tables(features(0, 0))
    (outputs["user"].sum() + outputs["tags"].sum()).backward()
    moved = [
        name for name, layer in twins(tables).items() if not torch.equal(layer.weight, before[name].weight)
    ]
    assert moved == ["user"]


def test_outputs_of_one_lookup_are_as_independent_as_torchs():
    """They come from one node of the graph, which must not show."""
    sgd, ids = gw.kv.optimizer("sgd", learning_rate=1.0), torch.tensor([0, 2])
    tables = {name: gw.kv.Embedding(3, 1, "local", optimizer=sgd, std=0) for name in "ab"}
    outputs = gw.kv.EmbeddingCollection(tables)({"a": ids, "b": ids})

    def weights():
        return [table.to_embedding().weight.flatten().tolist() for table in tables.values()]

    factor = torch.tensor(2.0, requires_grad=True)
    loss = (factor * outputs["a"]).sum()
    assert torch.autograd.grad(loss, outputs["a"], retain_graph=True)[0].tolist() == [[2], [2]]
    loss.backward(inputs=[factor], retain_graph=True)
    assert weights() == [[0, 0, 0], [0, 0, 0]]
    loss.backward()
    assert weights() == [[-2, 0, -2], [0, 0, 0]]
    outputs["b"].mul_(3).sum().backward()
    assert weights() == [[-2, 0, -2], [-3, 0, -3]]


def test_hooks_subclasses_and_exported_copies_are_called():
    class Hashed(gw.kv.Embedding):
        def forward(self, input):
            return super().forward(input % 5)

    given = {name: gw.kv.Embedding(5, 2, "local", name=name) for name in ("hooked", "copied", "plain")}
    tables = gw.kv.EmbeddingCollection(given | {"hashed": Hashed(5, 2, "local", seed=0)})
    tables["hooked"].register_forward_hook(lambda module, ids, output: output * 0)
    tables.copied = tables["copied"].to_embedding()
    ids = {"hashed": torch.tensor([99])} | dict.fromkeys(given, torch.tensor([4]))
    tables.prefetch(ids)
    with mock.patch("gradwire.kv.embedding.features.pull_rows", wraps=pull_rows) as look_up:
        outputs = tables(ids)
    assert list(outputs) == list(ids) and look_up.call_count == 3
    assert not outputs["hooked"].any() and torch.equal(outputs["copied"], given["copied"](ids["copied"]))


def test_one_tables_error_leaves_the_others_usable(pool):
    def work():
        small, large = gw.kv.Embedding(None, 2, max_bytes=200), gw.kv.Embedding(99, 2)
        tables = gw.kv.EmbeddingCollection({"small": small, "large": large})
        with pytest.raises(gw.UsageError, match="is full"):
            tables({"small": torch.arange(99), "large": torch.arange(99)})
        got = tables({"small": torch.arange(2), "large": torch.arange(99)})
        assert torch.equal(got["large"], large.to_embedding().weight)

    pool.run(work)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda tables: tables({"users": torch.tensor([0])}), r"no feature 'users'.*\['user', 'items'"),
        (lambda tables: tables(torch.tensor([0])), "a dict of ids"),
        (lambda tables: tables({"user": torch.tensor([ROWS])}), "out of range for key 'user'"),
        (lambda tables: tables.prefetch({"items": torch.tensor([0])}), "'item' needs 2-D ids"),
        (lambda tables: gw.kv.EmbeddingCollection([tables["user"]]), "a dict of tables"),
        (lambda tables: gw.kv.EmbeddingCollection({"a": nn.Embedding(1, 1)}), "needs a gw.kv.Embedding"),
        (lambda tables: gw.kv.EmbeddingCollection({"type": tables["user"]}), "rename the feature"),
        (lambda tables: gw.kv.EmbeddingCollection({"a.b": tables["user"]}), "rename the feature"),
    ],
)
def test_bad_use_is_named(call, message):
    with pytest.raises(gw.UsageError, match=message):
        call(build("local"))
