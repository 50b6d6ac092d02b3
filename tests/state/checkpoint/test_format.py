"""Checkpoints that earlier releases wrote must load for good."""

import json
from pathlib import Path

import torch
import xxhash

import gradwire as gw
from tests.state.checkpoint import sample, sample_gradients, sample_increments, sample_slices
from tests.state.checkpoint.support import assert_identical
from tests.support.pool import shared_pool

FIXTURES = Path(__file__).parent / "fixtures"
V1 = FIXTURES / "v1"


def check_v1():
    state = sample.build()
    assert state.load(V1)
    assert state.rank == gw.rank() and repr(state.values) == repr(sample.values())
    for generator, number in ((torch.default_generator, gw.rank()), (state.generator, 7)):
        assert_identical(generator.get_state(), torch.Generator().manual_seed(number).get_state())
    assert_identical(state.model["linear"].weight.data, torch.full((300, 2), -0.25))
    assert_identical(state.model["table"].ids(), sample.IDS)
    assert_identical(state.model["table"].to_embedding().weight.data, torch.full((2, 2), -1.0))
    state.optimizer.consolidate()
    momenta = [entry["momentum_buffer"] for entry in state.optimizer.state_dict()["state"].values()]
    assert_identical(momenta, [torch.ones(300, 2), torch.ones(300)])
    assert state.optimizer.param_groups[0]["lr"] == 0.125 and state.scheduler.last_epoch == 1
    return next(iter(state.feed)).tolist()


def test_version_1_loads_at_its_own_size_and_another():
    assert sorted(index for share in shared_pool(workers=2).run(check_v1) for index in share) == [4, 5, 6, 7]
    assert check_v1() == [4, 5, 6, 7]


def test_slices_and_skipped_weights_of_version_2_load_into_whole_tensors():
    state = sample_slices.build()
    assert state.load(FIXTURES / "v2-slices")
    assert_identical(state.model.weight.data, sample_slices.WEIGHT - 0.5)
    assert_identical(state.optimizer.state[state.model.weight]["momentum_buffer"], torch.ones(3, 3))
    assert_identical(state.columns, sample_slices.WEIGHT)


def check_gradients():
    state = sample_gradients.build()
    sample_gradients.backward(state, 100)  # which the load must replace
    assert state.load(FIXTURES / "v2-gradients")
    state.optimizer.step()
    assert_identical(state.model.weight.data, torch.full((300,), -4.0))
    assert state.model[0].to_embedding().weight.tolist() == [[0, 0], [-4, -4]]


def test_waiting_gradients_of_version_2_make_their_step_at_their_own_size_and_another():
    shared_pool(workers=2).run(check_gradients)
    check_gradients()


def check_increments():
    state = sample_increments.build()
    assert state.load(FIXTURES / "v3-increments")
    fixed, bounded = state.tables
    assert bounded.ids().tolist() == [1, 3]
    sample_increments.step(state, 1, 4)
    assert fixed.to_embedding(torch.arange(5)).weight[:, 0].tolist() == [0, -4.25, -2.5, -2.5, -2.5]
    assert bounded.to_embedding(torch.arange(5)).weight[:, 0].tolist() == [0, -2.5, 0, -1, -1]


def test_an_increment_of_version_3_loads_at_its_own_size_and_another():
    shared_pool(workers=2).run(check_increments)
    check_increments()


def test_a_checkpoint_that_needs_nothing_newer_has_version_1(tmp_path):
    gw.State(model=torch.nn.Linear(1, 1)).save(tmp_path)
    assert [json.loads(path.read_text())["version"] for path in tmp_path.glob("*/manifest.json")] == [1]


def test_the_checksums_are_as_documented():
    (path,) = V1.glob("*/manifest.json")
    fields = json.loads(path.read_text())
    assert fields.pop("xxh128") == xxhash.xxh3_128_hexdigest(
        json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()
    )
    files = {file.name: file.read_bytes() for file in path.parent.iterdir() if file != path}
    assert fields["files"] == {
        name: {"size": len(data), "xxh128": xxhash.xxh3_128_hexdigest(data)} for name, data in files.items()
    }
