"""Saves and loads meet stops and losses, and no checkpoint that the script counts on goes missing."""

import os
import signal
import threading
from unittest import mock

import pytest
import torch
from torch import nn

import gradwire as gw
from gradwire.collectives import world
from gradwire.membership import Member
from gradwire.state.checkpoint import saving
from tests.state.checkpoint.support import assert_identical, folders, loaded_step, marked
from tests.state.elastic.test_losses import ENVIRONMENT
from tests.support.jobs import gradwire_run, write_script
from tests.support.pool import shared_pool


def stopped(loop, state, when):
    """Runs an elastic function as if SIGTERM came once `when()` holds. The process stays usable."""
    with (
        mock.patch.object(Member, "stop_requested", property(lambda _: when())),
        mock.patch.object(Member, "exit_stopped", side_effect=SystemExit),
        pytest.raises(SystemExit),
    ):
        gw.elastic(loop)(state)
    world.current().member.leave_elastic()


def step_of(url):
    state = gw.State()
    state.load(url)
    return state.step


@pytest.mark.parametrize(
    ("loads", "calls", "stop_at", "expected"),
    [
        # The folders that it loads until one has something; what it calls at steps 1, 2, ...; their steps.
        ("last", "last best", 9, {"last": [1, 9], "best": [2]}),
        ("last", "last last last best", 9, {"last": [2, 3, 9], "best": [4]}),
        ("last", "last best", 2, {"last": [1, 2], "best": [2]}),
        ("last", "best", 9, {"last": [9], "best": [1]}),
        ("last", "best best last load-best", 9, {"last": [3, 9], "best": [2]}),
        ("last base", "best", 9, {"last": [9], "best": [1], "base": [0]}),
        ("last best", "last best", 9, {"last": [1, 9], "best": [2]}),
        ("", "last best", 9, {"last": [1, 9], "best": [2]}),
    ],
)
def test_a_stop_is_saved_where_the_same_command_resumes(tmp_path, loads, calls, stop_at, expected):
    gw.State(step=0).save(tmp_path / "base")
    state, todo = gw.State(step=0), calls.split()
    any(state.load(tmp_path / name) for name in loads.split())

    def loop(state):
        while True:
            state.step += 1
            if not todo:
                state.commit()
            elif (name := todo.pop(0)) == "load-best":
                state.load(tmp_path / "best")
            else:
                state.save(tmp_path / name, keep={"last": 3, "best": 1}[name])

    stopped(loop, state, lambda: state.step >= stop_at)
    assert {name: [step_of(url) for url in folders(tmp_path / name)] for name in expected} == expected


def accumulate(folder, wrap, stop_at=None):
    """Each commit follows a step and then one more backward pass. All workers have the same batches."""
    torch.manual_seed(0)
    model = nn.Linear(3, 200).double()
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    if wrap != "plain":
        optimizer = gw.DistributedOptimizer(optimizer, model, shard=wrap == "sharded")
    state = gw.State(model=model, optimizer=optimizer, batch=0)
    state.load(folder)

    def loop(state):
        while state.batch < 8:
            x = torch.randn(3, generator=torch.Generator().manual_seed(state.batch))
            model(x.double()).cos().sum().backward()
            state.batch += 1
            if state.batch % 2:
                state.commit()
            else:
                optimizer.step()
                optimizer.zero_grad()

    if stop_at is None:
        loop(state)
    else:
        stopped(loop, state, lambda: state.batch >= stop_at)
    return state.batch, dict(model.state_dict())


@pytest.mark.parametrize("wrap", ["plain", "whole", "sharded"])
def test_a_stop_keeps_the_gradients_of_a_pass_that_followed_a_step(tmp_path, wrap):
    pool = shared_pool(2)
    assert [batch for batch, _ in pool.run(accumulate, tmp_path / "run", wrap, stop_at=3)] == [3, 3]
    assert_identical(
        pool.run(accumulate, tmp_path / "run", wrap), pool.run(accumulate, tmp_path / "new", wrap)
    )
    expected = accumulate(tmp_path / "new", "plain")
    others = [accumulate(tmp_path / "run", wrap)]
    if wrap != "plain":
        others += pool.run(accumulate, tmp_path / "run", {"whole": "sharded", "sharded": "whole"}[wrap])
    torch.testing.assert_close(others, [expected] * len(others), rtol=0, atol=1e-9)


