import os
import signal

import pytest

from tests.launch.scripts import LINGERING, read_reports, worker_script
from tests.support.jobs import GRADWIRE, finish, gradwire_run, is_running, started, wait_until, write_script


def verdict(outcome):
    """All that was printed from the launcher's conclusion on."""
    return outcome.stderr[outcome.stderr.rindex("gradwire: ") :].rstrip()


@pytest.mark.parametrize(
    ("fault", "status", "ending"),
    [
        ("raise ValueError('bad batch')", 1, "ValueError: bad batch"),
        ("sys.exit('no data')", 1, "no data"),
        ("sys.exit(3)", 3, "exited with status 3"),
        ("sys.exit(0)", 1, "the same calls to the end"),
        ("os._exit(0)", 1, "the same calls to the end"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "ran out of memory"),
        ("import ctypes; ctypes.string_at(0)", 139, ""),
        # The peers' errors come first in these two, and the process never ends by itself in the last.
        ("sys.excepthook = lambda *a: None; 1 / 0", 1, "ZeroDivisionError: division by zero"),
        (
            "import threading; threading.Thread(target=time.sleep, args=[600]).start(); [][0]",
            1,
            "out of range",
        ),
    ],
)
@pytest.mark.slow
def test_the_first_cause_is_printed_last(tmp_path, fault, status, ending):
    script = worker_script(tmp_path, f"barrier('start')\nif rank == 1:\n    {fault}\nbarrier('end')")
    outcome = gradwire_run("-n", 3, "--stop-timeout", 1, script)
    assert outcome.status == status, outcome
    assert "First cause: worker 1 " in verdict(outcome) and verdict(outcome).endswith(ending), outcome
    assert "PeerError" not in verdict(outcome)
    assert status != 139 or ("SIGSEGV" in verdict(outcome) and "in string_at" in verdict(outcome))


def test_of_several_workers_that_exit_in_order_the_missed_one_is_blamed(tmp_path):
    script = worker_script(
        tmp_path,
        """
        while rank == 2 and not member.departure(Role.WORKER, 1):
            time.sleep(0.01)
        if rank == 0:
            member.get("never", owner=(Role.WORKER, 2))
        """,
    )
    assert "First cause: worker 2 " in verdict(gradwire_run("-n", 3, script))


def test_a_failure_before_joining_ends_workers_that_ignore_sigterm(tmp_path):
    script = write_script(
        tmp_path,
        """
        import os, signal, time
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if os.environ["GRADWIRE_RANK"] == "1":
            import no_such_module
        time.sleep(600)
        """,
    )
    outcome = gradwire_run("-n", 2, "--stop-timeout", 0.2, script)
    assert outcome.status == 1 and "First cause: worker 1 " in verdict(outcome)
    assert verdict(outcome).endswith("No module named 'no_such_module'") and "Traceback" in verdict(outcome)


def test_a_command_that_does_not_exist_is_named():
    outcome = gradwire_run("-n", 2, "no-such-program")
    assert (
        outcome.status == 127
        and "could not be started" in outcome.stderr
        and "no-such-program" in outcome.stderr
    )


def test_a_worker_that_finishes_long_before_the_others_is_no_failure(tmp_path):
    body = """
        while rank == 0 and not member.departure(Role.WORKER, 1):
            time.sleep(0.01)
        time.sleep(1.5 * (rank == 0))
    """
    gradwire_run("-n", 2, worker_script(tmp_path, body)).succeeded()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_no_process_outlives_the_launcher(tmp_path, number):
    with started(
        [*GRADWIRE, "run", "-n", 2, worker_script(tmp_path, LINGERING)], start_new_session=True
    ) as launcher:
        pids = [pid for report in read_reports(launcher, 2) for pid in report]
        assert all(map(is_running, pids))
        os.killpg(launcher.pid, number)  # as a terminal does
        outcome = finish(launcher)
    if number == signal.SIGKILL:
        wait_until(lambda: not any(map(is_running, pids)), "the agent to clean up")
    else:
        assert (outcome.status, verdict(outcome)) == (
            128 + number,
            f"gradwire: the job was stopped by {number.name}",
        )
        assert not any(map(is_running, pids))


def test_a_worker_may_act_on_the_signal_and_a_second_one_kills(tmp_path):
    script = worker_script(
        tmp_path,
        "signal.signal(signal.SIGINT, lambda *_: report('saving'))\nreport('ready')\ntime.sleep(600)",
    )
    with started([*GRADWIRE, "run", "--stop-timeout", 600, script]) as launcher:
        for expected in ("ready", "saving"):
            assert read_reports(launcher, 1) == [expected]
            launcher.send_signal(signal.SIGINT)
        assert finish(launcher).status == 130


def test_killing_the_agent_kills_its_workers_and_fails_the_job(tmp_path):
    script = worker_script(tmp_path, "report([os.getpid(), os.getppid()])\ntime.sleep(600)")
    with started([*GRADWIRE, "run", script]) as launcher:
        [(worker, agent)] = read_reports(launcher, 1)
        os.kill(agent, signal.SIGKILL)
        assert "worker 0" in verdict(finish(launcher)) and launcher.returncode == 1
    wait_until(lambda: not is_running(worker), "the worker to die")


@pytest.mark.parametrize("reader", ["leaves", "stalls"])
def test_trouble_with_the_output_does_not_strand_the_job(tmp_path, reader):
    script = worker_script(tmp_path, "report(os.getpid())\nwhile True: print('x' * 1000)")
    with started([*GRADWIRE, "run", script]) as launcher:
        [worker] = read_reports(launcher, 1)
        launcher.stdout.close() if reader == "leaves" else launcher.terminate()
        wait_until(lambda: not is_running(worker), "the worker to stop")


def test_a_worker_that_leaves_a_collective_early_is_blamed_and_no_memory_had_a_name(tmp_path):
    source = """
        import torch, gradwire as gw
        gw.allreduce(torch.ones(1 << 20))
        maps = open("/proc/self/maps").read()
        assert "memfd:gradwire" in maps and "/dev/shm" not in maps
        if gw.rank() == 0:
            gw.allreduce(torch.ones(1))
    """
    outcome = gradwire_run("-n", 2, write_script(tmp_path, source))
    assert outcome.status == 1 and "worker 1 " in verdict(outcome) and "exited early" in verdict(outcome), (
        outcome
    )
