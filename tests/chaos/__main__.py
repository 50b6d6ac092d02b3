"""Strikes a job with seeded faults, and checks that it ends exactly as an undisturbed one does."""

import argparse
import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

from tests.chaos import harness, plan
from tests.chaos.saboteur import resumption
from tests.support import hosts


def sweep(seed, args):
    shape = plan.Shape(args.workers, args.servers, args.feeders)
    faults = plan.draw(seed, args.faults, shape, partitions=args.hosts)
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    print(f"seed {seed}: logs are in {folder} until it passes", flush=True)
    (folder / "plan").write_text("".join(f"{fault}\n" for fault in faults))
    with harness.hosts_for(shape) if args.hosts else contextlib.nullcontext() as network:
        run, saboteur = harness.survive(
            folder, shape, faults, evict_after_s=args.evict_after, network=network
        )
    for incident in saboteur.incidents():
        first = resumption(run, incident)[0]
        story = "; then ".join(str(strike.fault) for strike in incident)
        print(f"  {story}: at step {first.step} after {first.time - incident[0].time:.1f} s")
    print(f"seed {seed}: {len(saboteur.strikes)} faults fired, and the end is bit-identical", flush=True)
    shutil.rmtree(folder)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, nargs="+", default=[0], help="one job for each")
    parser.add_argument("--faults", type=int, default=10, help="in each job")
    parser.add_argument("--hosts", action="store_true", help="over ssh, with partitions too; needs root")
    parser.add_argument("--evict-after", type=float, default=4, metavar="SECONDS")
    for role, count in plan.Shape()._asdict().items():
        parser.add_argument(f"--{role}", type=int, default=count)
    args = parser.parse_args()
    if min(args.faults, args.workers - 1, args.servers, args.feeders) < 1:
        parser.error("it takes a fault, two workers, a server and a feeder")
    if args.hosts and (reason := hosts.unavailable()):
        sys.exit(f"--hosts {reason}")
    for seed in args.seed:
        sweep(seed, args)


if __name__ == "__main__":
    main()
