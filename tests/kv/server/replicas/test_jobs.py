"""Real jobs with two replicas, which lose shards."""

import os
import signal
from pathlib import Path

import pytest
import torch
from torch import nn

import gradwire as gw
from gradwire.collectives import world
from gradwire.job import Role
from tests import test_manual
from tests.kv.helpers import seeded, splitting_at

STEPS, BATCH = 8, 6


def strike_once(folder, step, victims):
    """`victims` is the rank of a worker, which kills itself, or those of servers, which worker 0 kills."""
    is_worker = isinstance(victims, int)
    mark = Path(folder, f"struck-{step}")
    if gw.rank() == (victims if is_worker else 0) and not mark.exists():
        mark.touch()
        servers = world.current().member.members(Role.SERVER)
        for pid in [os.getpid()] if is_worker else [servers[rank].pid for rank in victims]:
            os.kill(pid, signal.SIGKILL)


def train(folder, faults, save_at=None):
    """Gives the weights, the sum of the asynchronous pushes, and the steps at which the function began."""
    torch.manual_seed(0)
    with splitting_at(20):
        store = gw.kv.create("dist_sync")
        growing = gw.kv.Embedding(None, 4, store, max_bytes=1 << 20)
        fixed = gw.kv.Embedding(16, 4, optimizer=gw.kv.optimizer("adagrad", learning_rate=0.1))
        model = nn.ModuleList([growing, nn.Linear(4, 8)])
        trainer = gw.kv.Trainer(model, "adam", {"learning_rate": 0.1}, store)
        parts = {"model": model, "fixed": fixed, "trainer": trainer}
        if has_servers := bool(world.current().settings.servers):
            parts["tally"] = tally = gw.kv.create("dist_async")
            tally.set_optimizer(gw.kv.optimizer("sgd", learning_rate=1))
            tally.broadcast("pushes", torch.zeros(30), out=torch.empty(30))
        state, entered = gw.State(**parts, step=0), []

        @gw.elastic
        def run(state):
            entered.append(state.step)
            while state.step < STEPS:
                ids = (seeded(state.step, BATCH) * 4).long()[gw.rank() :: gw.size()]
                (model[1](growing(ids) + fixed(ids % 16)) - 1).square().sum().backward()
                trainer.step(BATCH)
                if has_servers:
                    tally.pushpull("pushes", -torch.ones(30))
                if state.step in faults:
                    strike_once(folder, state.step, faults[state.step])
                state.step += 1
                state.commit()
                if state.step == save_at:
                    state.save(Path(folder, "checkpoints"))

        run(state)
    weights = [growing.ids(), growing.to_embedding().weight, fixed.to_embedding().weight, model[1].weight]
    pushes = tally.pull("pushes").unique().tolist() if has_servers else None
    return [tensor.detach() for tensor in weights], pushes, entered


@pytest.mark.slow
def test_each_server_comes_back_from_its_copy_and_both_together_from_the_checkpoint(pool, tmp_path):
    expected, _, _ = pool.run(train, tmp_path, {})[0]
    faults = {1: [0], 3: [1], 6: [0, 1]}
    results = gw.run(train, [tmp_path, faults, 5], workers=2, servers=2, replicas=2, max_restarts=4)
    for weights, pushes, entered in results:
        assert all(map(torch.equal, weights, expected))
        assert (pushes, entered) == ([2 * STEPS], [0, 1, 3, 5])


@pytest.mark.slow
def test_a_worker_that_holds_a_shard_is_replaced_and_then_missed_with_no_checkpoint(tmp_path):
    expected, _, _ = train(tmp_path, {})
    [(weights, _, entered)] = gw.run(
        train, [tmp_path, {2: 1, 5: 0}], workers=2, replicas=2, max_restarts=1, min_workers=1
    )
    torch.testing.assert_close(weights, expected)
    assert entered == [2, 5]  # this is the first one's replacement


@pytest.mark.slow
def test_the_manuals_program_runs_as_printed(tmp_path):
    test_manual.test_the_opening_program_runs_as_printed(tmp_path, "docs/replicas.md")
