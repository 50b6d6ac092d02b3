"""`sampler=` and `batch_sampler=`."""

import random

import numpy as np
import pytest
import torch
from torch.utils import data

import gradwire as gw
from tests.feed import datasets
from tests.feed.helpers import feeds_of, indices, plain
from tests.support.pool import shared_pool


class Buckets:
    """As people write them: it shuffles itself in place, and its batches vary in size and number."""

    def __init__(self):
        self.buckets, self.random = [list(range(13)), list(range(13, 30))], np.random.default_rng()

    def __iter__(self):
        for bucket in self.buckets:
            random.shuffle(bucket)
            step = int(self.random.integers(2, 6))
            yield from (bucket[start : start + step] for start in range(0, len(bucket), step))


class Rotating(data.Sampler):
    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return ((index + self.epoch) % 30 for index in range(30))


class Told(Rotating):
    def set_epoch(self, epoch):
        self.epoch = epoch


def by_length():
    utilities = pytest.importorskip("transformers.trainer_pt_utils")
    return {
        "sampler": utilities.LengthGroupedSampler(2, lengths=[n % 7 for n in range(30)]),
        "global_batch_size": 4,
    }


OPTIONS = {
    "random": lambda: {"sampler": data.RandomSampler(range(30)), "global_batch_size": 4},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler([1, 0, 3] * 10, 50), "global_batch_size": 4},
    "generator": lambda: {
        "batch_sampler": data.BatchSampler(
            data.SubsetRandomSampler(range(5, 25), torch.Generator()), 7, False
        )
    },
    "buckets": lambda: {"batch_sampler": Buckets()},
    "told": lambda: {"sampler": Told(), "global_batch_size": 4},
}


def global_batches(feeds):
    return [indices(shares) for shares in zip(*feeds, strict=True)]


@pytest.mark.parametrize("options", [*OPTIONS.values(), pytest.param(by_length, marks=pytest.mark.slow)])
def test_epochs_depend_on_the_seed_alone_and_resume_on_any_workers(options):
    before = torch.get_rng_state(), random.getstate()
    (feed,) = feeds_of(1, range(30), seed=1, **options())
    first, steps = global_batches([feed]), len(feed)
    states, second = zip(*[(feed.state_dict(), batch.tolist()) for batch in feed], strict=True)
    assert first != list(second) and steps == len(second)
    assert torch.get_rng_state().equal(before[0]) and random.getstate() == before[1]
    for done, state in enumerate(states, 1):
        feeds = feeds_of(3, range(30), **options())
        for each in feeds:
            each.load_state_dict(state)
        assert global_batches(feeds) == list(second[done:])


def test_the_samplers_own_meaning_holds():
    (feed,) = feeds_of(1, range(3), sampler=data.WeightedRandomSampler([1, 0, 3], 4000), batch_size=4000)
    counts = next(iter(feed)).bincount().tolist()
    assert counts[1] == 0 and 2850 < counts[2] < 3150
    feeds = feeds_of(2, range(10, 20), batch_sampler=[[3, 1, 4], [], [1], np.array([5, 9])])
    assert [indices(each) for each in feeds] == [[13, 11, 11, 15], [14, 19]]
    (feed,) = feeds_of(1, datasets.augmented(), sampler=[0] * 5, batch_size=5)
    assert len({str(value) for value in next(iter(feed))[1].tolist()}) == 5


def test_feeders_follow_a_sampler_even_when_it_changes_between_epochs():
    def epochs(feed, sampler):
        seen = [plain(list(feed)), plain(list(feed))]
        sampler.weights[1:] = 0
        return seen, indices(batch[0] for batch in feed)

    def read():
        sampler = data.WeightedRandomSampler([1.0] * 97, 130)
        return epochs(gw.Feed(datasets.augmented, sampler=sampler, global_batch_size=16), sampler)

    for rank, (seen, last) in enumerate(shared_pool(workers=3, feeders=2).run(read)):
        sampler = data.WeightedRandomSampler([1.0] * 97, 130)
        feed = feeds_of(3, datasets.augmented, sampler=sampler, global_batch_size=16)[rank]
        assert (seen, last) == epochs(feed, sampler) and set(last) == {0}


def test_more_indices_than_a_socket_holds_reach_a_feeder():
    def read():
        source, order = data.TensorDataset(torch.arange(600_000)), range(599_999, -1, -1)
        feed = gw.Feed(source, sampler=order, batch_size=100_000, feeders=1)
        return torch.cat([batch[0] for batch in feed]).equal(torch.tensor(order))

    assert shared_pool(workers=1).run(read) == [True]


def test_a_state_from_another_order_is_refused():
    (feed,) = feeds_of(1, range(30), sampler=data.RandomSampler(range(30)), batch_size=4)
    next(iter(feed))
    for options in ({}, {"sampler": range(30)}):
        with pytest.raises(gw.UsageError, match="the sampler has changed"):
            feeds_of(1, range(30), batch_size=4, **options)[0].load_state_dict(feed.state_dict())


class Endless(data.Sampler):
    def __len__(self):
        return 30

    def __iter__(self):
        return iter(lambda: 0, 1)


DISTRIBUTED = data.DistributedSampler(range(30), num_replicas=1, rank=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": DISTRIBUTED}, "divide that part again"),
        ({"sampler": gw.Sampler(range(30))}, "divide that part again"),
        (
            {"batch_sampler": data.BatchSampler(DISTRIBUTED, 2, False), "batch_size": None},
            "DistributedSampler",
        ),
        ({"sampler": range(3), "shuffle": True}, "each decide the order"),
        ({"batch_sampler": [[0]]}, "pass no batch size"),
        ({"sampler": iter(range(3))}, "each time that it is iterated"),
        ({"sampler": [30]}, "index 30, but the source has 30"),
        ({"sampler": [[0, 1]]}, "lists as batch_sampler="),
        ({"batch_sampler": [0, 1], "batch_size": None}, "integers as sampler="),
        ({"sampler": Endless()}, "does not end"),
        ({"sampler": Rotating()}, "counting its own epochs"),
        ({"sampler": range(3), "source": datasets.sharded}, "take no sampler"),
    ],
)
def test_what_would_lose_samples_or_not_resume_is_refused(options, message):
    with pytest.raises(gw.Error, match=message):
        (feed,) = feeds_of(1, **{"source": range(30), "batch_size": 4, **options})
        list(feed), list(feed)
