"""`state.save(incremental=True)`. The reference is the run that never stopped."""

import json
import os
import random
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import gradwire as gw
from gradwire.kv.table import files
from gradwire.state.checkpoint import folder
from tests.kv.helpers import splitting_at
from tests.kv.store.test_elastic import strike_once
from tests.state.checkpoint.support import assert_identical, flip_a_bit, folders
from tests.state.elastic.test_saves import stopped
from tests.support.pool import shared_pool

ROWS = 2000


def build(seed=0, **bounds):
    """Two stores, one of which also has a key that every update changes whole."""
    store = gw.kv.create("dist_sync")
    store.set_optimizer(gw.kv.optimizer("adam", learning_rate=0.1))
    with splitting_at(10):
        store.init("dense", torch.zeros(12))
        fixed = gw.kv.Embedding(ROWS, 8, store, seed=seed)
    adagrad = gw.kv.optimizer("adagrad", learning_rate=0.1)
    growing = gw.kv.Embedding(None, 8, optimizer=adagrad, seed=seed, **bounds)
    return gw.State(tables=nn.ModuleList([fixed, growing]), store=store, step=0)


def train(state, count=10):
    """The first step fills the tables. All samples are rank 0's, so that any job gives the same bits."""
    generator, share = torch.Generator().manual_seed(state.step), float(gw.rank() == 0)
    ids = torch.randint(ROWS, (count,), generator=generator) if state.step else torch.arange(0, ROWS, 2)
    fixed, growing = state.tables
    (share * (fixed(ids).square().sum() + growing(-(ids**5)).square().sum())).backward()
    state.store.push("dense", share * torch.rand(12, generator=generator))
    state.step += 1


def contents(state):
    ids = [table.ids() for table in state.tables]
    rows = [table.to_embedding(own).weight.data for table, own in zip(state.tables, ids, strict=True)]
    state.store.barrier()
    return [state.step, state.store.pull("dense"), *ids, *rows]


def run(place, steps, state=None, **options):
    state = state or build()
    for _ in range(steps):
        train(state)
        state.save(place, incremental=True, **options)
    state.wait()
    return state


def continued(state):
    """Optimizer state shows in the weights once it is used."""
    train(state, count=500)
    return contents(state)


def resumed(place, **bounds):
    state = build(seed=1, **bounds)
    assert state.load(place)
    return state


def manifests(place):
    found = []
    for url in folders(place):
        with gw.storage.open(f"{url}/manifest.json") as file:
            found.append(json.load(file))
    return found


def chain_lengths(place):
    return [len(manifest.get("bases", ())) for manifest in manifests(place)]


def shard_bytes(checkpoint):
    return sum(path.stat().st_size for path in Path(checkpoint).glob("*.shard-*"))


def test_a_save_costs_what_changed_and_keep_spares_what_it_needs(place):
    state = run(place, 3, keep=1)
    assert [(each["version"], len(each.get("bases", ()))) for each in manifests(place)] == [
        (1, 0),
        (3, 1),
        (3, 2),
    ]
    own = [
        sum(
            file["size"]
            for name, file in each["files"].items()
            if name.startswith("store-") and "shard" in name
        )
        for each in manifests(place)
    ]
    assert own[0] > 250_000 and max(own[1:]) < 5000
    assert_identical(continued(resumed(place)), continued(state))
    state.save(place, keep=1)
    assert chain_lengths(place) == [0]


def test_it_builds_on_a_whole_save_a_load_or_a_save_with_no_change_and_in_each_folder(tmp_path):
    state = build()
    train(state)
    for name in ("a", "b"):
        state.save(tmp_path / name)
        train(state)
    for name in ("a", "a", "b"):
        state.save(tmp_path / name, incremental=True)
    for name, lengths in (("a", [0, 1, 2, 3]), ("b", [0, 1, 2])):
        later = run(tmp_path / name, 1, resumed(tmp_path / name))
        assert chain_lengths(tmp_path / name) == lengths and shard_bytes(folders(tmp_path / name)[-1]) < 5000
        assert_identical(continued(resumed(tmp_path / name)), continued(later))


def test_after_going_back_to_an_older_checkpoint_a_save_is_whole(tmp_path):
    state = run(tmp_path, 3)
    state.load(folders(tmp_path)[0])
    train(state, count=3)
    state.save(tmp_path, incremental=True)
    assert chain_lengths(tmp_path) == [0, 1, 2, 0]
    assert_identical(continued(resumed(tmp_path)), continued(state))


def test_a_chain_ends_when_it_is_long_or_outweighs_its_start(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "_MAX_CHAIN", 3)
    state = run(tmp_path / "long", 7, keep=2)
    assert chain_lengths(tmp_path / "long") == [0, 1, 2, 0]
    run(tmp_path / "long", 1, state, keep=2)
    assert chain_lengths(tmp_path / "long") == [0, 1]
    monkeypatch.undo()
    for _ in range(4):
        state.save(tmp_path / "heavy", incremental=True)
        train(state, count=ROWS)
    assert chain_lengths(tmp_path / "heavy") == [0, 1, 2, 0]


