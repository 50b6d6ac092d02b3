"""The feed beside its peers: `python -m benchmarks.feed [host] [collate] [tcp] [scaling] [shuffle]`."""

import itertools
import multiprocessing
import os
import signal
import statistics
import sys
import time
import tracemalloc
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

import gradwire as gw
from benchmarks.feed import peers
from benchmarks.feed.workloads import BATCH_SIZES, SAMPLE_BYTES, BulkImages, Images, Sleeper, as_is
from gradwire.collectives import world
from gradwire.job import Role

ROUNDS = 3
ROUND_S = 0.6
# Covers starting up. The reader outruns every source here, so none builds a backlog meanwhile.
WARM_UP_BATCHES = 12
FEEDER_COUNTS = (8, 4, 2, 1)

Contender = Callable[[], AbstractContextManager[Iterator[Any]]]


@contextmanager
def feed(dataset: Any, batch_size: int, collate_fn: Any) -> Iterator[Iterator[Any]]:
    with closing(gw.Feed(dataset, batch_size=batch_size, collate_fn=collate_fn)) as batches:
        yield iter(batches)


def batches_per_s(contender: Contender, seconds: float = ROUND_S) -> float:
    with contender() as batches:
        for _ in itertools.islice(batches, WARM_UP_BATCHES):
            pass
        count, started = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - started) < seconds:
            next(batches)[0].view(-1)[::1024].sum()  # a step reads every page
            count += 1
    return count / elapsed


def race(label: str, batch_size: int, contenders: dict[str, Contender]) -> None:
    """Contenders take turns, so that a drift in the machine's speed reaches all alike."""
    rounds = [{name: batches_per_s(each) for name, each in contenders.items()} for _ in range(ROUNDS)]
    ours = statistics.median(rates["gradwire"] for rates in rounds)
    for name in contenders:
        rate = statistics.median(rates[name] for rates in rounds)
        ratio = "" if name == "gradwire" else f"   gradwire is {ours / rate:.2f}x"
        print(f"{label:32}{name:14}{rate * batch_size * SAMPLE_BYTES / 1e9:6.2f} GB/s{ratio}", flush=True)


def on_one_host(kind: type, collate_fn: Any, how: str) -> None:
    for size, batch_size in BATCH_SIZES.items():
        loading = kind(batch_size), batch_size, collate_fn
        contenders = {"gradwire": partial(feed, *loading), "DataLoader": partial(peers.data_loader, *loading)}
        race(f"one host, {size}, {how}", batch_size, dict(contenders))


def over_tcp() -> None:
    warnings.filterwarnings("ignore", "The given buffer is not writable")
    multiprocessing.set_forkserver_preload([peers.__name__])
    for size, batch_size in BATCH_SIZES.items():
        loading = BulkImages(batch_size), batch_size, as_is
        contenders: dict[str, Contender] = {
            "gradwire": partial(feed, *loading),
            "AWS's design": partial(peers.aws_design, *loading),
            "bare socket": partial(peers.bare_socket, batch_size * SAMPLE_BYTES),
        }
        race(f"TCP, {size}, whole batches", batch_size, contenders)


def sleeping_rate(feeders: int) -> float:
    @contextmanager
    def all_joined() -> Iterator[Iterator[Any]]:
        with closing(gw.Feed(Sleeper(), batch_size=16)) as batches:
            expected = ["working"] * feeders + ["gone"] * (FEEDER_COUNTS[0] - feeders)
            deadline = time.monotonic() + 120
            while [each["state"] for each in batches.status()["feeders"].values()] != expected:
                if time.monotonic() > deadline:
                    raise TimeoutError(f"expected {feeders} feeders: {batches.status()}")
                time.sleep(0.05)
            yield iter(batches)

    return statistics.median(batches_per_s(all_joined, seconds=1.0) for _ in range(ROUNDS))


def scaling() -> None:
    """One job sheds its feeders, since starting a job for each count would take longer than measuring."""
    rates = {}
    for feeders in FEEDER_COUNTS:
        for record in world.current().member.members(Role.FEEDER)[feeders:]:
            if record.departure is None:
                os.kill(record.pid, signal.SIGKILL)
        rates[feeders] = sleeping_rate(feeders)
    for feeders, rate in sorted(rates.items()):
        share = rate / (feeders * rates[1])
        print(f"2 ms per sample, {feeders} feeders: {rate:6.1f} batches/s, {share:.1%} of linear")


def shuffle() -> None:
    gw.init()
    next(iter(gw.Feed(range(10), batch_size=1)))  # loads the modules
    for size in (10**6, 10**9):
        started = time.perf_counter()
        next(iter(gw.Feed(range(size), batch_size=256, shuffle=True, seed=0)))
        seconds = time.perf_counter() - started
        tracemalloc.start()
        next(iter(gw.Feed(range(size), batch_size=256, shuffle=True, seed=1)))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"first shuffled batch of {size:>13,}: {seconds * 1e3:.1f} ms, peak {peak / 1e6:.1f} MB")
    started = time.perf_counter()
    torch.randperm(10**7).tolist()
    print(f"DistributedSampler's shuffle of {10**7:,}: {(time.perf_counter() - started) * 1e3:.0f} ms")


def launch(function: Callable[[], Any], feeders: int = 1, **variables: str) -> Any:
    environment = {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parents[2]), **variables}
    return gw.run(function, workers=1, feeders=feeders, env=environment)[0]


PARTS: dict[str, Callable[[], Any]] = {
    "host": partial(launch, partial(on_one_host, BulkImages, as_is, "whole batches")),
    "collate": partial(launch, partial(on_one_host, Images, None, "by sample")),
    "tcp": partial(launch, over_tcp, GRADWIRE_FORCE_TCP="1"),
    "scaling": partial(launch, scaling, FEEDER_COUNTS[0]),
    "shuffle": shuffle,
}

if __name__ == "__main__":
    if not set(sys.argv[1:]) <= set(PARTS):
        sys.exit(__doc__)
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
