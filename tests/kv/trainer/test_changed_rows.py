"""A Trainer's sparse parameters equal the store's after every step, though few of their rows travel."""

import warnings

import pytest
import torch
from torch import nn

import gradwire as gw
from gradwire.trace.meter import meter

ROWS, DIM = 40_000, 4  # large enough to be split


class Run:
    def __init__(self, name, **options):
        self.store, self.layer = gw.kv.create(name), nn.Embedding(ROWS, DIM, sparse=True)
        self.trainer = gw.kv.Trainer(self.layer, "sgd", {"momentum": 0.5, **options}, kvstore=self.store)
        self.steps = 0

    def step(self, *, looks_up=True):
        """Gives the share of the table that travelled."""
        self.steps += 1
        before = meter.moved_bytes
        if looks_up:
            self.layer(torch.arange(5) * 7001 + 10 * self.steps + gw.rank()).square().sum().backward()
        self.trainer.step(1, ignore_stale_grad=True)
        return (meter.moved_bytes - before) / self.layer.weight.nbytes

    def assert_current(self):
        assert torch.equal(self.layer.weight, self.store.pull(0))


def test_only_changed_rows_travel_whoever_changed_them(any_pool):
    def work():
        run = Run("dist_sync")
        assert run.step() >= 1
        for step in range(3):
            assert run.step(looks_up=step != gw.rank()) < 0.01
            run.assert_current()

    any_pool.run(work)


def test_asynchronous_workers_get_all_that_the_others_changed_meanwhile(pool):
    def work():
        run = Run("dist_async")
        run.step()
        for rank in (0, 1, 0):
            run.store.barrier()
            for _ in range(3 if rank == gw.rank() else 0):
                assert run.step() < 0.01
                run.assert_current()
        run.store.barrier()

    pool.run(work)


@pytest.mark.parametrize("event", ["rank 0 edits", "rank 1 edits", "load", "dense update"])
def test_any_other_change_brings_the_whole_parameter(pool, event, tmp_path):
    def work():
        run = Run("dist_sync", lazy_update=event != "dense update", wd=0.1)
        state = gw.State(layer=run.layer, trainer=run.trainer)
        run.step()
        state.save(tmp_path)
        run.step()
        if event == f"rank {gw.rank()} edits":
            with torch.no_grad():
                run.layer.weight[3] = 9
        if event == "load":
            state.load(tmp_path)
        run.step()
        run.assert_current()
        assert (run.layer.weight[3, 0] == 9) == (event == "rank 0 edits")

    pool.run(work)


@pytest.mark.parametrize("row", [20, 21], ids=["worker 0 trains it next", "worker 1 does"])
def test_an_edit_through_data_is_kept_or_else_reported(pool, row):
    def work():
        run = Run("dist_sync", learning_rate=0.01)
        run.step()
        run.layer.weight.data[row] = 100
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            run.step()
            assert run.step() < 0.01
        run.assert_current()
        return run.layer.weight[row, 0].item() > 90, [str(each.message) for each in caught]

    (is_kept, reports), (is_kept_too, others) = pool.run(work)
    assert is_kept == is_kept_too == (row == 20) and not others
    assert ["written through .data" in report for report in reports] == [True] * (row == 21)


def test_an_edit_through_data_of_a_row_that_nobody_trains_outlasts_a_checkpoint(pool, tmp_path):
    def work():
        run = Run("dist_sync")
        state = gw.State(layer=run.layer, trainer=run.trainer)
        run.step()
        run.layer.weight.data[3] = 9
        state.save(tmp_path)
        state.load(tmp_path)
        run.step()
        run.assert_current()
        return run.layer.weight[3, 0].item()

    assert pool.run(work) == [9, 9]
