"""Rollbacks at every phase, in workers that live on. `test_losses.py` kills them."""

import gc
import os
from pathlib import Path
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
from tests.state.elastic.training import Faults, assert_identical, train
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


@given(st.integers(1, 9))
def test_any_number_of_writers_make_one_exact_copy(writers):
    tensors = [
        torch.randn(4, 6)[:, ::2],
        torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        torch.randn(3, dtype=torch.complex64).conj(),
        torch.tensor(True),
        torch.empty(0, 2),
        torch.randn(500).bfloat16(),
    ]
    packing, buffer = copies.Packing(), copies.Buffer()
    places = [packing.add(tensor) for tensor in [*tensors, tensors[-1]]]
    block = buffer.first(packing.nbytes).fill_(255)
    for part in range(writers):
        packing.write(block, part, writers)
    assert places.pop() == places[-1] and buffer.first(packing.nbytes).data_ptr() == block.data_ptr()
    for place, tensor in zip(places, tensors, strict=True):
        assert torch.equal(copies.view(block, place), tensor)


def edit_after_each_commit(folder, faults, *, diverges=False, device="cpu"):
    """Edits that torch does not count, straight after the call, while the other worker may still be in it."""
    folder.mkdir(exist_ok=True)
    torch.manual_seed(0)
    injected = Faults(folder, faults)
    model = torch.nn.Linear(1500, 1500, device=device)
    model.register_buffer("own", torch.full([400_000], float(gw.rank()), device=device))
    optimizer = gw.DistributedOptimizer(torch.optim.SGD(model.parameters()), model)
    expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    starts, extra_device_bytes = [], []

    def edit(tensors):
        for tensor in tensors.values():
            tensor.data.add_(1 + diverges * gw.rank())

    @gw.elastic
    def loop(state):
        starts.append(state.step)
        while state.step < 6:
            edit(model.state_dict())
            injected.batch = state.step
            injected.reach("edited")
            state.step += 1
            state.commit()
            extra_device_bytes.append(torch.cuda.memory_allocated() - allocated)

    allocated = torch.cuda.memory_allocated()
    with injected.armed():
        loop(gw.State(model=model, optimizer=optimizer, step=0))
    for _ in range(6):
        edit(expected)
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
    assert max(extra_device_bytes) <= 0
    return starts


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("diverges", [False, True])
def test_a_commit_is_exact_whatever_the_script_edits_next(pool, tmp_path, diverges, device):
    faults = [("error", 1, 1, "edited"), ("error", 0, 2, "keep"), ("error", 1, 4, "exchange")]
    results = pool.run(edit_after_each_commit, tmp_path, faults, diverges=diverges, device=device)
    assert results == [[0, 1, 3, 4]] * 2


def commit_memory():
    model = torch.nn.Linear(1500, 1500)
    state = gw.State(
        model=model, optimizer=gw.DistributedOptimizer(torch.optim.SGD(model.parameters()), model)
    )

    def loop(state):
        state.commit()
        maps = Path("/proc/self/maps").read_text().splitlines()
        spans = [line.split() for line in maps if "gradwire-commit" in line]
        sizes = {
            inode: int(span.split("-")[1], 16) - int(span.split("-")[0], 16)
            for span, _, _, _, inode, *_ in spans
        }
        return {inode: size // model.weight.nbytes for inode, size in sizes.items() if size > 1 << 20}

    gc.collect()
    return gw.elastic(loop)(state)


def test_the_workers_of_a_host_hold_one_copy_between_them(pool):
    first, second = pool.run(commit_memory)
    assert first == second and list(first.values()) == [1]
