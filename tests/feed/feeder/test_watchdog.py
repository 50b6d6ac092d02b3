"""Reads that hang, and reads that only take long."""

import subprocess
import sys
import time

import pytest

from gradwire.feed.batch.current_sample import OPENING, SAMPLE, CurrentSample
from gradwire.feed.feeder.watchdog import FeederWatchdog
from tests.support.jobs import gradwire_run, started, wait_until, write_script
from tests.support.requirements import ROOT

ASLEEP, POLLING = "time.sleep(1e6)", "while True: time.sleep(0.01)"


@pytest.mark.parametrize(
    ("read", "ticket", "stall_timeout_s", "expected"),
    [
        (ASLEEP, 0, None, "it hung in sample 7 for 0.6 s (--evict-after)"),
        (POLLING, 0, 0.9, "it spent 0.9 s on sample 7 (--stall-timeout)"),
        (f"subprocess.run([sys.executable, '-c', 'import time\\n{POLLING}'])", 0, 0.9, "(--stall-timeout)"),
        (ASLEEP, OPENING, 0.3, None),
    ],
)
def test_only_a_read_that_does_nothing_hangs(read, ticket, stall_timeout_s, expected):
    current = CurrentSample()
    current.mark(1, ticket)
    current.slots[SAMPLE] = 7
    program = f"import subprocess, sys, time\nprint(flush=True)\n{read}"
    with started([sys.executable, "-c", program], stderr=subprocess.DEVNULL) as process:
        process.stdout.readline()
        watchdog = FeederWatchdog(process.pid, current, 0.6, stall_timeout_s)
        if expected is None:
            assert not any(time.sleep(0.1) or watchdog.verdict() for _ in range(8))
        else:
            assert wait_until(watchdog.verdict, "a verdict").endswith(expected)


@pytest.mark.slow
def test_a_hung_read_costs_a_feeder_and_a_sample_that_always_hangs_is_named(tmp_path):
    script = """
        import gradwire as gw
        from tests.feed.datasets import Hanging

        print([batch.item() for batch in gw.Feed(Hanging(8, 5, mark="hung"), batch_size=1)])
        try:
            list(gw.Feed(Hanging(8, 3), batch_size=2))
        except gw.feed.DatasetError as error:
            print(error.index, error)
    """
    options = ["-n", 1, "--feeders", 1, "--evict-after", 1, write_script(tmp_path, script)]
    outcome = gradwire_run(*options, cwd=tmp_path, env={"PYTHONPATH": ROOT}).succeeded()
    samples, error = outcome.lines(0)
    assert samples == str(list(range(8)))
    assert error.startswith("3 loading sample 3") and "hung in sample 3 for 1 s (--evict-after)" in error
    assert "hung in sample 5" in outcome.stderr and "in __getitem__" in outcome.stderr, outcome
