"""Feeds in launched jobs, with real feeders."""

import gc
import itertools
import os
import threading
from collections import namedtuple

import psutil
import pytest
import torch
from torch.utils.data import TensorDataset

import gradwire as gw
from gradwire.feed import DatasetError
from tests.feed import datasets
from tests.feed.datasets import Faulty, Large, Logged, Numbers
from tests.feed.helpers import feeds_of, indices, plain
from tests.support.jobs import wait_until
from tests.support.pool import shared_pool

TCP = {"GRADWIRE_FORCE_TCP": "1"}


@pytest.fixture
def job():
    return shared_pool(workers=3, feeders=2)


def two_epochs(feed):
    return plain([list(feed), list(feed)])


@pytest.mark.parametrize(
    "source", [datasets.augmented, datasets.Mixed(10), datasets.sharded, Large(30, 9000)]
)
def test_feeders_make_the_batches_that_workers_would(job, source):
    options = {"global_batch_size": 8, "shuffle": True, "seed": 3}

    def read():
        feed = gw.Feed(source, **options)
        return two_epochs(feed), sum(feeder["batches"] for feeder in feed.status()["feeders"].values())

    for (batches, fed), local in zip(job.run(read), feeds_of(3, source, **options), strict=True):
        assert batches == two_epochs(local)
        assert 2 * len(local) <= fed <= 3 * len(local)  # the next epoch is prefetched


def test_each_feeder_builds_the_source_once_and_no_worker_does(job, tmp_path):
    def read():
        def build():
            with (tmp_path / "builders").open("a") as file:
                file.write(f"{os.getppid()}\n")
            return Numbers(30)

        feed = gw.Feed(build, batch_size=2)
        wait_until(lambda: [f["state"] for f in feed.status()["feeders"].values()] == ["working"] * 2, "both")
        gw.barrier()
        return len(feed)

    assert job.run(read) == [5, 5, 5]
    builders = sorted(map(int, (tmp_path / "builders").read_text().split()))
    assert builders == sorted(job.pid("feeder", rank) for rank in range(2))


def test_several_feeds_run_at_once_and_keep_the_scripts_classes(job):
    def read():
        Batch = namedtuple("Batch", "values")
        train = gw.Feed(Numbers(60), batch_size=4, collate_fn=lambda got: Batch(torch.tensor(got)))
        validation = gw.Feed(range(100, 106), batch_size=1)
        return [(type(batch) is Batch, batch.values.tolist(), indices(validation)) for batch in train]

    for rank, steps in enumerate(job.run(read)):
        starts = range(4 * rank, 60, 12)
        assert steps == [(True, list(range(start, start + 4)), [100 + rank, 103 + rank]) for start in starts]


def test_97_samples_on_three_workers_give_the_gradient_of_the_global_mean(job):
    generator = torch.Generator().manual_seed(0)
    data = TensorDataset(torch.randn(97, 5, generator=generator), torch.randn(97, 1, generator=generator))

    def train(distributed):
        torch.manual_seed(0)
        model = torch.nn.Linear(5, 1)
        feed = gw.Feed(data, global_batch_size=12, shuffle=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        if distributed:
            optimizer = gw.DistributedOptimizer(optimizer, model, feed=feed)
        gradients = []
        for x, y in feed:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x), y).backward()
            gradients.append(model.weight.grad.clone())
            optimizer.step()
        return gradients, feed.last_share

    results = job.run(train, True)
    assert [share for _, share in results] == [(1, 1), (0, 1), (0, 1)]
    for gradients, _ in results:
        torch.testing.assert_close(gradients, train(False)[0])


def test_ten_samples_on_three_workers_count_once_in_a_metric(job):
    def evaluate():
        totals = torch.zeros(2)
        for values in gw.Feed(Numbers(10), batch_size=3):
            totals += gw.allreduce(torch.tensor([values.square().sum(), len(values)]), op="sum")
        return totals.tolist()

    assert job.run(evaluate) == [[285, 10]] * 3


def test_a_state_from_four_workers_resumes_on_two_without_loading_again(tmp_path):
    options = {"global_batch_size": 12, "shuffle": True}
    whole = [batch.tolist() for batch in gw.Feed(Numbers(96), **options)]

    def read(feed, steps=None):
        return [batch.tolist() for batch in itertools.islice(feed, steps)], feed.state_dict()

    class LoggedByEpoch(Logged):
        def set_epoch(self, epoch):
            self.log = tmp_path / f"epoch-{epoch}"

    def resume(state):
        feed = gw.Feed(LoggedByEpoch(96, tmp_path / "epoch-0"), **options)
        feed.load_state_dict(state)
        feed.set_epoch(0)
        return read(feed)

    def joined(results):
        return [list(itertools.chain(*step)) for step in zip(*(shares for shares, _ in results), strict=True)]

    early = [read(feed, 3) for feed in feeds_of(4, Numbers(96), **options)]
    late = shared_pool(workers=2, feeders=1, env=TCP).run(resume, early[0][1])
    assert joined(early) == whole[:3] and joined(late) == whole[3:]
    assert sorted(map(int, (tmp_path / "epoch-0").read_text().split())) == sorted(itertools.chain(*whole[3:]))


