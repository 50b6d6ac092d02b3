"""A feed with no feeders. `test_job.py` shows that feeders make the same batches."""

import itertools
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader, IterableDataset, StackDataset, Subset, TensorDataset, random_split

import gradwire as gw
from gradwire.feed import DatasetError
from tests.feed import datasets
from tests.feed.datasets import Augmented, Faulty, FaultyInBulk, Logged, Mixed, Numbers
from tests.feed.helpers import feeds_of, indices, plain

FIXTURES = Path(__file__).parents[1] / "fixtures"


def global_batches(feeds, steps=None):
    """Each step's (index, draws) rows, over all workers. Fails if they take unequal numbers of steps."""
    shares = [list(itertools.islice(feed, steps)) for feed in feeds]
    return [
        [row for index, draws in step for row in zip(index.tolist(), draws.tolist(), strict=True)]
        for step in zip(*shares, strict=True)
    ]


@given(
    size=st.integers(0, 40),
    batch=st.integers(1, 13),
    before=st.integers(1, 5),
    after=st.integers(1, 5),
    steps=st.integers(0, 12),
    shuffle=st.booleans(),
    drop_last=st.booleans(),
)
def test_a_resumed_epoch_at_any_size_equals_one_workers(
    size, batch, before, after, steps, shuffle, drop_last
):
    options = {"global_batch_size": batch, "shuffle": shuffle, "drop_last": drop_last, "seed": 5}
    alone = feeds_of(1, Augmented(size), **options)
    first, second = global_batches(alone), global_batches(alone)
    seen = [index for step in first for index, _ in step]
    assert len(set(seen)) == len(seen) == (size - size % batch if drop_last else size)
    assert len(first) == len(alone[0])

    feeds = feeds_of(before, Augmented(size), **options)
    early = global_batches(feeds, min(steps, len(first)))
    assert all(feed.state_dict() == feeds[0].state_dict() for feed in feeds)
    resumed = feeds_of(after, Augmented(size), **options)
    for feed in resumed:
        feed.load_state_dict(feeds[0].state_dict())
    assert early + global_batches(resumed) == first
    assert global_batches(resumed) == second


