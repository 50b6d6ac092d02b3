"""Counts the messages, sockets and rounds of a start, a step, a commit and a recovery, at several sizes.

The workers are threads of a few processes that never import torch: see `tests/support/simulated.py`. Their
headers have the fields of the real ones. Times would mean nothing here, so there are none.
"""

import argparse
import gc
import json
import multiprocessing
import queue
import resource
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from multiprocessing.connection import Connection as Pipe
from typing import Any

from benchmarks.harness import print_table
from gradwire.collectives.mesh import directory, links
from gradwire.collectives.mesh.tree import Place
from gradwire.errors import PeerError
from gradwire.job import Role, Settings, number
from gradwire.membership.coordinator.registry import GenerationPlan, Registry
from gradwire.membership.coordinator.server import Coordinator
from gradwire.runtime import clock
from gradwire.wire import connection
from gradwire.wire.frames import encode_head
from tests.support.simulated import SimulatedWorker

PER_HOST, PER_PROCESS, BUCKETS = 8, 64, 3
LOST = range(PER_HOST, 2 * PER_HOST)  # the second host
TIMEOUT_S = 300


def start(worker: SimulatedWorker) -> None:
    worker.member.enter_elastic(take_sigterm=False)
    worker.call("barrier")


def step(worker: SimulatedWorker) -> None:
    """At its worst: no two buckets are ready in time to share a round."""
    note = (None, None, 0, (), None, False, (), False, (0, 1 << 31, 1 << 31, 8))
    for bucket in range(BUCKETS):
        worker.call(f"optimizer 1 bucket {bucket}", note, optimizer=1, bucket=bucket, elements=1 << 22)


def commit(worker: SimulatedWorker) -> None:
    settings = worker.member.settings
    notes = worker.call("state.commit", (False, False, False, 1 << 14, 1 << 31, False, settings.host))
    if len({note[-1] for note in notes}) != settings.workers // PER_HOST:
        raise RuntimeError(f"{settings.label} has not heard from every host")
    worker.call("state.commit")


def recover(worker: SimulatedWorker) -> None:
    rank, size = worker.member.settings.rank, worker.member.settings.workers
    try:
        step(worker)
    except PeerError as loss:
        generation = worker.regroup(
            [True, 1, 8, [[7, 7, size, rank, False, [rank, rank - PER_HOST]]], []], loss
        )
    if len(worker.call("gw.elastic")) != size - len(LOST) or len(generation.workers) != size - len(LOST):
        raise RuntimeError(f"worker {rank} is not in the smaller job")


