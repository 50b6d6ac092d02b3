"""Strikes jobs with seeded faults, and checks that each ends exactly as an undisturbed one does."""

import argparse
import contextlib
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tests.chaos import harness, plan
from tests.chaos.run import interrupted
from tests.support import hosts

_PROGRESS_EVERY = 20


class Job(NamedTuple):
    seed: int
    shape_name: str
    faults: list[plan.Fault]

    def __str__(self):
        return f"{self.shape_name}-{self.seed}"


class Sweep:
    """A fault counts as survived only once its whole job has passed."""

    def __init__(self, jobs, args):
        self.jobs, self.struck, self.passed, self.failed = jobs, defaultdict(list), [], []
        self.folder = Path(tempfile.mkdtemp(prefix="chaos-"))
        self._args, self._begun = args, time.monotonic()
        self._epochs = max(plan.epochs_for(job.faults) for job in jobs)
        self._references, self._locks = {}, defaultdict(threading.Lock)

    def say(self, text):
        print(f"{time.monotonic() - self._begun:5.0f} s  {text}", flush=True)

    def run(self, job):
        shape, folder = plan.SHAPES[job.shape_name], self.folder / str(job)
        limits = harness.Limits(self._args.evict_after, self._args.stall_timeout)

        def on_strike(fault):
            self.struck[str(job)].append(fault)
            with open(folder / "log", "a") as log:
                print(f"chaos: {fault}", file=log)
            if (count := len(self.struck[str(job)])) % _PROGRESS_EVERY == 0:
                self.say(f"{job}: {count} of {len(job.faults)} faults, and every loss so far is identical")

        try:
            reference = self._reference(shape)
            with harness.hosts_for(shape) if self._args.hosts else contextlib.nullcontext() as network:
                harness.survive(
                    folder, shape, job.faults, reference, limits, network=network, on_strike=on_strike
                )
        except Exception:
            if not interrupted.is_set():
                self.failed.append(job)
                self.say(f"{job} FAILED; see {folder}\n{traceback.format_exc()}")
        else:
            self.passed.append(job)
            self.say(f"{job}: {len(job.faults)} faults, and the end is bit-identical")
            shutil.rmtree(folder)

    def summarize(self):
        faults = [fault for job in self.passed for fault in job.faults]
        by_shape = Counter(job.shape_name for job in self.passed for _ in job.faults)
        for title, counts in ("kind", Counter(fault.kind for fault in faults)), ("job", by_shape):
            print(f"By {title}: {', '.join(f'{count} {name}' for name, count in counts.most_common())}")
        self.say(
            f"{len(faults)} faults, {sum(fault.follows for fault in faults)} of them in the wake of another, "
            f"in {len(self.passed)} jobs that ended bit-identical. {len(self.failed)} jobs failed."
        )
        if unproved := sum(map(len, self.struck.values())) - len(faults):
            print(f"{unproved} more faults struck jobs that failed or were cut short; see {self.folder}")

    def _reference(self, shape):
        """Only the model and the number of workers may decide the bits, so it has no other process."""
        alone = plan.Shape(shape.model, shape.workers, servers=0, feeders=0)
        with self._locks[alone]:
            if alone not in self._references:
                folder = self.folder / f"undisturbed-{alone.model}-{alone.workers}"
                self._references[alone] = harness.prepare(folder, alone, self._epochs).finish()
            return self._references[alone]


def draw_jobs(args):
    for number, start in enumerate(range(0, args.faults, args.per_job)):
        name, seed = args.shapes[number % len(args.shapes)], args.seed + number
        kinds = [kind for kind in plan.kinds_for(plan.SHAPES[name], hosts=args.hosts) if kind in args.kinds]
        if faults := plan.draw(seed, min(args.per_job, args.faults - start), plan.SHAPES[name], kinds):
            yield Job(seed, name, faults)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    limits = harness.Limits()
    parser.add_argument("--faults", type=int, default=20, help="in all")
    parser.add_argument("--per-job", type=int, default=100, metavar="FAULTS")
    parser.add_argument("--seed", type=int, default=0, help="of the first job; each further job adds 1")
    parser.add_argument("--shapes", nargs="+", choices=plan.SHAPES, default=list(plan.SHAPES), help="in turn")
    parser.add_argument("--kinds", nargs="+", choices=plan.KINDS, default=list(plan.KINDS))
    parser.add_argument("--parallel", type=int, default=2, metavar="JOBS")
    parser.add_argument("--hosts", action="store_true", help="over ssh, with partitions too; needs root")
    parser.add_argument("--evict-after", type=float, default=limits.evict_after_s, metavar="SECONDS")
    parser.add_argument("--stall-timeout", type=float, default=limits.stall_timeout_s, metavar="SECONDS")
    args = parser.parse_args()
    if min(args.faults, args.per_job, args.parallel) < 1 or not (jobs := list(draw_jobs(args))):
        parser.error("it takes a job, and a fault that can strike it")
    if args.hosts and (reason := hosts.unavailable()):
        sys.exit(f"--hosts {reason}")
    sweep = Sweep(jobs, args)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: interrupted.set())
    with ThreadPoolExecutor(1 if args.hosts else args.parallel) as threads:
        list(threads.map(lambda job: interrupted.is_set() or sweep.run(job), jobs))
    sweep.summarize()
    if len(sweep.passed) < len(jobs):
        sys.exit(1)
    shutil.rmtree(sweep.folder)


if __name__ == "__main__":
    main()
