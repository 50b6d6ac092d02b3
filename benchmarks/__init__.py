"""Speed and memory beside the peers. Run each from the repository's root: `python -m benchmarks.NAME`."""

import os

os.environ.setdefault("GRADWIRE_PROGRESS", "0")  # recording stays on; only its lines are left out
