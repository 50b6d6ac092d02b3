from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gradwire as gw
from gradwire.feed import DatasetError, Mix, Shards
from gradwire.feed.sampling.blend import blend
from tests.feed.helpers import feeds_of, indices


class Noisy:
    epoch = 0

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.epoch + torch.rand(())

    def set_epoch(self, epoch):
        self.epoch = epoch


@given(st.lists(st.integers(0, 40), min_size=1, max_size=5), st.integers(1, 9))
def test_each_draw_has_one_place_however_the_epoch_is_cut(counts, step):
    def cut_by(step):
        filled = {}
        for start in range(0, sum(counts), step):
            for number, draws, places in blend(counts, start, min(start + step, sum(counts))):
                filled |= {start + place: (number, draw) for draw, place in zip(draws, places, strict=True)}
        return [filled[position] for position in range(sum(counts))]

    assert cut_by(step) == cut_by(1000)
    assert sorted(cut_by(step)) == [(n, draw) for n, count in enumerate(counts) for draw in range(count)]


@pytest.mark.parametrize("shuffle", [False, True])
def test_weights_hold_in_each_batch_and_no_source_repeats_before_it_is_through(shuffle):
    shards = Shards([range(100, 106), range(106, 110)], iter)
    mix = Mix([range(90), shards, lambda: range(200, 220), range(300, 400)], [1, 2, 1, 0])
    (feed,) = feeds_of(1, mix, batch_size=12, shuffle=shuffle)
    batches = [batch.tolist() for _ in range(3) for batch in feed]
    assert len(feed) == 10
    assert all(Counter(value // 100 for value in batch) == {0: 3, 1: 6, 2: 3} for batch in batches)
    for number, length in enumerate([90, 10, 20]):
        own = [value % 100 for batch in batches for value in batch if value // 100 == number]
        passes = [own[start : start + length] for start in range(0, len(own) - length + 1, length)]
        assert all(
            sorted(each) == list(range(length)) and (each != sorted(each)) == shuffle for each in passes
        )


def test_a_mixture_resumes_on_other_workers_but_not_with_other_weights():
    def mix(weight):
        return Mix([Mix([range(7), range(10, 30)], [1, 1]), range(100, 150)], [weight, 1], samples=61)

    (feed,) = feeds_of(1, mix(2), batch_size=9, shuffle=True, seed=4)
    list(feed), next(iter(feed))
    state, rest = feed.state_dict(), indices(feed)
    feeds = feeds_of(3, mix(2), global_batch_size=5, shuffle=True)
    for each in feeds:
        each.load_state_dict(state)
    assert indices(share for step in zip(*feeds, strict=True) for share in step) == rest and len(rest) == 52
    (other,) = feeds_of(1, mix(3), batch_size=9, shuffle=True)
    other.load_state_dict(state)
    with pytest.raises(gw.UsageError, match="how they are combined"):
        list(other)


def test_a_repeated_sample_is_augmented_afresh_and_its_source_hears_of_the_epoch():
    (feed,) = feeds_of(1, Mix([Noisy()], [1], samples=8), batch_size=8)
    feed.set_epoch(3)
    values = indices(feed)
    assert len(set(values)) == 8 and {int(value) for value in values} == {3}


@pytest.mark.parametrize("weights", [[1], [0, 0], [1, -1], [1, float("nan")], ["a", 1], None])
def test_bad_weights_are_refused(weights):
    with pytest.raises(gw.UsageError, match="a weight of 0 or more for each of its 2 sources"):
        Mix([range(3), range(3)], weights)


@pytest.mark.parametrize(("second", "weight", "message"), [([], 1, "has no samples"), ([1], 1e-3, "none of")])
def test_a_source_that_would_never_be_read_is_an_error(second, weight, message):
    with pytest.raises(DatasetError, match=message):
        len(feeds_of(1, Mix([range(9), second], [1, weight]), batch_size=1)[0])