def simulate(job: Settings, ranks: Sequence[int], pipe: Pipe) -> None:
    """Runs each phase that it is sent on all of its workers at once, and answers with their counts."""
    workers: dict[int, SimulatedWorker] = {}
    # Hundreds of workers share each core here. Their liveness checks, and the threads that wait for the
    # interpreter lock, would use it up.
    gc.disable()
    sys.setswitchinterval(1.0)
    clock.POLL_S = connection.POLL_S = directory.CHECK_INTERVAL_S = links.CHECK_INTERVAL_S = 1.0

    def run(phase: Callable[[SimulatedWorker], None], rank: int) -> dict[str, int]:
        if rank not in workers:
            workers[rank] = SimulatedWorker(job, rank, rank // PER_HOST)
        (worker := workers[rank]).counts.clear()
        phase(worker)
        return {**worker.counts, "sockets": worker.sockets}

    with ThreadPoolExecutor(len(ranks)) as threads:
        while phase := pipe.recv():
            counts = list(threads.map(run, [phase] * len(ranks), ranks))
            if "torch" in sys.modules:
                raise RuntimeError("a simulated worker has imported torch")
            pipe.send(counts)


class CountingCoordinator(Coordinator):
    """Heartbeats go by the clock, and are left out."""

    def __init__(self, job: Settings, news: "queue.SimpleQueue[Any]") -> None:
        self.counts: Counter[str] = Counter()
        self._sizes: tuple[Any, int] = (None, 0)
        super().__init__(job.secret, job.counts, on_news=news.put)

        def handle(client: Any, request: Any) -> None:
            self.counts["requests"] += request["op"] != "heartbeat"
            Registry.handle(self._registry, client, request)

        self._registry.handle = handle

    def _send(self, peer: Any, message: Any) -> None:
        if self._sizes[0] is not message:
            self._sizes = message, len(encode_head(message))
        self.counts.update(sent=1, bytes=self._sizes[1])
        super()._send(peer, message)


def hops(size: int) -> int:
    """Up from the last rank, across the top, and down."""
    hosts = [range(first, first + PER_HOST) for first in range(0, size, PER_HOST)]
    position, depth = size - 1, 0
    while (position := Place.of(position, hosts).parent) is not None:
        depth += 1
    return 2 * depth + 1


def measure(size: int) -> dict[str, dict[str, float]]:
    job, news = Settings(workers=size, elastic=True, stall_warning_s=0), queue.SimpleQueue[Any]()
    survivors = [rank for rank in range(size) if rank not in LOST]
    teams = [
        LOST,
        *(survivors[first : first + PER_PROCESS] for first in range(0, len(survivors), PER_PROCESS)),
    ]
    processes, pipes, results = [], [], {}
    with CountingCoordinator(job, news) as coordinator:
        for ranks in teams:
            pipe, theirs = multiprocessing.Pipe()
            arguments = replace(job, coordinator=coordinator.endpoint), ranks, theirs
            processes.append(multiprocessing.get_context("spawn").Process(target=simulate, args=arguments))
            processes[-1].start()
            pipes.append(pipe)
        try:
            for phase in (start, step, commit, recover):
                coordinator.counts.clear()
                if phase is recover:
                    processes[0].kill()
                    del pipes[0]
                for pipe in pipes:
                    pipe.send(phase)
                if phase is recover:
                    regroup(coordinator, news, survivors)
                if not all(pipe.poll(TIMEOUT_S) for pipe in pipes):
                    raise TimeoutError(f"the {phase.__name__} of {size} workers hangs")
                workers = [Counter(counts) for pipe in pipes for counts in pipe.recv()]
                results[phase.__name__] = summary(workers, coordinator.counts) | {"hops a round": hops(size)}
        finally:
            for process in processes:
                process.kill()
                process.join()
    return results


def regroup(coordinator: Coordinator, news: "queue.SimpleQueue[Any]", survivors: Sequence[int]) -> None:
    """The launcher's part: once all survivors have reported, they go on without the lost host."""
    awaited = set(survivors)
    while awaited:
        if (item := news.get(timeout=TIMEOUT_S))["kind"] == "regrouping":
            awaited.remove(item["id"])
    slots = number(Role.WORKER, [f"host{rank // PER_HOST}" for rank in survivors])
    coordinator.form(GenerationPlan(workers=dict(zip(survivors, slots, strict=True))))


def summary(workers: Sequence[Counter[str]], coordinator: Counter[str]) -> dict[str, float]:
    def most(name: str) -> int:
        return max(counts[name] for counts in workers)

    def mean(name: str) -> float:
        return round(sum(counts[name] for counts in workers) / len(workers), 1)

    return {
        "rounds": most("rounds"),
        "messages": sum(counts["messages"] for counts in workers),
        "most messages": most("messages"),
        "most KB": round(most("bytes") / 1e3, 1),
        "mean sockets": mean("sockets"),
        "most sockets": most("sockets"),
        "mean notices": mean("notices"),
        "coordinator's requests": coordinator["requests"],
        "its messages": coordinator["sent"],
        "its MB": round(coordinator["bytes"] / 1e6, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--workers", type=int, nargs="+", default=[32, 128, 512, 1024], help="multiples of 8")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    results = {size: measure(size) for size in args.workers}
    if args.json:
        print(json.dumps(results))
        return
    for phase, first in results[args.workers[0]].items():
        rows = [[name, *(f"{results[size][phase][name]:,}" for size in results)] for name in first]
        print_table([phase, *map(str, results)], rows)


if __name__ == "__main__":
    main()
