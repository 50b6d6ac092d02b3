"""The long sweep. It prints each wrong program and then the counts, and fails if any was wrong."""

import argparse
import sys
import time
from collections import Counter
from functools import partial

import torch

from tests.programs.check import DEADLINE_S, check, shrink
from tests.programs.program import draw


def main():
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
    for seed in range(arguments.first, arguments.first + arguments.count):
        verdict = judge(program := draw(seed))
        kinds[verdict.kind] += 1
        if verdict.kind == "wrong":
            print(f"wrong: {program}\n{verdict.reason}", flush=True)
            if arguments.shrink:
                print(f"simplest: {shrink(program, judge)}", flush=True)
        elif verdict.reason:
            excuses[verdict] += 1
    for (kind, reason), count in sorted(excuses.items()):
        print(f"{count} {kind}: {reason}")
    counts = ", ".join(f"{kinds[kind]} {kind}" for kind in ("equal", "refused", "warned", "wrong"))
    print(f"{arguments.count} programs in {time.monotonic() - started:.0f} s: {counts}")
    return bool(kinds["wrong"])


if __name__ == "__main__":
    sys.exit(main())
