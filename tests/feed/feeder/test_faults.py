"""Feeders that join, die and freeze. Faults strike at a chosen sample or step."""

import os
import signal

import psutil
import pytest

import gradwire as gw
from gradwire.feed import DatasetError
from tests.feed.datasets import Faulty, FaultyInBulk, Numbers, Sleepy
from tests.feed.helpers import indices
from tests.support.jobs import gradwire_run, is_running, wait_until, write_script
from tests.support.pool import Pool


@pytest.fixture(scope="module")
def job():
    with Pool(workers=1, feeders=3) as pool:
        yield pool


def states(feed):
    return [feeder["state"] for feeder in feed.status()["feeders"].values()]


def opened(source, feeders=3, **options):
    feed = gw.Feed(source, **options)
    wait_until(lambda: states(feed).count("working") == feeders, f"{feeders} feeders")
    return feed


def maker_of(job, rank):
    return wait_until(lambda: psutil.Process(job.pid("feeder", rank)).children(), "the feeder's fork")[0].pid


def test_a_frozen_feeders_work_moves_and_status_shows_it(job, tmp_path):
    def read():
        feed = opened(Faulty(400, 150, signal.SIGSTOP, tmp_path / "frozen"), batch_size=4, shuffle=True)
        first = indices(feed)
        during = states(feed)
        os.kill(int(os.readlink(tmp_path / "frozen")), signal.SIGCONT)
        second = indices(feed)
        wait_until(lambda: "stalled" not in states(feed), "the feeder's late answer")
        return first, second, during

    ((first, second, during),) = job.run(read)
    local = gw.Feed(Numbers(400), batch_size=4, shuffle=True)
    assert (first, second) == (indices(local), indices(local)) and "stalled" in during


def test_a_feeder_that_crashes_once_is_replaced(job, tmp_path):
    def read():
        feed = opened(Faulty(400, 150, signal.SIGKILL, tmp_path / "killed"), batch_size=4)
        seen = indices(feed)
        wait_until(lambda: set(states(feed)) <= {"working", "slow"}, "the replacement")
        return seen

    assert job.run(read) == [list(range(400))] and (tmp_path / "killed").is_symlink()


@pytest.mark.parametrize("kind", [Faulty, FaultyInBulk])
def test_a_sample_that_kills_every_feeder_is_named(job, kind):
    def read():
        feed, seen = opened(kind(40, 22, signal.SIGKILL), batch_size=4), []
        with pytest.raises(DatasetError, match=r"sample 22 killed 3 feeders .* SIGKILL") as caught:
            seen.extend(index for batch in feed for index in batch.tolist())
        return seen, caught.value.index

    assert job.run(read) == [(list(range(20)), 22)]


def test_a_source_that_kills_whoever_builds_it_is_given_up(job):
    with pytest.raises(DatasetError, match=r"building the source killed 3 feeders .* status 7"):
        job.run(lambda: len(gw.Feed(lambda: os._exit(7), batch_size=1)))


def test_feeders_with_different_data_are_caught(job):
    odd_one = job.pid("feeder", 1)

    def read():
        feed = gw.Feed(lambda: Numbers(10 + (os.getppid() == odd_one)), batch_size=1)
        wait_until(lambda: not list(feed), "the mismatch")

    with pytest.raises(gw.MismatchError, match="every feeder needs the same data"):
        job.run(read)


@pytest.mark.parametrize("in_feeders", [7, 12])
def test_a_dataset_that_has_another_length_in_the_feeders_is_caught(job, in_feeders):
    def read():
        worker = os.getpid()

        class Listing:
            def __len__(self):
                return 10 if os.getpid() == worker else in_feeders

            def __getitem__(self, index):
                return index

        return indices(gw.Feed(Listing(), batch_size=5, shuffle=True, timeout_s=10))

    with pytest.raises(gw.MismatchError, match=rf"{in_feeders} samples in feeder \d, but 10 in worker 0"):
        job.run(read)


def test_a_wait_for_frozen_feeders_has_a_deadline_and_the_feed_survives_it(job):
    def read(supervisors):
        feed = opened(Numbers(8), batch_size=4, timeout_s=0.3)
        makers = [psutil.Process(pid).children()[0] for pid in supervisors]
        for maker in makers:
            maker.suspend()
        wait_until(lambda: all(maker.status() == psutil.STATUS_STOPPED for maker in makers), "the freeze")
        with pytest.raises(gw.DeadlineError, match=r"worker 0 waited 0.3 s for a batch \(feeder \d is"):
            next(iter(feed))
        for maker in makers:
            maker.resume()
        wait_until(lambda: feed.status()["prefetched_bytes"], "the batch")
        return next(iter(feed)).tolist()

    assert job.run(read, [job.pid("feeder", rank) for rank in range(3)]) == [[0, 1, 2, 3]]


def test_a_feeder_that_joins_in_mid_epoch_takes_work(job):
    late = maker_of(job, 2)

    def read():
        os.kill(late, signal.SIGSTOP)
        feed, seen = opened(Sleepy(300), feeders=2, batch_size=3), []
        for step, batch in enumerate(feed):
            seen += batch.tolist()
            if step == 10:
                assert feed.status()["feeders"]["feeder 2"] == {"state": "starting", "batches": 0}
                os.kill(late, signal.SIGCONT)
                wait_until(lambda: states(feed)[2] == "working", "feeder 2")
        return seen, feed.status()["feeders"]["feeder 2"]["batches"]

    ((seen, batches),) = job.run(read)
    assert seen == list(range(300)) and batches > 0


def test_the_epoch_outlives_every_feeder(job):
    """Last in the module, since it leaves the job without feeders."""
    supervisors = [job.pid("feeder", rank) for rank in range(3)]
    makers = [maker_of(job, rank) for rank in range(3)]

    def read():
        feed, seen = opened(Numbers(600), batch_size=2), []
        for step, batch in enumerate(feed):
            seen += batch.tolist()
            if step in (20, 60, 100):
                os.kill(supervisors[step // 40], signal.SIGKILL)
                wait_until(lambda: not is_running(makers[step // 40]), "its fork to follow")  # noqa: B023
        return seen, states(feed)

    assert job.run(read) == [(list(range(600)), ["gone"] * 3)]


def test_a_deadly_sample_before_one_workers_first_batch_ends_the_job_and_is_named(tmp_path):
    script = """
        import ctypes, torch, gradwire as gw

        class Images:
            def __len__(self):
                return 8

            def __getitem__(self, index):
                return ctypes.string_at(0) if index == 3 else index

        for batch in gw.Feed(Images(), batch_size=2):
            gw.allreduce(batch, op="sum")
    """
    outcome = gradwire_run("-n", 2, "--feeders", 1, write_script(tmp_path, script), cwd=tmp_path)
    verdict = outcome.stderr.splitlines()[-1]
    assert outcome.status == 1 and "worker 1" in outcome.stderr.rpartition("gradwire: ")[2], outcome
    assert "sample 3 killed 3 feeders" in verdict and "SIGSEGV" in verdict, outcome
