"""`--spares`: with the job that needs no torch, and then beside an undisturbed run of a real one."""

import json
import os
import signal
from pathlib import Path

import psutil
import pytest

import gradwire as gw
from gradwire.membership.status import read_status
from tests.launch.elastic.jobs import counting, ranks_before, results
from tests.support.jobs import (
    GRADWIRE,
    finish,
    gradwire_run,
    is_running,
    run_command,
    started,
    wait_until,
    write_script,
)

HOLD = "wait((FOLDER / 'go').exists)"


def waiting_spares(launcher, count=1, *, other_than=()):
    def look():
        assert launcher.poll() is None, finish(launcher)
        try:
            spares = read_status(launcher.pid)["spares"]
        except gw.Error:  # not yet listening
            return None
        ready = [spare for spare in spares if spare["waits_at"] and spare["pid"] not in other_than]
        return ready if len(ready) == count else None

    return wait_until(look, "the spares", 120)


def worker_pids(launcher):
    return [member["pid"] for member in read_status(launcher.pid)["members"] if member["role"] == "worker"]


def priority(pid):
    autogroup = Path(f"/proc/{pid}/autogroup")
    threads = {os.getpriority(os.PRIO_PROCESS, thread.id) for thread in psutil.Process(pid).threads()}
    return threads, autogroup.read_text().split()[-1:] if autogroup.exists() else []


def test_spares_take_any_rank_and_their_own_deaths_cost_nothing(tmp_path):
    faults = [[rank, 3, HOLD, 9] for rank in range(3)]
    with started(counting(tmp_path, "-n 3 --max-restarts 3 --spares 1", *faults)) as launcher:
        seen = [waiting_spares(launcher)[0]["pid"]]
        assert "the elastic function (counting.py:" in run_command([*GRADWIRE, "status", launcher.pid]).stdout
        os.kill(seen[0], signal.SIGKILL)
        for rank in (0, 1):
            seen.append(waiting_spares(launcher, other_than=seen)[0]["pid"])
            os.kill(worker_pids(launcher)[rank], signal.SIGKILL)
            wait_until(lambda: read_status(launcher.pid)["generation"] > rank, "the recovery")  # noqa: B023
        last = waiting_spares(launcher, other_than=seen)[0]["pid"]
        *promoted, survivor = worker_pids(launcher)
        assert promoted == seen[1:] and priority(promoted[0]) == priority(survivor)
        (tmp_path / "go").touch()
        outcome = finish(launcher)
    reports = results(outcome, 3)
    assert ranks_before(reports[2]) == [[None, 1, 2], [0, None, 2]]
    assert [report["device"] for report in reports] == [0, 1, 2]
    assert "restart 2 of 3" in outcome.stderr and "restart 3 of" not in outcome.stderr
    assert not is_running(last)


def test_a_spare_that_is_needed_while_it_starts_gets_normal_priority_and_the_real_variables(tmp_path):
    slow_start = (
        "(FOLDER / 'spare').touch(); wait((FOLDER / 'go').exists); "
        "(FOLDER / 'seen').write_text(os.environ['RANK'] + os.environ['LOCAL_RANK'])"
    )
    faults = [0, 3, HOLD], [1, "newcomer", slow_start]
    with started(counting(tmp_path, "-n 2 --max-restarts 1 --spares 1", *faults)) as launcher:
        wait_until((tmp_path / "spare").exists, "the spare")
        spare = wait_until(lambda: read_status(launcher.pid)["spares"][0]["pid"], "its pid")
        lost, survivor = worker_pids(launcher)
        if os.geteuid() == 0:
            assert priority(spare) != priority(survivor)
        os.kill(lost, signal.SIGKILL)
        wait_until(lambda: priority(spare) == priority(survivor), "the promotion")
        wait_until(lambda: not read_status(launcher.pid)["spares"], "the promotion")
        (tmp_path / "go").touch()
        results(finish(launcher), 2)
    assert (tmp_path / "seen").read_text() == "00"


def test_a_frozen_spare_that_is_chosen_costs_no_second_restart(tmp_path):
    options = "-n 2 --max-restarts 1 --spares 1 --evict-after 3"
    with started(counting(tmp_path, options, [0, 3, HOLD])) as launcher:
        os.kill(waiting_spares(launcher)[0]["pid"], signal.SIGSTOP)
        os.kill(worker_pids(launcher)[0], signal.SIGKILL)
        assert ranks_before(results(finish(launcher), 2)[1]) == [[None, 1]]


