"""Stores in jobs that lose workers and servers."""

import os
import signal
from pathlib import Path

import pytest
import torch
from torch import nn

import gradwire as gw
from gradwire.collectives import world
from gradwire.job import Role
from tests.kv.helpers import seeded, splitting_at

STEPS, BATCH = 8, 6


def strike_once(folder, name, victim):
    """Whoever gets here first, in any generation, kills a process: itself, or server 0."""
    try:
        Path(folder, name).touch(exist_ok=False)
    except FileExistsError:
        return
    servers = world.current().member.members(Role.SERVER)
    os.kill(servers[0].pid if victim == "server" else os.getpid(), signal.SIGKILL)


def train(folder, faults, *, every_kind):
    """`faults` maps (step, phase) to a worker's rank, or to "server". A checkpoint is saved after step 2."""

    def passing(step, phase):
        victim = faults.get((step, phase))
        if victim is not None and gw.rank() == (0 if victim == "server" else victim):
            strike_once(folder, f"{step}-{phase}", victim)

    torch.manual_seed(0)
    with splitting_at(20):
        store = gw.kv.create("dist_sync")
        model = nn.Sequential(gw.kv.Embedding(None, 4, store, max_bytes=1 << 20), nn.Linear(4, 8))
        compression = {"type": "2bit", "threshold": 0.3} if every_kind else None
        trainer = gw.kv.Trainer(model, "adam", {"learning_rate": 0.1}, store, compression)
        tallies = [gw.kv.create(name) for name in ("dist_async", "local")]
        for tally in tallies:
            tally.set_optimizer(gw.kv.optimizer("sgd", learning_rate=1))
            tally.broadcast("pushes", torch.zeros(30), out=torch.empty(30))
        forgotten = gw.kv.create("dist_sync")
        forgotten.init("w", torch.zeros(1))
        if world.current().is_newcomer:
            with pytest.raises(gw.UsageError, match="move this call into the elastic function"):
                tallies[0].push("pushes", torch.ones(30))
        state = gw.State(model=model, trainer=trainer, shared=tallies[0], own=tallies[1], step=0)
        state.load(Path(folder, "checkpoints"))

        def ids(step):
            return (seeded(step, BATCH) * 4).long()[gw.rank() :: gw.size()]

        @gw.elastic
        def run(state):
            while state.step < STEPS:
                loss = (model(ids(state.step)) - 1).square().sum()
                model[0].prefetch(ids(state.step + 1))
                loss.backward()
                passing(state.step, "backward")
                trainer.step(BATCH)
                for tally in tallies:
                    tally.pushpull("pushes", -torch.ones(30) * (1 + gw.rank()))
                passing(state.step, "pushed")
                state.step += 1
                state.commit()
                if state.step == 3:
                    state.save(Path(folder, "checkpoints"))

        run(state)
    if faults:
        with pytest.raises(gw.UsageError, match=r"add the store.* to the State"):
            forgotten.pull("w")
    tallies[0].barrier()
    weights = [model[0].ids(), model[0].to_embedding().weight.detach(), model[1].weight.detach()]
    return weights, [tally.pull("pushes").unique().tolist() for tally in tallies], store.num_workers


@pytest.mark.slow
def test_killing_each_worker_and_a_server_changes_no_bit(pool, tmp_path_factory):
    expected = pool.run(train, tmp_path_factory.mktemp("calm"), {}, every_kind=True)
    folder = tmp_path_factory.mktemp("faults")
    faults = {(1, "backward"): 0, (4, "pushed"): "server", (6, "pushed"): 1}
    results = gw.run(lambda: train(folder, faults, every_kind=True), workers=2, servers=2, max_restarts=3)
    assert len(list(folder.glob("*-*"))) == len(faults)
    for rank, (weights, tallies, _) in enumerate(results):
        assert all(map(torch.equal, weights, expected[rank][0]))
        assert tallies == [[3 * STEPS], [(1 + rank) * STEPS]]


@pytest.mark.parametrize("servers", [1, 0])
@pytest.mark.slow
def test_a_job_shrinks_and_shards_inside_workers_come_from_the_checkpoint(tmp_path_factory, servers):
    expected, _, _ = train(tmp_path_factory.mktemp("calm"), {}, every_kind=False)
    folder = tmp_path_factory.mktemp("faults")
    [(weights, tallies, workers)] = gw.run(
        lambda: train(folder, {(5, "pushed"): 1}, every_kind=False), workers=2, servers=servers, min_workers=1
    )
    torch.testing.assert_close(weights, expected)
    # The lost worker pushed 2 at each step: six times in all, and three times before the checkpoint.
    assert (tallies, workers) == ([[STEPS + 2 * (6 if servers else 3)], [STEPS]], 1)
