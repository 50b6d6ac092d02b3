"""A shard's commits and generations, in this process. `test_elastic` has the real jobs."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradwire.errors import Error
from gradwire.job import Settings
from gradwire.kv import optimizer
from gradwire.kv.client.client import Client, RowQuery
from gradwire.kv.client.connections import LocalLink
from gradwire.kv.client.values import Rows
from gradwire.kv.optimizers import UpdateSchedule
from gradwire.kv.placement import KeySpec
from gradwire.kv.protocol import DENSE, Mode, Request
from gradwire.kv.server.shard import Shard
from gradwire.kv.table import contents

ROWS, DIM = 40, 3
FIXED = KeySpec.of("fixed", (ROWS, DIM), "float32")._replace(normal=(1, 1.0))
GROWING = KeySpec("growing", (0, DIM), "float32", True, 1 << 16, (2, 1.0))
ADAM, ADAGRAD, SGD = (
    UpdateSchedule(optimizer(name, learning_rate=1)).rule() for name in ("adam", "adagrad", "sgd")
)


def new_client(*specs, synchronous=True):
    client = Client.in_process(Mode(synchronous), Settings())
    client.init(specs, [None] * len(specs))
    client.join(spec.key for spec in specs)
    return client


def successor(previous, mode, workers=1):
    shard = Shard(0, 1, workers, mode, Settings())
    shard.succeed(previous)
    return shard


def recover(client, number, *, lost=False):
    shard = successor(None if lost else client.local_shard, client.mode)
    client.attach(lambda _: [LocalLink(shard)], 0)
    return client.roll_back(number)


def snapshot(client):
    entries, arrays = contents.export(client.local_shard.tables)
    return entries, {name: array.tobytes() for name, array in arrays.items()}


def act(client, kind, seed):
    generator = np.random.default_rng(seed)
    ids = generator.choice(ROWS, 7, replace=False)
    rows, dense = (generator.standard_normal((count, DIM), np.float32) for count in (len(ids), ROWS))
    rule = ADAM if seed % 4 else ADAGRAD  # another kernel starts from new state
    if kind == "rows":
        client.push({"fixed": Rows(ids, rows), "growing": Rows(ids * (1 + seed % 3), rows)}, rule)
    elif kind == "dense":
        client.push({"fixed": dense}, rule if seed % 3 else None)
    elif kind == "lookup":
        client.pull_rows([RowQuery("growing", ids + seed, 2)])
    elif kind == "states":
        client.reset_states([("fixed", "adagrad", seed)])
        client.ask(0, "write_states", "fixed", inputs=[ids, rows * rows])
    elif seed not in client.placements:
        client.init([KeySpec.of(seed, (ROWS, DIM), "float32")], [dense])


KINDS = ["rows", "rows", "rows", "dense", "lookup", "states", "init", "commit", "commit", "recover"]


@settings(max_examples=150, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(KINDS), st.integers(0, 99)), min_size=10, max_size=40))
def test_a_shard_returns_exactly_to_either_of_its_last_two_commits(script):
    """The reference never commits, and does only what was not rolled back."""
    client, done, commits = new_client(FIXED, GROWING), [], []
    for number, (kind, seed) in enumerate([("commit", 0), *script, ("recover", 0), ("rows", 1)]):
        if kind == "commit":
            client.commit(number)
            commits = [*commits[-1:], (number, len(done), snapshot(client))]
        elif kind == "recover":
            del commits[1 + seed % 2 :]
            assert recover(client, commits[-1][0])
            assert snapshot(client) == commits[-1][2]
            del done[commits[-1][1] :]
        else:
            act(client, kind, seed)
            done.append((kind, seed))
    reference = new_client(FIXED, GROWING)
    for kind, seed in done:
        act(reference, kind, seed)
    assert snapshot(client) == snapshot(reference)


def test_a_commit_costs_the_rows_touched_and_nothing_if_there_is_none():
    client = new_client(FIXED._replace(shape=(1_000_000, DIM), normal=(0, 0.0)))
    gradient = {"fixed": Rows(np.arange(0, 1_000_000, 10_000), np.ones((100, DIM), np.float32))}
    client.push(gradient, ADAM)
    assert client.local_tables["fixed"].undo is None
    client.commit(0)
    recover(client, 0)
    tracemalloc.start()
    try:
        for number in range(1, 30):
            for _ in range(1 if number % 10 else 100):
                client.push(gradient, ADAM)
            client.commit(number)
        assert recover(client, 28)
        assert tracemalloc.get_traced_memory()[1] < 200_000  # the table and its state have 36 MB
    finally:
        tracemalloc.stop()


def test_half_a_round_and_half_a_commit_are_dropped_and_the_workers_may_be_fewer():
    def call(shard, worker, operation, *arguments, value=None):
        inputs = [] if value is None else [np.full(1, value, np.float32)]
        return shard.handle(operation, Request(worker, inputs, []), arguments)

    def push(shard, worker, sequence, value):
        call(shard, worker, "push", [("w", DENSE, sequence)], 0, sequence, SGD, worker, value=value)

    shard = Shard(0, 1, 2, Mode(), Settings())
    call(shard, 0, "init", [(KeySpec.of("w", (1,), "float32"), 0)], value=0)
    for worker in (0, 1):
        call(shard, worker, "commit", 0)
    push(shard, 0, 1, 1)
    push(shard, 1, 1, 2)
    call(shard, 0, "commit", 1)
    push(shard, 1, 2, 4)
    assert shard.tables["w"].weight.item() == -3
    shard = successor(shard, Mode())
    assert call(shard, 0, "roll_back", 1) is None
    assert call(shard, 0, "roll_back", 0)
    push(shard, 0, 1, 8)
    assert shard.tables["w"].weight.item() == -8


@pytest.mark.parametrize("lost", [True, False])
def test_without_the_commit_a_shard_serves_nothing_until_it_has_loaded_a_checkpoint(tmp_path, lost):
    client = new_client(FIXED, GROWING)
    act(client, "rows", 1)
    saved, prefix = snapshot(client), str(tmp_path / "store")
    client.ask_all("start_save", prefix, False)
    files = client.ask_all("finish_save", prefix)
    for number in range(3):
        act(client, "rows", number)
        client.commit(number)
    assert not recover(client, 2 if lost else 0, lost=lost)
    for use in (
        lambda: client.pull_rows([RowQuery("fixed", np.arange(2))]),
        lambda: act(client, "dense", 1),
        lambda: client.ask_all("start_save", prefix, False),
        lambda: client.commit(3),
    ):
        with pytest.raises(Error, match="shard 0 has lost its contents; load a checkpoint"):
            use()
    client.ask_all("load", files, {})
    assert snapshot(client) == saved
    assert not recover(client, 2)  # that commit was of another history


def test_a_replayed_asynchronous_push_is_applied_once():
    client = new_client(FIXED._replace(normal=(0, 0.0)), synchronous=False)
    ones = {"fixed": np.ones((ROWS, DIM), np.float32)}
    client.push(ones, SGD)
    client.commit(0)
    committed = client.pushes.copy()
    client.push(ones, SGD)
    assert recover(client, 0)
    client.pushes = committed
    totals = []
    for _ in range(2):
        client.push(ones, SGD)
        totals.append(client.local_tables["fixed"].weight.mean())
    assert totals == [-2, -3]
