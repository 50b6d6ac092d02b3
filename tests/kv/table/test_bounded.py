"""Which ids have a row, beside a model of dictionaries."""

import tracemalloc
from collections import Counter

import numpy as np
import pytest

from gradwire.errors import UsageError
from gradwire.kv.table import bounded, contents
from gradwire.kv.table.undo import Journal
from tests.kv.table.support import ADAM, DIM, growing, held, make, rows_of, snapshot, update


class Model:
    def __init__(self, max_rows, evict, admit_after):
        self.max_rows, self.evict, self.admit_after = max_rows, evict, admit_after
        self.uses, self.last, self.sightings = Counter(), {}, Counter()
        self.admitted = self.evicted = 0

    def update(self, ids, now):
        new = sorted(set(ids) - set(self.last))
        self.sightings.update(new)
        room = self.max_rows - (len(ids) - len(new))
        new = [row_id for row_id in new if self.sightings[row_id] >= self.admit_after][:room]
        idle = sorted(
            set(self.last) - set(ids), key=lambda i: (self.uses[i] * (self.evict == "lfu"), self.last[i], i)
        )
        for row_id in idle[: max(len(self.last) + len(new) - self.max_rows, 0)]:
            self.delete(row_id)
            self.evicted += 1
        for row_id in new:
            self.last[row_id], self.sightings[row_id] = now, 0
            self.admitted += 1
        for row_id in set(ids) & set(self.last):
            self.last[row_id] = now
            self.uses[row_id] += 1

    def delete(self, row_id):
        for known in (self.uses, self.last, self.sightings):
            known.pop(row_id, None)


@pytest.mark.parametrize("evict", ["lru", "lfu"])
@pytest.mark.parametrize(("max_rows", "admit_after"), [(1, 1), (16, 1), (16, 3), (40, 2)])
def test_rows_are_the_models_in_any_order_of_ids(evict, max_rows, admit_after):
    bounds = {"max_rows": max_rows, "evict": evict, "admit_after": admit_after}
    table, shuffled, model = make(growing(**bounds)), make(growing(**bounds)), Model(**bounds)
    generator = np.random.default_rng(max_rows)
    for now in range(150):
        ids = np.unique(generator.zipf(1.2, generator.integers(40)) % 400 - 200)
        update(table, ids, ADAM)
        update(shuffled, generator.permutation(ids), ADAM)
        model.update(ids.tolist(), now)
        for row_id in ids[:3] if now % 50 == 49 else ():
            table.delete_rows(np.array([row_id]))
            shuffled.delete_rows(np.array([row_id]))
            model.delete(row_id)
        assert held(table) == sorted(model.last)
    assert table.tally == (150, model.admitted, model.evicted)
    assert model.evicted > 0
    assert snapshot(shuffled) == snapshot(table)


def test_an_evicted_id_comes_back_as_new_and_a_lookup_changes_nothing():
    table, fresh = make(growing(max_rows=1)), make(growing())
    for row_id in (5, 6):
        update(table, [row_id], ADAM)
    before, (got, first) = snapshot(table), np.empty((2, 1, DIM), np.float32)
    table.read_rows(np.array([5]), got, 2)
    fresh.read_rows(np.array([5]), first, None)
    assert snapshot(table) == before
    assert np.array_equal(got, first)
    update(table, [5], ADAM)
    for ids in ([], [], [5]):
        update(fresh, ids, ADAM)
    assert np.array_equal(table.weight[0], fresh.weight[0])
    assert np.array_equal(table.state[:, 0], fresh.state[:, 0])


def test_memory_is_flat_under_endless_new_ids(monkeypatch):
    monkeypatch.setattr(bounded, "_LEAST_CANDIDATES", 1)
    tables = {"t": (table := make(growing("t", max_rows=2000, admit_after=2)))}
    journal, sizes = Journal(tables, undoes=True), []
    tracemalloc.start()
    try:
        for step in range(90):
            once, twice = np.arange(1000) + 1000 * step, -1 - np.arange(500) - 250 * step
            update(table, np.concatenate((once, twice)), ADAM)
            journal.mark(step)
            table.mark()
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert (table.count, table.candidates.count) == (2000, 4000)
    assert max(held(table)) < 0
    assert max(sizes[60:]) - max(sizes[30:60]) < 50_000  # 37,500 ids have come since


def test_an_update_with_more_ids_than_rows_says_so_once(caplog):
    table = make(growing(max_rows=2))
    for ids in ([9, 7, 8], [1, 2, 8]):
        update(table, ids)
    assert held(table) == [1, 8]
    [record] = caplog.records
    assert "raise max_rows" in record.getMessage()


def test_loaded_rows_skip_admission_and_evict_any_but_each_other():
    table = make(growing(max_rows=3, admit_after=2))
    for _ in range(2):
        update(table, [1, 2, 3])
    for ids in ([10, 10], [11], [10, 12]):
        table.write_rows(np.array(ids), np.ones((len(ids), DIM), np.float32))
    assert held(table) == [10, 11, 12]
    with pytest.raises(UsageError, match="more have been loaded since its last update; raise max_rows"):
        table.write_rows(np.array([13]), np.ones((1, DIM), np.float32))
    for _ in range(2):
        update(table, [4])
    assert held(table) == [4, 11, 12]


def test_a_shard_that_is_given_too_many_rows_keeps_the_most_recent():
    whole = make(growing(max_rows=40))
    for row_id in range(100):
        update(whole, [row_id * 7919], ADAM)
    dumped = contents.dump({"growing": whole})
    parts = [make(growing(max_rows=40), part, 4) for part in range(4)]
    for table in parts:
        contents.require_room(table, dumped["entries"][0], 40)
        contents.restore({"growing": table}, dumped)
        ids = np.array(held(whole))
        assert held(table) == ids[table.placement.positions(ids)[table.part]][-10:].tolist()
        assert rows_of(table).items() <= rows_of(whole).items()
    assert sum(table.count for table in parts) < 40
    assert sum(table.tally.admitted - table.tally.evicted - table.count for table in parts) == 0


@pytest.mark.parametrize("bounds", [{}, {"max_rows": 9}])
def test_a_load_does_not_quietly_shrink_a_larger_table(bounds):
    saved = make(growing(**bounds))
    update(saved, range(5))
    dumped = contents.dump({"growing": saved})
    with pytest.raises(UsageError, match="5 are needed; raise max_rows"):
        contents.restore({"growing": make(growing(max_rows=4))}, dumped)
    contents.restore({"growing": (table := make(growing(max_rows=5, admit_after=2)))}, dumped)
    assert np.array_equal(table.weight, saved.weight[:5])
