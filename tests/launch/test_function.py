import os
import signal
import sys
import threading

import pytest

import gradwire as gw
from tests.launch.scripts import read_reports
from tests.support.jobs import finish, is_running, run_command, started, write_script


def test_results_come_back_by_rank_whatever_their_size():
    captured = "closure"

    def work(size, *, fill):
        return os.environ["GRADWIRE_RANK"], os.environ["X"], captured, fill * size

    results = gw.run(work, [20 << 20], {"fill": b"ab"}, workers=2, env={"X": "y"})
    assert results == [(str(rank), "y", captured, b"ab" * (20 << 20)) for rank in range(2)]


def test_an_interactive_session_trains_with_torch_and_sees_the_output():
    cell = """\
import contextlib, io, gradwire as gw
def work():
    import torch
    print("from", gw.rank())
    return gw.allreduce(torch.tensor([gw.rank() + 1.0]), op="sum").item()

with contextlib.redirect_stdout(io.StringIO()) as notebook:
    results = gw.run(work, workers=2)
print(results, sorted(notebook.getvalue().splitlines()))
"""
    outcome = run_command([sys.executable, "-c", cell]).succeeded()
    assert outcome.stdout == "[3.0, 3.0] ['[0] from 0', '[1] from 1']\n"


def fail_on_rank_1(fault):
    return fault() if os.environ["GRADWIRE_RANK"] == "1" else None


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (lambda: {}["key"], "KeyError: 'key'$"),
        (threading.Lock, "cannot pickle"),
        (sys.exit, "before the function"),
    ],
)
def test_a_failure_raises_its_cause(fault, complaint):
    with pytest.raises(gw.Error, match=f"(?s)worker 1.*{complaint}"):
        gw.run(fail_on_rank_1, [fault], workers=2)


def test_what_cannot_be_sent_is_refused_before_anything_starts():
    for call in (
        lambda: gw.run(print, [threading.Lock()]),
        lambda: gw.run(2),
        lambda: gw.run(print, workers=0),
        lambda: gw.run(print, env={"OMP_NUM_THREADS": 1}),
    ):
        with pytest.raises(gw.UsageError):
            call()


def test_ctrl_c_ends_the_workers_and_then_raises(tmp_path):
    source = """
        import os, signal, time, gradwire as gw
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
        try:
            gw.run(lambda: (print(os.getpid()), time.sleep(600)), workers=2)
        except KeyboardInterrupt:
            print("interrupted")
    """
    with started([sys.executable, write_script(tmp_path, source)]) as session:
        pids = read_reports(session, 2)
        session.send_signal(signal.SIGINT)
        assert finish(session).succeeded().stdout == "interrupted\n"
    assert not any(map(is_running, pids))