def strike(marker):
    """Whether this is the first time."""
    return not marker.exists() and not marker.touch()


def lose_background_saves(folder):
    """Worker 1 fails in the middle of each save: for real in the last, which ends the function."""
    state, last, failed = marked(0), folder / "last", threading.Event()
    answers = [state.load(last), state.load(folder / "base")]
    if not answers[0]:
        state.save(last)
    write_files, complaints = saving._Save._write_files, []

    def write(self):
        if gw.rank() == 1 and self._in_background:
            if state.step == 7:
                failed.wait(60)
                os.kill(os.getpid(), signal.SIGKILL)
            raise gw.PeerError("rehearsal")
        return write_files(self)

    def advance(step):
        state.step = step
        nn.init.constant_(state.model.weight, step)
        state.extra.fill_(step)

    @gw.elastic
    def loop(state):
        while state.step < 7:
            advance(state.step + 1)
            if name := {1: "last", 3: "best", 7: "final"}.get(state.step):
                state.save(folder / name, background=True)
            else:
                state.commit()
            if state.step == 2:
                state.wait()
            elif state.step == 4:
                state.save(folder / "other")  # raises the failure of the save before
            elif state.step == 5:
                with pytest.raises(gw.Error) as caught:
                    state.wait()
                complaints.append(str(caught.value))
        if state.step == 7:
            failed.set()

    with mock.patch.object(saving._Save, "_write_files", write):
        loop(state)
    state.wait()
    return answers, complaints


@pytest.mark.slow
def test_a_save_that_a_loss_cuts_short_is_made_again_or_is_an_error(tmp_path):
    marked(0).save(tmp_path / "base")
    results = gw.run(lose_background_saves, (tmp_path,), workers=2, max_restarts=3, env=ENVIRONMENT)
    (answers, (complaint,)), (replacements_answers, no_complaints) = results
    assert answers == replacements_answers == [False, True] and not no_complaints
    assert f"the background save to {tmp_path}/best is lost" in complaint
    assert [loaded_step(url) for url in folders(tmp_path / "last")] == [0, 2]
    assert (loaded_step(tmp_path / "best"), loaded_step(tmp_path / "final")) == (None, 7)


def lose_a_save_and_never_ask(folder):
    @gw.elastic
    def loop(state):
        if state.step == 0:
            with mock.patch.object(saving._Save, "_write_files", side_effect=gw.PeerError("rehearsal")):
                state.save(folder, background=True)
                state.step = 1
                state.commit()
                state.wait()

    loop(gw.State(step=0))


def lose_the_only_worker(folder):
    state = gw.State(step=0)
    state.load(folder / "run") or state.load(folder / "base")

    @gw.elastic
    def loop(state):
        start = state.step
        if strike(folder / "marker"):
            state.step = 5
            state.save(folder / "run")
            os.kill(os.getpid(), signal.SIGKILL)
        return start

    return loop(state)


@pytest.mark.slow
def test_a_job_with_no_survivor_resumes_from_its_own_checkpoint(tmp_path):
    gw.State(step=1).save(tmp_path / "base")
    assert gw.run(lose_the_only_worker, (tmp_path,), workers=1, max_restarts=1, env=ENVIRONMENT) == [5]


@pytest.mark.slow
def test_a_lost_save_that_the_script_never_asks_about_fails_the_job(tmp_path):
    script = f"""
        from tests.state.elastic.test_saves import lose_a_save_and_never_ask
        lose_a_save_and_never_ask({str(tmp_path / "best")!r})
    """
    outcome = gradwire_run("-n", 1, "--max-restarts", 1, write_script(tmp_path, script), env=ENVIRONMENT)
    assert outcome.status == 1 and "Error: the background save to" in outcome.stderr, outcome
