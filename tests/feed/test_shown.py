"""The program that opens the feed's page, and the example."""

import json
import re

import pytest

from tests.support.jobs import gradwire_run, write_script
from tests.support.requirements import ROOT, require_data


def test_the_pages_program_runs_as_printed(tmp_path):
    page = (ROOT / "docs" / "feed.md").read_text()
    program = re.search(r"```python\n(.*?)```", page, re.S)[1]
    arguments, output = re.search(r"```console\n\$ gradwire run (.*?)\n(.*?)```", page, re.S).groups()
    write_script(tmp_path, program, arguments.split()[-1])
    outcome = gradwire_run(*arguments.split(), cwd=tmp_path).succeeded()
    assert (outcome.stdout, outcome.stderr) == (output, "")


@pytest.mark.slow
def test_the_example_learns_and_reports_its_waiting():
    flags = ["--data", require_data("mnist"), "--limit", 640, "--batch-size", 32, "--blur-passes", 2]
    outcome = gradwire_run("-n", 2, "--feeders", 1, ROOT / "examples" / "mnist_feed.py", *flags).succeeded()
    metrics = json.loads(outcome.stdout.splitlines()[-1].removeprefix("[0] "))
    assert metrics["accuracy"] > 0.5 and metrics["feeders"] == 1 and 0 < metrics["waiting_share"] < 1
    assert "step 20 of 20" in outcome.stdout and "waiting for data" in outcome.stdout
