"""Samples per second while one of two workers is killed again and again, beside torchft.

torchft comes from `benchmarks/install_peers.sh`.
"""

import argparse
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import duration, print_table

JOB = Path(__file__).with_name("goodput_job.py")
PEERS = Path(os.environ.get("GRADWIRE_TOOLS", ".tools"), "peers").absolute()
WARM_UP_STEPS, SETTLING_S = 30, 5


class Step(NamedTuple):
    ended_at: float
    pid: int
    number: int
    samples: int
    loss: float


class Run:
    """One job's processes, and the steps that they have logged."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.folder, self._stack = folder, stack
        self.after_kill: Callable[[], None] = lambda: None

    def start(self, *command: object, **variables: object) -> None:
        variables |= {"OMP_NUM_THREADS": 1, "GLOO_SOCKET_IFNAME": "lo"}
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        with open(self.folder / "output", "a") as output:
            process = subprocess.Popen(
                list(map(str, command)), cwd=self.folder, env=environment, stdout=output, stderr=output
            )
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)

    def steps(self, rank: int) -> list[Step]:
        path = self.folder / f"{rank}.log"
        rows = [line.split() for line in path.read_text().split("\n")[:-1]] if path.exists() else []
        return [Step(float(at), int(pid), int(n), int(size), float(loss)) for at, pid, n, size, loss in rows]

    def await_step(self, number: int, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while not all((steps := self.steps(rank)) and steps[-1].number >= number for rank in (0, 1)):
            if time.monotonic() > deadline:
                sys.exit(f"the job did not reach step {number}:\n{(self.folder / 'output').read_text()}")
            time.sleep(0.5)

    def rate(self, start: float, end: float) -> float:
        """A step that is repeated after a loss counts once."""
        counted = {
            (rank, step.number): step.samples
            for rank in (0, 1)
            for step in self.steps(rank)
            if start <= step.ended_at < end
        }
        return sum(counted.values()) / (end - start)


def start_gradwire(run: Run, spares: int) -> None:
    options = ["-n", 2, "--max-restarts", 1000, "--spares", spares]
    run.start(sys.executable, "-m", "gradwire.cli", "run", *options, JOB, "gradwire", run.folder)


def start_torchft(run: Run) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    # In torchft's favour: by default it waits 5 s for a lost replica's heartbeat.
    patience = ["--heartbeat_timeout_ms", 500, "--join_timeout_ms", 500, "--quorum_tick_ms", 10]
    lighthouse = [sys.executable, PEERS / "bin" / "torchft_lighthouse", "--bind", address]
    run.start(*lighthouse, "--min_replicas", 1, *patience, PYTHONPATH=PEERS)
    variables = {"PYTHONPATH": PEERS, "TORCHFT_LIGHTHOUSE": f"http://{address}"}
    replica = partial(run.start, sys.executable, JOB, "torchft", run.folder, **variables)
    replica(REPLICA=0)
    replica(REPLICA=1)
    run.after_kill = partial(replica, REPLICA=1)


SYSTEMS = {
    "gradwire": partial(start_gradwire, spares=1),
    "gradwire-no-spare": partial(start_gradwire, spares=0),
    "torchft": start_torchft,
}


@contextmanager
def running(system: str) -> Iterator[Run]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, ExitStack() as stack:
        run = Run(Path(folder), stack)
        SYSTEMS[system](run)
        run.await_step(WARM_UP_STEPS, 120)
        yield run


def measure(run: Run, period_s: float, kills: int) -> tuple[float, float, float]:
    """The rate over one calm period, that over those which each begin with a kill, and the median pause."""
    time.sleep(SETTLING_S)
    calm = time.monotonic()
    time.sleep(period_s)
    storm = time.monotonic()
    pauses = []
    for _ in range(kills):
        victim, killed_at = run.steps(1)[-1].pid, time.monotonic()
        os.kill(victim, signal.SIGKILL)
        run.after_kill()
        time.sleep(period_s)
        later = (step.ended_at for step in run.steps(1) if step.ended_at > killed_at and step.pid != victim)
        if (back_at := next(later, None)) is None:
            sys.exit(f"the killed worker was not back within {period_s:g} s: raise --period")
        pauses.append(back_at - killed_at)
    return run.rate(calm, storm), run.rate(storm, time.monotonic()), statistics.median(pauses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=["gradwire", "torchft"])
    parser.add_argument("--period", type=float, default=15, help="seconds between kills")
    parser.add_argument("--kills", type=int, default=3)
    args = parser.parse_args()
    rates = {}
    for system in args.systems:
        with running(system) as run:
            rates[system] = measure(run, args.period, args.kills)
    rows = [
        [system, f"{calm:,.0f}", f"{storm:,.0f}", f"{storm / calm:.0%}", duration(pause_s)]
        + ([f"{storm / rates['torchft'][1]:.2f}"] if "torchft" in rates else ["-"])
        for system, (calm, storm, pause_s) in rates.items()
    ]
    print_table(
        ["Samples/s", "Calm", f"A kill every {args.period:g} s", "Kept", "Worker back in", "Against torchft"],
        rows,
    )


if __name__ == "__main__":
    main()
