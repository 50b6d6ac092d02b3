"""The inputs and the timing loop that both sides use. MXNet's environment imports this, so only NumPy."""

import json
import os
import select
import statistics
import time
from collections.abc import Callable

import numpy as np

TABLE_ROWS = 1_000_001
TABLE_DIM = 10
IDS_PER_STEP = 26_000
STEPS = {"sparse": 20, "resnet18": 3, "4kb": 200}
_BATCHES = 20


def id_batches(rank: int, rows: int = TABLE_ROWS) -> list[np.ndarray]:
    generator = np.random.default_rng(rank)
    return [(generator.zipf(1.1, IDS_PER_STEP) - 1) % rows for _ in range(_BATCHES)]


def dense_shapes(workload: str) -> list[tuple[int, ...]]:
    if workload == "4kb":
        return [(1024,)]
    shapes: list[tuple[int, ...]] = [(64, 3, 7, 7), (64,), (64,)]
    narrow = 64
    for wide in (64, 64, 128, 128, 256, 256, 512, 512):
        shapes += [(wide, narrow, 3, 3), (wide,), (wide,), (wide, wide, 3, 3), (wide,), (wide,)]
        if wide != narrow:
            shapes += [(wide, narrow, 1, 1), (wide,), (wide,)]
        narrow = wide
    return [*shapes, (1000, 512), (1000,)]


class Turns:
    """Lets several clusters share the machine a block at a time, so that drift in its speed hits all alike.

    Their ranks 0 pass a token round a ring of FIFOs, named in KV_BENCHMARK_TURNS: own, then next.
    `settle` waits for queued work and for the other worker.
    """

    def __init__(self, rank: int, settle: Callable[[], object]) -> None:
        ring = json.loads(os.environ.get("KV_BENCHMARK_TURNS", "[]")) if rank == 0 else []
        self._fifos = [os.open(path, os.O_RDWR) for path in ring]
        self._settle = settle
        self._wait()

    def seconds_per_step(self, step: Callable[[int], object], steps: int) -> float:
        """The median of nine blocks of `steps`, after one to warm up."""
        times = []
        for block in range(10):
            self._take_turns()
            start = time.perf_counter()
            for index in range(steps):
                step(block * steps + index)
            self._settle()
            times.append((time.perf_counter() - start) / steps)
        return statistics.median(times[1:])

    def finish(self) -> None:
        """Nobody exits while another is still timed."""
        self._take_turns()
        self._pass_on()

    def _take_turns(self) -> None:
        self._settle()
        self._pass_on()
        self._wait()

    def _pass_on(self) -> None:
        if self._fifos:
            os.write(self._fifos[1], b".")

    def _wait(self) -> None:
        if self._fifos:
            if not select.select(self._fifos[:1], [], [], 120)[0]:
                raise TimeoutError("another cluster never ended its turn")
            os.read(self._fifos[0], 1)
        self._settle()


def report(results: dict[str, float]) -> None:
    print("RESULT", json.dumps(results), flush=True)
