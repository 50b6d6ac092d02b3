"""Rollbacks at every phase, in workers that live on. `test_losses.py` kills them."""

import gc
import os
from unittest import mock

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gradwire as gw
from gradwire.collectives.transports import gloo
from gradwire.state import copies
from gradwire.state.elastic import commits, recovery
from tests.state.elastic.training import assert_identical, train
from tests.support.jobs import wait_until
from tests.support.pool import Pool

PHASES = [
    ("error", 1, 0, "backward"),
    ("error", 0, 1, "collective"),
    ("error", 1, 2, "exchange"),
    ("error", 0, 3, "unscaled"),
    ("error", 1, 4, "confirm"),
    ("error", 0, 5, "evaluation"),
    ("error", 1, 7, "update"),
    ("error", 0, 11, "backward"),
    ("error", 1, 17, "end"),
]


@pytest.fixture(scope="module")
def pool():
    with Pool(2, max_restarts=1) as workers:
        yield workers


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.slow
def test_a_rollback_at_any_phase_changes_no_bit(pool, tmp_path, shard, device):
    options = {"shard": shard, "to_neighbour": shard, "device": device}
    expected = pool.run(train, tmp_path / "calm", **options)
    results = pool.run(train, tmp_path / "rough", PHASES, **options)
    assert_identical(results, expected)
    assert expected[0]["starts"] == [0]
    # The commit that failed at its barrier, after batch 4, was held by all and so counts.
    assert results[0]["starts"] == [0, 0, 1, 2, 3, 5, 6, *[7] * shard, 11, 18]
    first, second = (result["weights"]["1.running_mean"] for result in results)
    assert not torch.equal(first, second), "the ranks must have private state for this test to mean anything"


def train_over_gloo(*args, **options):
    gw.shutdown()
    with mock.patch.dict(os.environ, GRADWIRE_TRANSPORT="gloo"):
        gw.init()
    try:
        result = train(*args, **options)
    finally:
        gw.shutdown()
    wait_until(lambda: not gloo.has_abandoned_calls(), "Gloo's abandoned calls to end")
    gc.collect()
    return result | {"files": psutil.Process().num_fds()}


def test_recoveries_over_gloo_leave_nothing_open(pool, tmp_path):
    expected = pool.run(train_over_gloo, tmp_path / "calm", to_neighbour=True)
    faults = [("error", 0, 2, "mid-transfer"), ("error", 1, 4, "mid-transfer")]
    results = pool.run(train_over_gloo, tmp_path / "rough", faults, to_neighbour=True)
    assert_identical(results, expected)
    assert results[0]["starts"] == [0, 2, 4]
    assert all(after["files"] <= before["files"] for before, after in zip(expected, results, strict=True))


def train_with_a_snapshot_lost(*args, **options):
    with mock.patch.object(recovery._Plan, "lost", return_value=[1]):
        return train(*args, **options)


def test_without_a_whole_commit_all_return_to_the_checkpoint(pool, tmp_path):
    expected = pool.run(train, tmp_path / "calm", shard=True)
    faults = [("error", 0, 9, "unscaled")]
    results = pool.run(train_with_a_snapshot_lost, tmp_path / "rough", faults, shard=True, saves=True)
    assert_identical(results, expected)
    assert results[0]["starts"] == [0, 6]


def test_without_a_checkpoint_either_all_say_why(pool, tmp_path):
    faults = [("error", 0, 3, "backward")]
    for error in pool.outcomes(train_with_a_snapshot_lost, tmp_path, faults, saves=True):
        assert type(error) is gw.Error
        assert "private state of worker 1 is gone" in str(error)
        assert "no checkpoint" in str(error)


def test_misuse_is_refused():
    with pytest.raises(gw.UsageError, match=r"takes a gw\.State first"):
        gw.elastic(print)({})
    with pytest.raises(gw.UsageError, match="only the outer one"):
        gw.elastic(gw.elastic(print))(gw.State())


@given(st.lists(st.sampled_from("abc"), min_size=2, max_size=12))
def test_a_snapshot_goes_to_another_host_where_there_is_one(hosts):
    for rank, keeper in enumerate(commits.choose_keepers(hosts)):
        assert keeper != rank
        assert hosts[keeper] != hosts[rank] or len(set(hosts)) == 1


def test_copies_are_exact_and_reuse_their_memory():
    tensors = {
        "strided": torch.randn(4, 6)[:, ::2],
        "conjugate": torch.randn(3, dtype=torch.complex64).conj(),
        "scalar": torch.tensor(True),
        "empty": torch.empty(0, 2),
        "plain": torch.randn(5).bfloat16(),
    }
    buffer, first = copies.Buffer(), copies.mirror(tensors, {})
    address = copies.pack("first", tensors, buffer).data_ptr()
    tensors["plain"] += 1
    snapshot, second = copies.pack("second", tensors, buffer), copies.mirror(tensors, first)
    outline, take = copies.unpack(snapshot)
    assert (outline, snapshot.data_ptr()) == ("second", address)
    for key, tensor in tensors.items():
        assert second[key] is first[key]
        assert torch.equal(second[key], tensor) and torch.equal(take(key), tensor)
