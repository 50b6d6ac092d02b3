"""`feeders=N`, and prefetching from one epoch into the next."""

import gc
import os
import sys
import threading

import psutil
import pytest

import gradwire as gw
from tests.feed import datasets
from tests.feed.helpers import feeds_of, indices, plain
from tests.support.jobs import is_running, run_command, wait_until, write_script
from tests.support.pool import shared_pool

OPTIONS = {"global_batch_size": 8, "shuffle": True, "seed": 3}


def test_they_inherit_the_source_make_the_same_batches_and_end_with_the_feed():
    def read():
        before, lock = psutil.Process().children(), threading.Lock()
        feed = gw.Feed(lambda: lock and datasets.augmented(), feeders=2, **OPTIONS)
        batches, names = plain([list(feed), list(feed)]), list(feed.status()["feeders"])
        started = [
            p
            for child in psutil.Process().children()
            if child not in before
            for p in [child, *child.children()]
        ]
        del feed
        gc.collect()
        wait_until(lambda: not any(is_running(each.pid) for each in started), "the feeders to end")
        return batches, names, len(started)

    (local,) = feeds_of(1, datasets.augmented, **OPTIONS)
    expected = plain([list(local), list(local)]), ["own feeder 0", "own feeder 1"], 3
    assert shared_pool(workers=1).run(read) == [expected]


def test_they_work_beside_a_jobs_feeders_and_survive_a_crash(tmp_path):
    class CrashesOnce(datasets.Numbers):
        def __getitem__(self, index):
            if index == 13 and not (tmp_path / "crashed").exists():
                (tmp_path / "crashed").touch()
                os._exit(1)
            return index

    def read(source, feeders):
        feed = gw.Feed(source, feeders=1, **OPTIONS)
        wait_until(lambda: len(feed.status()["feeders"]) == feeders, "all feeders")
        return indices(feed)

    expected = [indices(feed) for feed in feeds_of(3, range(50), **OPTIONS)]
    assert shared_pool(workers=3, feeders=2).run(read, range(50), 3) == expected
    (seen,) = shared_pool(workers=1).run(read, CrashesOnce(50), 1)
    assert sorted(seen) == list(range(50)) and (tmp_path / "crashed").exists()


@pytest.mark.parametrize("options", [{"shuffle": True}, {"sampler": range(12)}])
def test_the_next_epoch_is_ready_when_it_starts_and_is_not_made_again(options):
    def read():
        feed = gw.Feed(range(12), batch_size=4, feeders=1, **options)

        def made():
            return feed.status()["feeders"]["own feeder 0"]["batches"]

        epochs = []
        for epoch in range(3):
            feed.set_epoch(epoch)
            epochs.append(indices(feed))
            wait_until(lambda epoch=epoch: made() >= 3 * (epoch + 2), "the next epoch")
        feed.set_epoch(0)
        return made(), [*epochs, indices(feed)]

    (local,) = feeds_of(1, range(12), batch_size=4, **options)
    epochs = [indices(local) for _ in range(3)]
    assert shared_pool(workers=1).run(read) == [(12, [*epochs, epochs[0]])]


@pytest.mark.slow
def test_a_plain_script_keeps_its_classes_and_exits_with_the_feed_open(tmp_path):
    program = """
        import dataclasses
        import gradwire as gw

        @dataclasses.dataclass
        class Batch:
            values: list

        feed = gw.Feed(range(100), batch_size=2, collate_fn=Batch, feeders=2)
        print(next(iter(feed)) == Batch([0, 1]))
    """
    outcome = run_command([sys.executable, write_script(tmp_path, program)], cwd=tmp_path).succeeded()
    assert (outcome.stdout, outcome.stderr) == ("True\n", "")
