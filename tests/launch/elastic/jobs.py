"""Runs the job in counting.py."""

import json
import re
from pathlib import Path

from tests.support.jobs import GRADWIRE

COUNTING = Path(__file__).with_name("counting.py")
TOTAL = 36


def counting(folder, options, *faults):
    """The command line. `options` is text for the plain words, or a list."""
    variables = ["-e", f"FOLDER={folder}", "-e", f"FAULTS={json.dumps(faults)}"]
    return [
        *GRADWIRE,
        "run",
        *(options.split() if isinstance(options, str) else options),
        *variables,
        COUNTING,
    ]


def results(outcome, workers):
    """Each last worker's report, by rank, once the job has got the right total."""
    # Ray may print a dead node's log, which has totals of its own.
    lines = re.findall(r'^\[\d+\] \{"total"', outcome.succeeded().stdout, re.MULTILINE)
    reports = [json.loads(*outcome.lines(rank)) for rank in range(workers)]
    assert len(lines) == workers and [report["total"] for report in reports] == [TOTAL] * workers, outcome
    return reports


def ranks_before(report):
    """For each generation that a worker saw, the previous rank of each rank."""
    return [ranks for ranks, _ in report["history"]]
