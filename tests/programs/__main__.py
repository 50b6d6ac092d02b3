"""The long sweep. It prints each wrong program and then the counts, and fails if any was wrong."""

import argparse
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from tests.programs.check import DEADLINE_S, check, shrink
from tests.programs.program import JOBS, draw


def main(threads):
    parser = argparse.ArgumentParser("python -m tests.programs", description=__doc__)
    parser.add_argument("--count", type=int, default=2000, help="how many programs to run")
    parser.add_argument("--first", type=int, default=0, help="the first program's seed")
    parser.add_argument(
        "--shrink", action="store_true", help="also find a simplest form of each wrong program"
    )
    parser.add_argument("--deadline", type=float, default=DEADLINE_S, help="seconds until a program has hung")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    judge = partial(check, deadline_s=arguments.deadline)
    kinds, excuses, started = Counter(), Counter(), time.monotonic()
    programs = [draw(seed) for seed in range(arguments.first, arguments.first + arguments.count)]
    for program, verdict in zip(programs, threads.map(judge, programs), strict=True):
        kinds[verdict.kind] += 1
        if verdict.kind == "wrong":
            print(f"wrong: {program}\n{verdict.reason}", flush=True)
            if arguments.shrink:
                print(f"simplest: {shrink(program, judge)}", flush=True)
        elif verdict.reason:
            excuses[verdict] += 1
        if kinds.total() % 100 == 0:
            print(f"after {time.monotonic() - started:.0f} s: {dict(kinds)}", flush=True)
    for (kind, reason), count in sorted(excuses.items()):
        print(f"{count} {kind}: {reason}")
    counts = ", ".join(f"{kinds[kind]} {kind}" for kind in ("equal", "refused", "warned", "wrong"))
    print(f"{arguments.count} programs in {time.monotonic() - started:.0f} s: {counts}")
    return bool(kinds["wrong"])


if __name__ == "__main__":
    executor = ThreadPoolExecutor(2 * len(JOBS))  # enough to keep every pool busy
    try:
        sys.exit(main(executor))
    finally:
        executor.shutdown(cancel_futures=True)
