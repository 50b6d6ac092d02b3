"""What the launcher shows: while a job runs, when it ends, and when it fails."""

import contextlib
import io
import os
import re
import shlex
import sys

import pytest

from gradwire.launch import progress
from gradwire.launch.output import Console, ProcessOutput
from gradwire.report.run import Run
from gradwire.trace.progress import Progress
from gradwire.trace.records import PHASES, Window
from tests.support.jobs import gradwire_run, run_command, wait_until, write_script
from tests.support.requirements import ROOT


class Screen(io.StringIO):
    """Enough of a terminal for carriage returns and erased lines."""

    def lines(self):
        return [line.rpartition("\r\x1b[K")[2] for line in self.getvalue().split("\n")]


@pytest.fixture
def watched(monkeypatch):
    @contextlib.contextmanager
    def watch(*, terminal, **environment):
        screen, store = Screen(), []
        with monkeypatch.context() as patch, open(os.devnull, "w") as nowhere:
            patch.setenv("TERM", "xterm")
            patch.setattr(sys, "stdout", nowhere)
            patch.setattr(sys, "stderr", screen)
            patch.setattr(Console, "is_terminal", lambda self, stream: terminal)
            patch.setattr(progress, "_POLL_S", 0.005)
            patch.setattr(progress, "_FIRST_LINE_S", 0)
            console = Console()
            console._is_terminal["stderr"] = terminal

            def advance(step, **metrics):
                seconds = {**dict.fromkeys(PHASES, 0.0), "compute": step / 10}
                total = Window(0, step, step, 32 * step, 0, 0, seconds)
                store[:] = [Progress(f"p{rank}", rank, "box", total, {}, metrics).pack() for rank in (0, 1)]

            with progress.ProgressMonitor(console, environment) as monitor:
                monitor.watch(lambda prefix: list(store))
                yield screen, console, advance

    return watch


def test_a_terminal_gets_one_live_line_that_yields_to_worker_0s_bar(watched):
    with watched(terminal=True) as (screen, console, advance):
        worker = ProcessOutput(console, "stderr", lambda: "[0] ", live=True, copy=None)
        advance(10, loss=0.25)
        status = "gradwire: step 10, 100 ms each, 640 samples/s, loss 0.25"
        wait_until(lambda: screen.lines() == [status], "the line")
        worker.feed(b"hello\n")
        wait_until(lambda: screen.lines() == ["[0] hello", status], "the line to move down")

        worker.feed(b"\r 50% |##  |")
        with console.lock:
            drawn = screen.getvalue()
        offers = []
        offer, console.offer = console.offer, lambda source: offers.append(offer(source))
        advance(20, **{"\x1b[2J" + "界" * 50: 1})
        wait_until(lambda: len(offers) > 2, "more polls")
        assert screen.getvalue() == drawn and screen.lines()[-1] == "[0]  50% |##  |"

        worker.feed(b"\r100% |####|\n")
        cut_to_fit = "gradwire: step 20, 100 ms each, 640 samples/s, \\x1b[2J" + "界" * 12
        wait_until(lambda: screen.lines()[-1] == cut_to_fit, "the line to return")
    assert screen.lines()[:3] == [
        "[0] hello",
        "[0] 100% |####|",
        "gradwire: 20 steps in 2 s, 100 ms each, 640 samples/s",
    ]


def test_a_pipe_gets_plain_lines_and_only_for_news(watched):
    with watched(terminal=False) as (screen, _, advance):
        steps = iter(range(1, 10**6))
        wait_until(lambda: advance(next(steps)) or len(screen.lines()) > 2, "two lines")
    shown = [int(step) for step in re.findall(r"^gradwire: step (\d+), 100 ms each", screen.getvalue(), re.M)]
    assert len(shown) >= 2 and shown == sorted(set(shown)) and not re.search("[\r\x1b]", screen.getvalue())


def test_progress_can_be_switched_off(watched):
    with watched(terminal=True, GRADWIRE_PROGRESS="0") as (screen, _, advance):
        advance(10)
    assert screen.getvalue() == ""


def test_the_pages_program_runs_as_printed(tmp_path):
    page = (ROOT / "docs" / "profiling.md").read_text()
    write_script(tmp_path, re.search(r"```python\n(.*?)```", page, re.S)[1], "slow.py")
    command, *printed = re.search(r"```console\n\$ (.*?)```", page, re.S)[1].splitlines()
    outcome = run_command(shlex.split(command), cwd=tmp_path, env={"GRADWIRE_RUNS_DIR": ""}).succeeded()

    def outline(lines):
        # The verdict has this aside only if the workers happened to drift out of step.
        lines = [re.sub(r" \(\d+% as communication.*?\)", "", line) for line in lines]
        return [re.sub(r"\d[\d.,a-f-]*( m?s\b)?|feeders?", "N", line) for line in lines]

    closing = outcome.stderr.splitlines()[-4:]
    assert outcome.stdout == "" and outline(closing) == outline(printed), outcome
    hint = shlex.split(closing[-1].partition("trace: ")[2])
    again = run_command(hint, cwd=tmp_path).succeeded().stdout.splitlines()
    assert outline(f"gradwire: {line}" for line in again[:3]) == outline(closing[:3])
    assert len(Run.read(tmp_path / hint[-1]).metrics()["loss"][1]) == 20
    assert (tmp_path / "gradwire-runs" / ".gitignore").read_text() == "*\n"


KILLED_THEN_RAISES = """
    import os, pathlib, signal, time
    import torch
    import gradwire as gw

    model = torch.nn.Linear(2, 1)
    optimizer = gw.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model)
    state = gw.State(model=model, optimizer=optimizer, step=0)
    killed = pathlib.Path("killed")

    def has_written():
        return any(f'[{state.step},' in f.read_text() for f in pathlib.Path("runs").glob("*/worker-1-*"))

    @gw.elastic
    def train(state):
        while True:
            model(torch.ones(2)).sum().backward()
            optimizer.step()
            state.step += 1
            gw.log(count=state.step)
            state.commit()
            if gw.rank() == 1 and state.step == 20:
                raise ValueError("diverged")
            if gw.rank() == 1 and state.step == 10 and not killed.exists():
                while not has_written():
                    time.sleep(0.05)
                killed.touch()
                os.kill(os.getpid(), signal.SIGKILL)

    train(state)
"""


@pytest.mark.slow
def test_records_outlive_a_kill_and_an_exception_and_the_cause_comes_last(tmp_path):
    script = write_script(tmp_path, KILLED_THEN_RAISES)
    outcome = gradwire_run(
        "-n", 2, "--max-restarts", 1, script, cwd=tmp_path, env={"GRADWIRE_RUNS_DIR": "runs"}
    )
    _, hint, last = outcome.stderr.partition("gradwire report runs/")
    assert outcome.status and hint and last.endswith("ValueError: diverged\n"), outcome
    assert "1 recovery" in outcome.stderr or "2 recoveries" in outcome.stderr, outcome

    run = Run.read(tmp_path / "runs")
    assert [header.rank for header, _ in run.processes] == [0, 1, 1]
    counts = run.metrics()["count"][1]
    assert {point.step for point in counts} == set(range(1, 21))
    assert all(point.step == point.value for point in counts)
    assert "SIGKILL" in run.recoveries()[0].cause and run.workers()[0].total.seconds["recovery"] > 0.1
