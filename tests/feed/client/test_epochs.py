"""`set_epoch` and `as_loader`, and loops that get nothing."""

import itertools
import json
from pathlib import Path

import pytest
from torch.utils.data import ConcatDataset, Subset

import gradwire as gw
from gradwire.runtime.participant import participants_of
from tests.feed.datasets import Numbers, Seasonal
from tests.feed.helpers import feeds_of, indices, plain
from tests.support.pool import shared_pool

FIXTURES = Path(__file__).parents[1] / "fixtures"


def shuffled(source=None):
    return feeds_of(1, source or Numbers(8), batch_size=2, shuffle=True)[0]


def take(batches, count):
    return indices(itertools.islice(batches, count))


def epochs_told(batches):
    return {epoch for _, epochs, _ in batches for epoch in epochs.tolist()}


@pytest.fixture(scope="module")
def orders():
    feed = shuffled()
    return [indices(feed) for _ in range(4)]


def test_set_epoch_goes_to_the_start_of_any_epoch(orders, caplog):
    feed = shuffled()
    for epoch, steps in [(0, 4), (1, 4), (3, 1), (3, 4), (0, 2)]:
        feed.set_epoch(epoch)
        assert (feed.epoch, take(feed, steps)) == (epoch, orders[epoch][: 2 * steps])
    assert not caplog.text


@pytest.mark.parametrize("steps", [1, 4])
def test_each_loop_over_a_loader_is_a_new_epoch(orders, steps, caplog):
    loader = shuffled().as_loader()
    iter(loader)
    assert [take(loader, steps), indices(loader), take(loader, steps), indices(loader)] == [
        orders[0][: 2 * steps],
        orders[1],
        orders[2][: 2 * steps],
        orders[3],
    ]
    loader.sampler.set_epoch(1)
    assert indices(loader) == orders[1] and len(loader) == 4 and not caplog.text


@pytest.mark.parametrize("steps", [0, 1, 4])
@pytest.mark.parametrize("view", [lambda feed: feed, gw.Feed.as_loader])
@pytest.mark.parametrize("calls", [0, 2])
def test_the_first_loop_after_a_restore_goes_on(orders, view, steps, calls, caplog):
    saved, resumed = view(shuffled()), view(shuffled())
    saved.set_epoch(2)
    early = take(saved, steps)
    resumed.load_state_dict(saved.state_dict())
    for _ in range(calls):
        resumed.set_epoch(2)
    assert early + indices(resumed) == orders[2] and indices(resumed) == orders[3]
    assert not caplog.text


def test_a_restore_holds_set_epoch_back_only_for_its_own_epoch_and_until_a_batch_is_taken(orders):
    feed = shuffled()
    take(feed, 1)
    state = feed.state_dict()
    feed.load_state_dict(state)
    feed.set_epoch(1)
    assert indices(feed) == orders[1]
    feed.load_state_dict(state)
    take(feed, 1)
    feed.set_epoch(0)
    assert indices(feed) == orders[0]


def test_a_loader_in_a_state_goes_on_from_a_checkpoint_and_from_a_recovery(orders, tmp_path):
    def build():
        return gw.Feed(Numbers(8), batch_size=2, shuffle=True).as_loader()

    loader, resumed = build(), build()
    take(loader, 1), take(loader, 3)
    gw.State(loader=loader).save(tmp_path)
    gw.State(loader=resumed).load(tmp_path)
    assert indices(resumed) == orders[1][6:]
    commit = loader.state_dict()
    take(loader, 2)
    participants_of(loader)[0].enter_generation()
    loader.load_state_dict(commit)
    assert indices(loader) == orders[1][6:]


def test_a_plain_feed_keeps_its_cursor_and_warns_of_the_empty_loop(caplog):
    feed = shuffled()
    assert [len(take(feed, 4)) for _ in range(4)] == [8, 0, 8, 0]
    assert caplog.text.count("gets no batch") == 1 and "feed.set_epoch(n)" in caplog.text


@pytest.mark.parametrize("view", [lambda feed: feed, gw.Feed.as_loader])
def test_drop_last_says_so_when_it_drops_everything(view, caplog):
    feed = view(feeds_of(2, Numbers(5), batch_size=3, drop_last=True)[0])
    feed.load_state_dict(feed.state_dict())
    assert list(feed) == []
    assert "leaves out all 5 samples, which are fewer than a global batch of 6" in caplog.text


@pytest.mark.parametrize(
    "wrap",
    [lambda data: data, lambda data: lambda: data, lambda data: ConcatDataset([Subset(data, [1, 2, 5])])],
)
def test_the_dataset_hears_of_epochs_once_set_epoch_is_called(wrap):
    feed, resumed = shuffled(wrap(Seasonal(8))), shuffled(wrap(Seasonal(8)))
    assert epochs_told(feed) == {-1}
    feed.set_epoch(5)
    assert (epochs_told(feed), epochs_told(itertools.islice(feed, 1))) == ({5}, {6})
    resumed.load_state_dict(feed.state_dict())
    assert plain(list(resumed)) == plain(list(feed))


def test_a_stored_state_that_tells_the_epoch_still_does():
    state = json.loads((FIXTURES / "state_v1_tells_epoch.json").read_text())
    feed = shuffled(Seasonal(8))
    feed.load_state_dict(state)
    assert feed.state_dict() == state and epochs_told(feed) == {3}


def test_a_set_epoch_that_changes_the_length_is_refused():
    class Growing(list):
        def set_epoch(self, epoch):
            self.append(epoch)

    with pytest.raises(gw.feed.DatasetError, match=r"set_epoch\(1\) raised .* from 1 to 2"):
        shuffled(Growing([0])).set_epoch(1)


@pytest.mark.parametrize("source", [Seasonal(7), lambda: Seasonal(7)])
def test_feeders_set_the_epoch_and_pad_as_workers_would(source):
    options = {"global_batch_size": 3, "shuffle": True, "empty_share": "pad"}

    def read(feed):
        batches = []
        for epoch, steps in [(2, 1), (2, 3), (0, 3), (7, 3)]:
            feed.set_epoch(epoch)
            batches += itertools.islice(feed, steps)
            assert epochs_told(batches[-steps:]) == {epoch}
        return plain(batches)

    fed = shared_pool(workers=3, feeders=2).run(lambda: read(gw.Feed(source, **options)))
    assert fed == [read(feed) for feed in feeds_of(3, source, **options)]
