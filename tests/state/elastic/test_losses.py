"""Jobs whose workers really die, or are told to stop. `tests/chaos` does so at random, with all roles."""

import os
import re
import signal

import pytest
import torch

import gradwire as gw
from gradwire.collectives import world
from tests.state.elastic.training import assert_identical, train, train_plainly
from tests.support.pool import Pool, shared_pool
from tests.support.requirements import ROOT

ENVIRONMENT = {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}


def train_after_a_stray_collective(*args, **options):
    try:
        gw.barrier()
        refusal = None
    except gw.UsageError as error:
        refusal = str(error)
    return train(*args, **options) | {"refusal": refusal}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_replacements_end_with_the_same_bits(tmp_path, device):
    options = {"shard": True, "saves": True, "to_neighbour": True, "device": device}
    # Rank 0 dies with its commit confirmed. Its replacement loads a checkpoint, and writes the next ones.
    faults = [("kill", 0, 8, "keep"), ("error", 1, 8, "restore")]
    results = gw.run(
        train_after_a_stray_collective,
        (tmp_path / "rough", faults),
        options,
        workers=2,
        max_restarts=1,
        env=ENVIRONMENT,
    )
    assert_identical(results, shared_pool(2).run(train, tmp_path / "calm", **options))
    assert [result["starts"] for result in results] == [[9], [0, 9]]
    assert "into the elastic function" in results[0]["refusal"]
    assert results[1]["refusal"] is None
    assert len(list((tmp_path / "rough/run").iterdir())) == 2


@pytest.mark.slow
def test_a_job_that_shrinks_in_mid_accumulation_counts_each_sample_once(tmp_path):
    faults = [("kill", 0, 3, "update"), ("kill", 1, 9, "backward")]
    options = {"shard": True, "noisy": False, "to_neighbour": True}
    (result,) = gw.run(train, (tmp_path, faults), options, workers=3, min_workers=1, env=ENVIRONMENT)
    weights, seen = train_plainly()
    assert result["starts"] == [0, 3, 9]
    assert result["values"][0] == seen
    torch.testing.assert_close(result["weights"], weights, rtol=1e-4, atol=1e-5)


def lose_the_server():
    store = gw.kv.create("dist_sync")
    store.init("weights", torch.zeros(3))

    @gw.elastic
    def loop(state):
        (server,) = world.current().member.members("server")
        state.commit()  # a loss before the first one only restarts the job
        os.kill(server.pid, signal.SIGKILL)
        while True:
            store.push("weights", torch.ones(3))
            state.commit()

    loop(gw.State(store=store))


def test_a_server_lost_before_any_checkpoint_ends_the_job():
    with pytest.raises(gw.Error, match=r"server 0 .*shard is gone, and there is no checkpoint"):
        gw.run(lose_the_server, workers=1, servers=1, max_restarts=3, env=ENVIRONMENT)


def train_until_stopped(*args, **options):
    with pytest.raises(SystemExit) as stop:
        train(*args, **options)
    return stop.value.code


def test_sigterm_saves_at_the_next_commit_and_a_rerun_resumes(tmp_path):
    faults = [("term", 1, 2, "backward")]  # in mid-accumulation, and before the script's own first save
    with Pool(2) as pool:
        assert pool.run(train_until_stopped, tmp_path / "rough", faults, saves=True) == [75, 75]
    results = shared_pool(2).run(train, tmp_path / "rough", saves=True)
    assert results[0]["starts"] == [4]
    assert_identical(results, shared_pool(2).run(train, tmp_path / "calm"))


def test_the_page_prints_what_its_comment_says(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (program,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/elastic.md").read_text(), re.DOTALL)
    exec(program, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  # (.*)", program)