@pytest.mark.parametrize("damage", [flip_a_bit, os.remove])
def test_a_damaged_link_falls_back_to_the_checkpoint_before_it(tmp_path, damage, caplog):
    expected = contents(run(tmp_path / "reference", 2))
    run(tmp_path / "run", 4, keep=1)
    damage(link := f"{folders(tmp_path / 'run')[2]}/store-1.shard-0.safetensors")
    state = resumed(tmp_path / "run")
    assert_identical(contents(state), expected)
    assert link in caplog.text
    run(tmp_path / "run", 1, state, keep=1)
    assert_identical(continued(resumed(tmp_path / "run")), continued(state))


def test_without_its_base_a_checkpoint_is_damaged_and_the_next_save_is_whole(tmp_path):
    state = run(tmp_path, 2)
    shutil.rmtree(base := folders(tmp_path)[0])
    with pytest.raises(gw.storage.DamagedError, match=f"{base}.* is missing"):
        resumed(tmp_path)
    run(tmp_path, 1, state)
    assert_identical(continued(resumed(tmp_path)), continued(state))


def test_a_failed_save_loses_no_change(tmp_path):
    state = run(tmp_path, 1)
    full = mock.patch.object(files, "write_shard", side_effect=gw.storage.StorageError("disk full"))
    with full, pytest.raises(gw.storage.StorageError, match="disk full"):
        run(tmp_path, 1, state)
    run(tmp_path, 1, state)
    assert chain_lengths(tmp_path) == [0, 1]
    assert_identical(continued(resumed(tmp_path)), continued(state))


def test_a_stop_saves_as_the_script_does(tmp_path):
    state = run(tmp_path, 1)

    def loop(state):
        while True:
            train(state)
            state.commit()

    stopped(loop, state, lambda: state.step >= 3)
    assert chain_lengths(tmp_path) == [0, 1] and resumed(tmp_path).step == 3


def saved_in_background(place):
    return continued(run(place, 4, background=True, keep=1))


def test_a_chain_loads_at_any_number_of_shards_or_changes_nothing(tmp_path):
    expected = shared_pool(workers=2).run(saved_in_background, tmp_path)[0]
    assert chain_lengths(tmp_path) == [0, 1, 2, 3]
    assert_identical(continued(resumed(tmp_path)), expected)
    assert_identical(shared_pool(workers=2).run(lambda: continued(resumed(tmp_path)))[0], expected)
    alone = continued(run(tmp_path / "alone", 3))
    assert_identical(shared_pool(workers=2).run(lambda: continued(resumed(tmp_path / "alone")))[0], alone)
    state = build(max_bytes=84 * (ROWS // 2 + 3))  # room for the first link alone
    with pytest.raises(gw.UsageError, match="is full"):
        state.load(tmp_path)
    assert not len(state.tables[1].ids())


def shuffled_life(place, seed):
    """Trains, loads and deletes rows at random, and checks each save against the live tables."""
    choices = random.Random(seed)
    bounds = {"max_rows": 300, "admit_after": 1 + seed % 2, "evict": choices.choice(["lru", "lfu"])}
    state, copy = build(**bounds), build(seed=1, **bounds)
    state.step = 1
    for _ in range(6):
        for _ in range(choices.randrange(1, 4)):
            train(state, count=choices.choice([5, 150]))
            table = choices.choice(state.tables)
            ids = table.ids()[choices.randrange(7) :: choices.choice([1 + len(table.ids()), 40, 2])]
            state.store.barrier()
            if choices.random() < 0.5:
                table.delete_rows(ids)
            else:
                table.load_rows(ids, torch.full((len(ids), 8), choices.random()))
            state.store.barrier()
        state.save(place, incremental=True, background=choices.random() < 0.5)
        copy.load(place)
        assert_identical(contents(copy), contents(state))
    for _ in range(3):  # recency, frequency and sightings decide these steps' rows
        for each in (state, copy):
            train(each, count=150)
    assert_identical(contents(copy), contents(state))


@pytest.mark.parametrize("seed", range(4))
def test_evictions_deletions_and_loaded_rows_are_saved(tmp_path, seed):
    if seed < 3:
        shuffled_life(tmp_path, seed)
    else:
        shared_pool(workers=2).run(shuffled_life, tmp_path, seed)
    assert max(chain_lengths(tmp_path)) > 1


def elastic_run(place):
    gw.init()
    state = build()

    @gw.elastic
    def loop(state):
        while state.step < 8:
            train(state)
            if state.step == 4 and gw.rank() == 1:
                strike_once(place, "struck", "worker")
            if state.step % 2:
                state.commit()
            else:
                state.save(place / "run", incremental=True, background=True)

    loop(state)


@pytest.mark.slow
def test_saves_after_a_rollback_hold_the_rows_of_the_run_that_never_failed(tmp_path):
    gw.run(lambda: elastic_run(tmp_path), workers=2, servers=1, max_restarts=1)
    assert (tmp_path / "struck").exists() and chain_lengths(tmp_path / "run")[-1] > 0
    reference = build()
    for checkpoint in folders(tmp_path / "run"):
        state = resumed(checkpoint)
        while reference.step < state.step:
            train(reference)
        assert_identical(contents(state), contents(reference))
    assert reference.step == 8
