import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

import gradwire as gw
from gradwire.feed import DatasetError, Shards
from tests.feed.datasets import count_to, jitter
from tests.feed.helpers import feeds_of


def rows(feeds, steps=None):
    shares = [list(itertools.islice(feed, steps)) for feed in feeds]
    return [row for step in zip(*shares, strict=True) for share in step for row in share]


@given(
    lengths=st.lists(st.integers(0, 12), unique=True, max_size=6),
    workers=st.integers(1, 4),
    steps=st.integers(0, 5),
    shuffle=st.booleans(),
)
def test_each_record_comes_once_whatever_the_workers_and_the_resume_point(lengths, workers, steps, shuffle):
    source = Shards(lengths, count_to, transform=jitter)
    options = {"global_batch_size": 5, "shuffle": shuffle, "collate_fn": list}
    (alone,) = feeds_of(1, source, **options)
    whole = rows([alone])
    assert sorted(row[:2] for row in whole) == sorted(row for length in lengths for row in count_to(length))

    (first,) = feeds_of(1, source, **options)
    early = rows([first], min(steps, len(first)))
    resumed = feeds_of(workers, source, **options)
    for feed in resumed:
        feed.load_state_dict(first.state_dict())
    assert early + rows(resumed) == whole


def test_shards_and_their_records_are_shuffled_anew_each_epoch():
    feed = gw.Feed(Shards(range(10, 18), count_to), batch_size=200, shuffle=True, collate_fn=list)
    first, second = rows([feed]), rows([feed])
    visits = [[shard for shard, _ in itertools.groupby(row[0] for row in epoch)] for epoch in (first, second)]
    assert sorted(visits[0]) == list(range(10, 18)) and visits[0] != visits[1]
    assert [row for row in first if row[0] == 17] != [row for row in second if row[0] == 17]


def test_with_lengths_a_resumed_feed_opens_only_the_files_that_it_needs(tmp_path):
    paths = [tmp_path / f"{name}.txt" for name in "abc"]
    paths[2].write_text("e\nf\n")
    feed = gw.Feed(Shards(paths, lambda path: path.read_text().split(), lengths=[2, 2, 2]), batch_size=2)
    feed.load_state_dict({**feed.state_dict(), "position": 4, "size": 6})
    assert list(feed) == [["e", "f"]]


@pytest.mark.parametrize("length", [2, 4])
def test_a_shard_of_another_length_is_an_error(length):
    with pytest.raises(DatasetError, match=f"shard {length}.*should hold 3 records"):
        list(gw.Feed(Shards([length], count_to, lengths=[3]), batch_size=2))


def test_a_shard_that_cannot_be_read_is_named():
    with pytest.raises(DatasetError, match="cannot read shard 'three'"):
        len(gw.Feed(Shards([2, "three"], count_to), batch_size=2))


@pytest.mark.parametrize("shards", ["a.txt", {"a", "b"}, iter("ab")])
def test_shards_without_a_fixed_order_are_refused(shards):
    with pytest.raises(gw.UsageError, match="must be a list"):
        Shards(shards, open)