def test_spares_that_cannot_start_are_given_up(tmp_path):
    faults = [0, 3, HOLD], [1, "newcomer", "1 / 0", 9]
    with started(counting(tmp_path, "-n 2 --max-restarts 1 --spares 1", *faults)) as launcher:
        while b"ZeroDivisionError: division by zero; spares fail" not in (line := launcher.stderr.readline()):
            assert line
        (tmp_path / "go").touch()
        assert results(finish(launcher), 2)[0]["history"] == []


def test_each_host_has_spares_and_one_in_a_free_slot_keeps_that_device(tmp_path):
    options = "-H localhost:1,127.0.0.2:2 -n 2 --max-restarts 2 --spares 1"
    with started(counting(tmp_path, options, [0, 3, HOLD, 9])) as launcher:
        spares = {spare["host"]: spare["pid"] for spare in waiting_spares(launcher, 2)}
        os.kill(worker_pids(launcher)[1], signal.SIGKILL)
        wait_until(lambda: read_status(launcher.pid)["generation"], "the recovery")
        assert worker_pids(launcher)[1] == spares["127.0.0.2"]
        (tmp_path / "go").touch()
        assert [report["device"] for report in results(finish(launcher), 2)] == [0, 1]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["train.py"], "add --max-restarts"),
        (["--max-restarts", 1, "sh", "train.sh"], "must be Python itself"),
    ],
)
def test_spares_that_could_not_work_are_refused(arguments, words):
    outcome = gradwire_run("--spares", 1, *arguments)
    assert outcome.status == 2 and words in outcome.stderr, outcome


TRAINING = """
    import json, os, time
    import torch
    import gradwire as gw

    torch.manual_seed(0)
    ids = torch.randint(50, (64,))
    table = gw.kv.Embedding(50, 4, optimizer=gw.kv.optimizer("sgd", learning_rate=0.1))
    model = torch.nn.Sequential(table, torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))
    feed = gw.Feed(torch.utils.data.TensorDataset(ids, ids / 50), global_batch_size=8, shuffle=True)
    optimizer = gw.DistributedOptimizer(torch.optim.Adam(model.parameters(), lr=0.1), model, feed=feed)
    state = gw.State(model=model, optimizer=optimizer, feed=feed, step=0)
    state.load("run") or state.save("run")
    steps = len(feed) * gw.size() // 2
    early_rank = gw.rank() if os.path.exists("killed-2") else None

    @gw.elastic
    def train(state):
        shift = gw.rank() if early_rank is None else early_rank
        for inputs, targets in feed:
            if state.step in (2, 5) and gw.rank() == 0 and not os.path.exists(f"killed-{state.step}"):
                while not os.path.exists("kill"):
                    time.sleep(0.02)
                os.rename("kill", f"killed-{state.step}")
                os.kill(os.getpid(), 9)
            optimizer.zero_grad()
            (model(inputs)[:, 0] - targets - shift).square().mean().backward()
            optimizer.step()
            state.step += 1
            state.commit()
        assert state.step == steps

    train(state)
    print(json.dumps([os.getpid(), model.eval()(torch.arange(50)).tolist()]))
"""


@pytest.mark.slow
def test_spares_end_with_the_bits_of_an_undisturbed_run_wherever_they_wait(tmp_path):
    script = write_script(tmp_path, TRAINING)
    (calm := tmp_path / "calm").mkdir()
    for step in (2, 5):
        (calm / f"killed-{step}").touch()
    job = ["-n", 2, "--servers", 1]
    expected = json.loads(*gradwire_run(*job, script, cwd=calm).succeeded().lines(0))[1]
    (calm / "run").rename(tmp_path / "run")
    seen = []
    with started(
        [*GRADWIRE, "run", *job, "--max-restarts", 2, "--spares", 1, script], cwd=tmp_path
    ) as launcher:
        for place in ("the elastic function", "gw.rank()"):
            [spare] = waiting_spares(launcher, other_than=seen)
            assert spare["waits_at"].startswith(f"{place} (script.py:")
            seen.append(spare["pid"])
            (tmp_path / "kill").touch()
        outcome = finish(launcher).succeeded()
    assert json.loads(*outcome.lines(0)) == [seen[-1], expected]
    assert "spares wait at gw.rank() (script.py:" in outcome.stderr
