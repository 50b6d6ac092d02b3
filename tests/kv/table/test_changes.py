"""Deltas: a copy that follows them is the table, through every kind of change, commits and rollbacks."""

import tracemalloc
from unittest import mock

import numpy as np
import pytest

from gradwire.kv.table import bounded, changes, contents
from gradwire.kv.table.table import Term
from gradwire.kv.table.undo import Journal
from tests.kv.table.support import (
    ADAM,
    DIM,
    ROW_WISE,
    fixed,
    growing,
    held,
    make,
    owned,
    rows_of,
    snapshot,
    update,
)

IDS = 90
SPECS = [
    fixed(IDS),
    growing(),
    growing("lru", max_rows=24),
    growing("lfu", max_rows=24, evict="lfu", admit_after=2),
    growing("admitting", admit_after=3),
]
ACTIONS = ["update"] * 6 + ["delete", "load", "look up", "dense", "other optimizer"]


def new_shard(part=0, parts=1, specs=SPECS):
    with mock.patch.multiple(bounded, _LEAST_CANDIDATES=1, _CANDIDATES_WITHOUT_MAX_ROWS=50):
        return {spec.key: make(spec, part, parts) for spec in specs}


def act(tables, kind, seed):
    ids = np.random.default_rng(seed).choice(IDS, 9, replace=False)
    for table in tables.values():
        own = ids[owned(table, ids)]
        if kind == "delete":
            table.delete_rows(np.concatenate((own, own[:1])))
        elif kind == "load":
            table.write_rows(own[:2], np.full((len(own[:2]), DIM), seed, np.float32))
        elif kind == "look up":
            table.read_rows(own, np.empty((len(own), DIM), np.float32), 2)
        elif kind == "dense" and table.key == "fixed":
            table.apply([Term(np.ones_like(table.weight))], ADAM)
        else:
            is_row_wise = (table.kernel == "rowwise_adagrad") != (kind == "other optimizer")
            update(table, ids, ROW_WISE if is_row_wise else ADAM)


def snapshots(tables):
    return {key: snapshot(table) for key, table in tables.items()}


@pytest.mark.parametrize(("seed", "kept"), [(0, 100), (2, 1024)])
def test_copies_follow_through_commits_and_rollbacks(seed, kept, monkeypatch):
    """One copy follows each step and rolls back by itself. One follows seldom, and hears of no rollback."""
    monkeypatch.setattr(changes, "_LEAST_KEPT", kept)
    generator = np.random.default_rng(seed)
    tables, near, far = new_shard(), new_shard(), new_shard()
    journals = [Journal(own, undoes=True) for own in (tables, near)]
    near_marks, far_marks, commits, deltas = {}, {}, [], 0
    for number in range(60):
        if commits and generator.random() < 0.15:
            del commits[1 + generator.integers(2) :]
            assert all(journal.return_to(commits[-1][0]) for journal in journals)
            assert snapshots(tables) == snapshots(near) == commits[-1][1]
        kind = generator.choice(ACTIONS)
        act(tables, kind, number)
        if number % 5 == 0:  # nothing may depend on slots, or on a cached heap
            act(probe := copy_of(near), kind, number)
            assert snapshots(probe) == snapshots(tables)
        contents.apply(near, *contents.export(tables, since=near_marks))
        near_marks = contents.mark(tables)
        assert snapshots(near) == snapshots(tables)
        if generator.random() < 0.3:
            entries, arrays = contents.export(tables, since=far_marks)
            contents.apply(far, entries, arrays)
            far_marks, deltas = contents.mark(tables), deltas + sum("delta" in entry for entry in entries)
            assert snapshots(far) == snapshots(tables)
        if generator.random() < 0.4:
            commits = [*commits[-1:], (number, snapshots(tables))]
            for journal in journals:
                journal.mark(number)
    assert deltas > 5


def copy_of(tables):
    copy = new_shard()
    contents.restore(copy, contents.dump(tables))
    return copy


@pytest.mark.parametrize(("before", "after"), [(3, 1), (1, 2), (2, 3)])
def test_a_chain_of_deltas_loads_at_another_number_of_shards(before, after):
    specs = [*SPECS[:2], growing("roomy", max_rows=900, admit_after=2)]
    shards, loaded = ([new_shard(part, parts, specs) for part in range(parts)] for parts in (before, after))
    marks = [{}] * before
    for link in range(6):
        for number, kind in enumerate(["update", "update", "delete", "update"]):
            for tables in shards:
                act(tables, kind, 10 * link + number)
        marks[0] = {} if link == 3 else marks[0]  # one shard has lost track, and comes whole
        saved = [contents.export(tables, since=own) for tables, own in zip(shards, marks, strict=True)]
        marks = [contents.mark(tables) for tables in shards]
        for tables in loaded:
            (contents.follow if link else contents.prepare)(
                tables, [e for entries, _ in saved for e in entries]
            )
            for entries, arrays in saved:
                contents.absorb(tables, entries, arrays.items())

    def merged(group, pick):
        return {row_id: row for tables in group for row_id, row in rows_of(pick(tables)).items()}

    for pick in [*(lambda t, key=spec.key: t[key] for spec in specs), lambda t: t["roomy"].candidates]:
        assert merged(loaded, pick) == merged(shards, pick) != {}
    admitted = [sum(tables["roomy"].tally.admitted for tables in group) for group in (shards, loaded)]
    assert admitted[0] == admitted[1] > 0


def test_any_number_of_marks_give_exactly_the_rows_since():
    table, marks = make(fixed(100_000)), []
    update(table, [0])
    batches = np.random.default_rng(0).choice(100_000, (40, 1000), replace=False)
    for ids in batches:
        marks.append(table.mark())
        update(table, ids)
    for first in (0, 20, 35, 39):  # the lists have forgotten the first two
        assert table.changed_since(marks[first]).slots.tolist() == sorted(batches[first:].flat)
    assert table.changed_since(table.mark()).slots.size == 0
    assert table.changed_since(None) is table.changed_since(make(fixed(3)).mark()) is None
    table.apply([Term(np.ones_like(table.weight))], ADAM)
    table.mark()
    assert table.changed_since(marks[-1]) is None


def test_a_delta_costs_its_rows():
    tables = {"fixed": make(fixed(4_000_000)._replace(normal=(0, 0.0)))}
    update(tables["fixed"], [0])
    for is_measured in (False, True):
        marks = contents.mark(tables)
        if is_measured:
            tracemalloc.start()
        update(tables["fixed"], range(0, 4_000_000, 40_000))
        _, arrays = contents.export(tables, since=marks)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert arrays["0.weight"].shape == (100, DIM)
    assert peak < 50_000  # a scan would take 4 MB


def test_a_rollback_counts_as_a_change():
    tables = {"lru": (table := make(growing("lru", max_rows=2)))}
    update(table, [1, 2])
    (journal := Journal(tables, undoes=True)).mark(0)
    update(table, [2, 3])
    mark = table.mark()
    journal.return_to(0)
    slots, deleted = table.changed_since(mark)
    assert sorted(table.ids_at(slots)) == held(table) == [1, 2]
    assert 3 in deleted
