"""32 workers on 8 hosts, with two servers and two feeders, lose a host. Needs root and sshd."""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.scale.harness import run

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--hosts", type=int, default=8)
parser.add_argument("--per-host", type=int, default=4)
parser.add_argument("--shard", action="store_true")
args = parser.parse_args()
with tempfile.TemporaryDirectory() as folder:
    starts, error, outcome = run(Path(folder), [args.per_host] * args.hosts, shard=args.shard, timeout_s=900)
print(outcome.stderr, *(f"from step {step}: {size} workers" for step, size in starts), sep="\n")
print(f"the largest difference from one process: {error:.1e}")
sys.exit(len(starts) < 2 or not error < 1e-5)
