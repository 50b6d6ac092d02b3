"""Who is blamed for a stall, what becomes of it, and jobs that stand still as a whole."""

import re
import signal
import time

import psutil
import pytest

import gradwire as gw
from gradwire.job import Role
from gradwire.membership.coordinator.stalls import WaitGraph
from gradwire.runtime.stalls import ELSEWHERE, EVERY_WORKER, Holdup, Survey
from tests.collectives.restart import Restarted
from tests.launch.elastic.jobs import counting, ranks_before, results
from tests.support.jobs import finish, run_command, started, wait_until
from tests.support.pool import shared_pool

W0, W1, W2 = ((Role.WORKER, rank) for rank in range(3))
SERVER = (Role.SERVER, 0)
BUSY = Survey([], 0, "stack")


def waits(*holdups, in_background=False):
    return Survey(list(holdups), 9, "stack" if in_background or ELSEWHERE in holdups else None)


def on(*processes, waiter=None):
    return Holdup(list(processes), waiter)


@pytest.mark.parametrize(
    ("surveys", "expected"),
    [
        pytest.param({W1: BUSY, W2: BUSY}, ([W1], False), id="a bystander is left alone"),
        pytest.param({W1: waits(on(W2)), W2: BUSY}, ([W2], False), id="a chain"),
        pytest.param({W1: waits(on(W2))}, ([W2], False), id="silence"),
        pytest.param({W1: waits(ELSEWHERE), W2: BUSY}, ([W1], True), id="a wait for a batch"),
        pytest.param({W1: waits(on(W0)), W2: BUSY}, ([], False), id="a circle"),
        pytest.param({W1: waits(on(W0), in_background=True)}, ([W1], False), id="a forgotten future"),
        pytest.param({W1: waits(EVERY_WORKER), W2: BUSY}, ([W2], False), id="a wait for all"),
        pytest.param({W1: waits(on(SERVER)), SERVER: BUSY}, ([SERVER], False), id="a stuck server"),
        pytest.param(
            {W1: waits(on(SERVER)), SERVER: waits(on(W2, waiter=1)), W2: BUSY},
            ([W2], False),
            id="a server that waits on a worker's behalf",
        ),
    ],
)
def test_a_wait_for_worker_1_is_traced_to_its_cause(surveys, expected):
    surveys = {who: Survey.unpack(survey) for who, survey in {W0: waits(on(W1)), **surveys}.items()}
    assert WaitGraph(surveys, [W0, W1, W2]).trace(W0) == expected


def test_a_warning_and_an_error_show_the_stack_of_the_worker_at_the_end_of_the_chain(tmp_path):
    def dawdle():
        wait_until((tmp_path / "told").exists, "worker 0's error")

    def check():
        options = {"stall_warning_s": 0.2, "stall_timeout_s": 1.5} if gw.rank() == 0 else {}
        with Restarted(**options) as messages:
            gw.barrier()
            if gw.rank() == 0:
                with pytest.raises(gw.DeadlineError) as caught:
                    gw.barrier(group=[0, 1])
                (tmp_path / "told").touch()
                return messages[0], str(caught.value)
            if gw.rank() == 2:
                dawdle()
            gw.barrier(group=[1, 2])

    for text in shared_pool(3).run(check)[0]:
        assert re.search(r"waits for rank 1\..*\nworker 2 \(process \d+ on \S+\) is at:\n", text), text
        assert "in dawdle\n" in text


def test_a_worker_that_is_stuck_at_the_end_or_misses_a_recovery_is_the_one_replaced(tmp_path):
    stuck = "time.sleep(1e6)"
    faults = [1, 3, f"kill_other('worker', 2); {stuck}"], [1, "last", stuck]
    outcome = run_command(counting(tmp_path, "-n 3 --max-restarts 3 --stall-timeout 2", *faults))
    assert ranks_before(results(outcome, 3)[0]) == [[0, None, None], [0, None, 2]]
    evictions = re.findall(
        r"(worker \d) on \S+ was evicted: it kept the others waiting for 2 s", outcome.stderr
    )
    assert evictions == ["worker 1"] * 2 and "in suffer\n" in outcome.stderr, outcome


def test_by_default_a_slow_worker_is_shown_and_left_alone(tmp_path):
    command = counting(tmp_path, "-n 2 --max-restarts 3", [1, "last", "time.sleep(2.5)"])
    outcome = run_command(command, env={"GRADWIRE_STALL_WARNING_S": 0.1})
    assert [report["history"] for report in results(outcome, 2)] == [[], []]
    assert "to return from the elastic function" in outcome.stderr, outcome


def test_a_job_that_is_suspended_past_all_its_limits_goes_on(tmp_path):
    ready, resumed = tmp_path / "ready", tmp_path / "resumed"
    faults = (
        [0, "last", f"Path('{ready}').touch()"],
        [1, "last", f"wait(Path('{resumed}').exists); time.sleep(1.2)"],
    )
    with started(
        counting(tmp_path, "-n 2 --max-restarts 3 --stall-timeout 3 --evict-after 2", *faults)
    ) as job:
        wait_until(ready.exists, "the last step")
        time.sleep(0.1)
        processes = [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]
        for process in processes:
            process.send_signal(signal.SIGSTOP)
        time.sleep(3.5)
        resumed.touch()
        for process in processes:
            process.send_signal(signal.SIGCONT)
        outcome = finish(job)
    assert [report["history"] for report in results(outcome, 2)] == [[], []]
