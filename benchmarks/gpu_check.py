"""Runs every GPU test, times a step beside DDP's, and writes gpu-check.md. It needs no network."""

import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import torch

import gradwire as gw
from benchmarks import step
from benchmarks.harness import duration

REPORT = Path("gpu-check.md")
TESTS_LIMIT_S = 400
# The least speed beside tuned DDP, for the workload that keeps a GPU busy.
WORKLOAD, LEAST_SPEED = "deep", 0.98


def run_tests(marker: str) -> dict[str, str]:
    """Each test's outcome. Past the limit, pytest starts no further test and fails."""
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.xml")
        options = ["-q", "--numprocesses=4", "--dist=loadfile", f"--session-timeout={TESTS_LIMIT_S}"]
        command = [sys.executable, "-m", "pytest", *options, "-m", marker, f"--junitxml={results}"]
        status = subprocess.run(command, check=False).returncode
        outcomes = read_outcomes(results) if results.exists() else {}
    return outcomes | ({f"pytest, with status {status}": "failed"} if status else {})


def read_outcomes(junit: Path) -> dict[str, str]:
    outcomes = {}
    for case in ElementTree.parse(junit).iter("testcase"):
        tags = {child.tag for child in case}
        outcome = "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"
        outcomes[f"{case.get('classname')}::{case.get('name')}"] = outcome
    return outcomes


def time_steps(gpus: int) -> dict[str, dict[str, float]]:
    def measure() -> dict[str, dict[str, float]]:
        if gpus == 1:  # NCCL refuses two ranks on one GPU, unless it takes them for separate hosts
            os.environ.update(NCCL_HOSTID=f"host-{gw.rank()}", NCCL_IB_DISABLE="1")
        return step.measure([WORKLOAD, "wide"], turns=5, device=gw.device())

    times: dict[str, dict[str, float]] = gw.run(measure, workers=max(gpus, 2))[0]
    return times


def report(machine: str, outcomes: dict[str, str], times: dict[str, dict[str, float]]) -> tuple[str, bool]:
    """The text, and whether all is well."""
    counts = Counter(outcomes.values())
    lines = ["# GPU check", "", machine, "", ", ".join(f"{n} {kind}" for kind, n in counts.items()), ""]
    lines += [f"- {outcome}: {test}" for test, outcome in outcomes.items() if outcome != "passed"]
    lines += ["", "| Model | Contender | Step | Speed over tuned DDP |", "| --- | --- | --- | --- |"]
    for name, own in times.items():
        lines += [
            f"| {name} | {who} | {duration(s)} | {own['tuned DDP'] / s:.3f}x |" for who, s in own.items()
        ]
    judged = times.get(WORKLOAD)
    is_fast = judged is not None and judged["tuned DDP"] / judged["shard=False"] >= LEAST_SPEED
    lines += [
        "",
        f"The {WORKLOAD} model's step is {'' if is_fast else 'NOT '}shown to be within 2% of DDP's.",
        "",
    ]
    return "\n".join(lines), is_fast and counts["passed"] > 0 and not counts["failed"]


def main() -> None:
    if not (gpus := torch.cuda.device_count()):
        sys.exit(f"make gpu-check needs a CUDA device, and torch {torch.__version__} finds none")
    machine = f"{gpus} x {torch.cuda.get_device_name()}, torch {torch.__version__}, CUDA {torch.version.cuda}"
    outcomes, times = run_tests("gpu"), {}
    try:
        times = time_steps(gpus)
    except gw.Error as error:
        outcomes[f"the timing ({error})"] = "failed"
    text, is_well = report(machine, outcomes, times)
    REPORT.write_text(text)
    print(f"{text}\nThis is also in {REPORT}.")
    sys.exit(not is_well)


if __name__ == "__main__":
    main()