@pytest.mark.parametrize("over_tcp", [False, True])
def test_kept_batches_stay_intact_while_their_memory_is_reused(job, over_tcp):
    def read():
        feed = gw.Feed(Large(300), batch_size=1)
        kept = [(images[0, 5:], index) for step, (images, index) in enumerate(feed) if step % 2]
        list(feed)
        with open("/proc/self/maps") as maps:
            segments = maps.read().count("gradwire-batch")
        feed.close()
        return all((images == index).all() for images, index in kept), segments

    pool = shared_pool(workers=2, feeders=1, env=TCP) if over_tcp else job
    for intact, segments in pool.run(read):
        assert intact and (segments == 0 if over_tcp else 0 < segments < 100)


def test_prefetch_is_bounded_in_bytes_and_is_no_part_of_the_state(job, tmp_path):
    class Counted(Large):
        def __getitem__(self, index):
            (tmp_path / str(index)).touch()
            return super().__getitem__(index)

    def read():
        feed = gw.Feed(Counted(300), batch_size=1, prefetch_bytes=2_000_000)
        next(iter(feed))
        wait_until(lambda: feed.status()["prefetched_bytes"] >= 3 * 4 << 17, "three batches")
        gw.barrier()
        return feed.status()["prefetched_bytes"], feed.state_dict()["position"]

    assert all(held <= 2_000_000 and position == 3 for held, position in job.run(read))
    assert sorted(int(path.name) for path in tmp_path.iterdir()) == list(range(12))


def test_a_reader_that_stops_after_5_of_100_batches_finds_the_other_95(job):
    def read():
        feed = gw.Feed(Numbers(300), batch_size=1)
        early = indices(itertools.islice(feed, 5))
        state = feed.state_dict()
        late = indices(feed)
        next(iter(feed))
        feed.load_state_dict(state)
        return early, late, indices(feed)

    for rank, (early, late, again) in enumerate(job.run(read)):
        assert early + late == list(range(rank, 300, 3)) and len(late) == 95 and again == late


def test_an_exception_arrives_with_its_index_and_the_remote_traceback(job):
    first, error, third = job.outcomes(lambda: len(list(gw.Feed(Faulty(24, 14), batch_size=2))))
    assert first == third == 4 and isinstance(error, DatasetError) and error.index == 14
    assert "in feeder " in str(error) and 'raise OSError(f"image {index} is truncated")' in str(error)


def test_a_source_that_cannot_be_built_or_sent_says_so(job):
    with pytest.raises(DatasetError, match=r"in feeder \d, building the source raised ZeroDivisionError"):
        job.run(lambda: len(gw.Feed(lambda: 1 / 0, batch_size=1)))
    with pytest.raises(gw.UsageError, match="pass a function"):
        job.run(lambda: gw.Feed([(n for n in range(3))], batch_size=1))


def test_workers_with_different_seeds_are_caught(job):
    outcomes = job.outcomes(
        lambda: len(list(gw.Feed(Numbers(9), batch_size=1, shuffle=True, seed=gw.rank())))
    )
    errors = [outcome for outcome in outcomes if outcome != 3]
    assert errors and all(
        isinstance(error, gw.MismatchError) and "has seed" in str(error) for error in errors
    )


def test_one_worker_can_build_and_read_a_feed_alone(job):
    def read():
        return gw.rank() == 1 and indices(gw.Feed(Numbers(6), batch_size=1))

    assert job.run(read) == [False, [1, 4], False]


def test_a_dropped_feed_leaves_no_thread_or_descriptor(job):
    def count_after_use():
        def connections():
            return [thread for thread in threading.enumerate() if thread.name == "gradwire-feed-connection"]

        def segments():
            return [path for path in psutil.Process().memory_maps() if "gradwire-batch" in path.path]

        gc.collect()
        count = sum(1 for _ in gw.Feed(Large(30), batch_size=1))
        wait_until(lambda: not connections() and not segments(), "the feed to go", timeout_s=20)
        return count

    assert job.run(count_after_use) == [10] * 3


@pytest.mark.gpu
def test_fed_batches_arrive_on_the_gpu(job):
    def read():
        batches = list(gw.Feed(Large(90), batch_size=1, device=gw.device()))
        return all(images.is_cuda and (images == index).all() for images, index in batches)

    assert job.run(read) == [True] * 3
