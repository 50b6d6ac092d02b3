"""Frozen weights are left out, and whatever then happens to them is either right or an error."""

import copy
import os
import signal

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import gradwire as gw
from gradwire.state import copies
from gradwire.state.elastic import contents
from gradwire.state.elastic.implicit import ImplicitParts
from gradwire.state.parts import Parts
from tests.state.checkpoint.support import assert_identical
from tests.state.elastic.test_losses import ENVIRONMENT
from tests.support.pool import shared_pool


def build(base_seed=0, seed=0):
    torch.manual_seed(base_seed)
    base = nn.Linear(200, 200).requires_grad_(False)
    torch.manual_seed(seed)
    model = nn.Sequential(base, nn.Linear(200, 1))
    optimizer = gw.DistributedOptimizer(torch.optim.Adam(model.parameters(), 0.1, fused=True), model)
    return gw.State(model=gw.skip_frozen(model), optimizer=optimizer, step=0)


def step(state):
    state.optimizer.zero_grad()
    state.model(torch.full((200,), 0.01 * (gw.rank() + state.step + 1))).square().sum().backward()
    state.optimizer.step()
    state.step += 1


def stored(folder):
    return sorted(load_file(max(folder.glob("*/model.worker-0.safetensors"))))


def test_saves_and_commits_hold_only_the_adapter(tmp_path):
    state, resumed = build(), build(seed=1)
    step(state)
    state.save(tmp_path, background=True)
    assert resumed.load(tmp_path) and stored(tmp_path) == ["1.bias", "1.weight"]
    for each in (state, resumed):
        step(each)
    assert_identical(resumed.model.state_dict(), state.model.state_dict())
    commit = contents.Contents(live := Parts(vars(state)), ImplicitParts(live))
    assert commit.snapshot_bytes + commit.common.nbytes < state.model[0].weight.nbytes / 4
    assert gw.State(model=copy.deepcopy(build().model)).load(tmp_path), "a reader need not call skip_frozen"


def test_a_load_over_another_base_is_refused_and_changes_nothing(tmp_path):
    state, other = build(), build(base_seed=1)
    step(state)
    state.save(tmp_path)
    with pytest.raises(gw.UsageError, match=r"0\.weight was left out by gw\.skip_frozen"):
        other.load(tmp_path)
    assert_identical(other.model.state_dict(), build(base_seed=1).model.state_dict())


def train_and_freeze_again(state):
    state.model[0].weight.requires_grad_()
    step(state)
    gw.skip_frozen(state.model[0].requires_grad_(False))


@pytest.mark.parametrize(
    "change",
    [
        train_and_freeze_again,
        lambda state: state.model[0].weight.requires_grad_(),
        lambda state: state.model[0].weight.data.add_(1),  # which torch does not count as an edit
    ],
)
def test_a_weight_that_is_thawed_or_changed_is_saved_from_then_on(tmp_path, change):
    state, resumed = build(), build()
    change(state)
    state.save(tmp_path)
    assert stored(tmp_path) == ["0.weight", "1.bias", "1.weight"]
    resumed.load(tmp_path)
    resumed.save(tmp_path)
    again = build()
    again.load(tmp_path)
    assert_identical(again.model.state_dict(), state.model.state_dict())


def test_a_rollback_past_a_change_that_no_commit_holds_is_an_error():
    state = build()

    def commit():
        made = contents.Contents(live := Parts(vars(state)), implicit := ImplicitParts(live))
        made.common.write(common := copies.Buffer().first(made.common.nbytes))
        made.write_snapshot(snapshot := copies.Buffer().first(made.snapshot_bytes))
        options = {"resized": False, "keeps_own_random": False}
        return lambda: contents.restore(live, implicit, common, snapshot, (), **options)

    before_thaw = commit()
    state.model[0].requires_grad_()
    after_thaw = commit()
    step(state)
    with pytest.raises(gw.UsageError, match=r"the last commit: 0\.weight was left out"):
        before_thaw()
    after_thaw()
    assert_identical(state.model.state_dict(), build().model.state_dict())


def test_misuse_is_refused():
    for given, complaint in [(nn.Linear(1, 1), "no frozen weight"), ({}, "takes a module")]:
        with pytest.raises(gw.UsageError, match=complaint):
            gw.skip_frozen(given)


def train_with_a_loss(marker=None, replacements_base=0):
    is_replacement = marker is not None and marker.exists()
    state = build(replacements_base if is_replacement else 0)

    @gw.elastic
    def loop(state):
        while state.step < 4:
            step(state)
            if marker and (gw.rank(), state.step) == (1, 3) and not marker.exists():
                marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            state.commit()

    loop(state)
    return dict(state.model.state_dict())


@pytest.mark.slow
def test_a_replacement_uses_its_own_base_and_only_if_that_is_the_same(tmp_path):
    options = {"workers": 2, "max_restarts": 1, "env": ENVIRONMENT}
    results = gw.run(train_with_a_loss, (tmp_path / "same",), **options)
    assert_identical(results, shared_pool(2).run(train_with_a_loss))
    with pytest.raises(gw.Error, match=r"left out by gw\.skip_frozen"):
        gw.run(train_with_a_loss, (tmp_path / "other", 1), **options)