@given(size=st.integers(1, 60), batch=st.integers(1, 7), before=st.integers(1, 4), after=st.integers(1, 4))
def test_a_batch_size_per_worker_resumes_with_each_sample_once(size, batch, before, after):
    feeds = feeds_of(before, Augmented(size), batch_size=batch, shuffle=True)
    early = global_batches(feeds, 1)
    assert feeds[0].last_share == (min(batch, -(-size // before)), min(size, batch * before))
    resumed = feeds_of(after, Augmented(size), batch_size=batch, shuffle=True)
    for feed in resumed:
        feed.load_state_dict(feeds[0].state_dict())
    assert sorted(index for step in early + global_batches(resumed) for index, _ in step) == list(range(size))


@pytest.mark.parametrize(
    "dataset",
    [Mixed(10), TensorDataset(torch.rand(10, 2, 3), torch.arange(10)), Subset(Mixed(10), [7, 2, 5, 1])],
)
@pytest.mark.parametrize("drop_last", [False, True])
def test_batches_equal_a_dataloaders(dataset, drop_last):
    feed = gw.Feed(dataset, batch_size=3, drop_last=drop_last)
    loader = DataLoader(dataset, batch_size=3, drop_last=drop_last)
    assert plain(list(feed)) == plain(list(loader)) and len(feed) == len(loader)


def test_the_cursor_stays_at_the_end_until_the_iterator_finishes():
    feed = gw.Feed(Numbers(4), batch_size=2)
    batches = iter(feed)
    assert indices([next(batches), next(batches)]) == [0, 1, 2, 3]
    restored = gw.Feed(Numbers(4), batch_size=2)
    restored.load_state_dict(feed.state_dict())
    assert (restored.epoch, list(restored), restored.epoch) == (0, [], 1)
    assert (feed.epoch, list(batches), feed.epoch) == (0, [], 1)


def test_a_feed_follows_a_process_group_that_is_formed_after_it(monkeypatch):
    (feed,) = feeds_of(1, Numbers(8), batch_size=2)
    for name, value in [("is_initialized", True), ("get_rank", 1), ("get_world_size", 2)]:
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    assert indices(feed) == [2, 3, 6, 7]


def test_draws_differ_by_sample_epoch_seed_and_generator():
    feed, other = (gw.Feed(Augmented(20), batch_size=20, seed=seed) for seed in (0, 1))
    draws = torch.cat([batch[1] for batch in [*feed, *feed, *other]])
    assert len(set(draws.flatten().tolist())) == draws.numel()


@pytest.mark.parametrize("wrap", [lambda data: Subset(data, range(12)), StackDataset])
def test_torchs_wrappers_are_seeded_by_sample(wrap):
    def rows(batch_size):
        feed = gw.Feed(wrap(Augmented(12)), batch_size=batch_size, collate_fn=list)
        return plain([sample for batch in feed for sample in batch])

    assert rows(3) == rows(12)


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_a_generator_that_only_rare_samples_use_is_seeded_for_them_too(draw):
    class Rarely(Numbers):
        def __getitem__(self, index):
            return draw() if index in (700, 705, 900) else 0.0

    def draws(batch_size):
        return [value for value in indices(gw.Feed(Rarely(1000), batch_size=batch_size)) if value]

    assert draws(10) == draws(1000) and len(set(draws(10))) == 3


def test_the_scripts_random_state_is_left_alone():
    def draws(read):
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        np.random.randn(), random.gauss(0, 1)  # each now holds a spare normal
        read()
        return torch.rand(()).item(), np.random.randn(), random.gauss(0, 1), random.random()

    assert draws(lambda: list(gw.Feed(datasets.augmented, batch_size=50))) == draws(lambda: None)


def test_the_scripts_autocast_does_not_reach_the_dataset():
    feed = gw.Feed(Numbers(1), batch_size=1, collate_fn=lambda _: torch.eye(2) @ torch.eye(2))
    with torch.autocast("cpu"):
        assert next(iter(feed)).dtype == torch.float32


def test_a_function_builds_the_same_source_everywhere():
    def build():
        return random_split(Numbers(50), [40, 10])[1]

    first = indices(gw.Feed(build, batch_size=4))
    torch.rand(1)
    assert indices(gw.Feed(build, batch_size=4)) == first and len(first) == 10


def test_getitems_and_collate_fn_get_whole_batches_and_repeat():
    class Bulk(Numbers):
        def __getitems__(self, wanted):
            return {"wanted": wanted, "noise": random.random()}

    def read():
        return list(gw.Feed(Bulk(5), batch_size=3, collate_fn=lambda got: (got, np.random.rand())))

    assert [batch[0]["wanted"] for batch in read()] == [[0, 1, 2], [3, 4]]
    assert read() == read() and read()[0][1] != read()[1][1]


def test_an_empty_share_has_the_form_of_a_batch():
    (batch,) = feeds_of(2, Mixed(1), global_batch_size=2)[1]
    assert batch["name"] == [] and batch["index"].shape == (0,)
    assert (batch["half"].shape, batch["half"].dtype) == ((0, 2), torch.bfloat16)
    assert batch["pair"].left.shape == (0, 3)


def test_an_empty_share_follows_a_custom_collate_fn():
    def collate(samples):
        offsets = np.cumsum([0, *map(len, samples)])
        return {"steps": pad_sequence(samples), "offsets": offsets, "count": len(samples), "task": "parse"}

    feed = feeds_of(2, [torch.ones(5)], global_batch_size=2, collate_fn=collate)[1]
    (batch,) = feed
    assert batch["steps"].shape == (5, 0) and batch["offsets"].tolist() == [0]
    assert (batch["count"], batch["task"], feed.last_share) == (0, "parse", (0, 1))


def test_resuming_loads_no_earlier_sample(tmp_path):
    feed = gw.Feed(Logged(10**9, tmp_path / "log"), batch_size=4, shuffle=True)
    feed.load_state_dict({**feed.state_dict(), "size": 10**9, "position": 10**9 - 6})
    assert indices(feed) == list(map(int, (tmp_path / "log").read_text().split()))
    assert len((tmp_path / "log").read_text().split()) == 6


@pytest.mark.parametrize("case", json.loads((FIXTURES / "state_v1.json").read_text()))
def test_a_stored_state_still_gives_the_same_batch(case):
    source = datasets.sharded if case["source"] == "shards" else Augmented(case["state"]["size"])
    feed = gw.Feed(source, global_batch_size=3, shuffle=True, collate_fn=datasets.as_lists)
    feed.load_state_dict(case["state"])
    assert feed.state_dict() == case["state"]
    *numbers, draws = next(iter(feed))
    assert numbers == case["numbers"]
    assert [float(np.ravel(draw)[0]) for draw in draws] == pytest.approx(case["draws"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "upgrade gradwire"),
        ({"size": 11}, "11 samples, but this source has 10"),
        ({"shuffle": 1}, "shuffle=True"),
        ({"position": 11}, "damaged"),
        ({"epoch": "1"}, "not the state_dict"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(change, message):
    feed = gw.Feed(Numbers(10), batch_size=2)
    next(iter(feed))
    state = feed.state_dict()
    with pytest.raises(gw.UsageError, match=message):
        feed.load_state_dict({**state, **change})
    assert feed.state_dict() == state


def test_a_source_that_is_built_later_is_checked_against_the_state_then():
    feed = gw.Feed(lambda: Numbers(9), batch_size=2)
    feed.load_state_dict({**feed.state_dict(), "size": 10, "position": 2})
    with pytest.raises(gw.UsageError, match="this source has 9"):
        next(iter(feed))


@pytest.mark.parametrize("kind", [Faulty, FaultyInBulk])
def test_an_exception_names_its_sample_and_leaves_the_cursor(kind):
    feed = gw.Feed(kind(20, 13), batch_size=4)
    with pytest.raises(DatasetError, match="in worker 0, loading sample 13 raised OSError") as caught:
        list(feed)
    assert caught.value.index == 13 and feed.state_dict()["position"] == 12


def test_stop_iteration_in_a_dataset_does_not_end_the_epoch():
    with pytest.raises(DatasetError, match="collating samples 0, 1 raised StopIteration"):
        list(gw.Feed(Numbers(4), batch_size=2, collate_fn=lambda _: next(iter(()))))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(3))

    def __len__(self):
        return 3


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ([1], {}, "give one"),
        ([1], {"batch_size": 1, "global_batch_size": 1}, "give one"),
        ([1], {"batch_size": 0}, "batch_size, not 0"),
        ([1], {"global_batch_size": 2.0}, "global_batch_size, not 2.0"),
        ([1], {"batch_size": 1, "seed": None}, "seed, not None"),
        ([1], {"batch_size": 1, "timeout_s": 0}, "timeout_s"),
        ([1], {"batch_size": 1, "device": "gpu"}, "device='gpu'"),
        (Stream(), {"batch_size": 1}, "Shards"),
        ("train.csv", {"batch_size": 1}, "no source"),
    ],
)
def test_wrong_arguments_are_refused(source, options, message):
    with pytest.raises(gw.UsageError, match=message):
        gw.Feed(source, **options)


def test_every_tensor_of_a_nest_goes_to_the_device():
    batch = next(iter(gw.Feed(Mixed(2), batch_size=2, device="meta", pin_memory=True)))
    assert batch["half"].is_meta and batch["pair"].left.is_meta and batch["name"] == ["sample 0", "sample 1"]


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_packed_sequences_and_sparse_tensors_go_to_the_device(device):
    def collate(lengths):
        packed = pack_sequence([torch.ones(length) for length in lengths], enforce_sorted=False)
        return packed, torch.eye(3).to_sparse(), torch.eye(3).to_sparse_csr()

    packed, *sparse = next(iter(gw.Feed([1, 3, 2], batch_size=3, collate_fn=collate, device=device)))
    assert {each.device.type for each in (packed.data, packed.sorted_indices, *sparse)} == {device}
    assert packed.batch_sizes.tolist() == [3, 2, 1]
    assert [each.layout for each in sparse] == [torch.sparse_coo, torch.sparse_csr]


@pytest.mark.gpu
def test_batches_are_pinned_or_on_the_gpu():
    assert next(iter(gw.Feed(Numbers(4), batch_size=2, pin_memory=True))).is_pinned()
    batches = list(gw.Feed(Numbers(100), batch_size=2, device="cuda"))
    assert all(batch.is_cuda for batch in batches) and indices(batches) == list(range(100))
