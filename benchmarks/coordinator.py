"""How the coordinator's cost grows with the size of the job.

    python -m benchmarks.coordinator

The coordinator runs in a process of its own, whose CPU time is what counts. The members are light: real
authenticated TCP connections that speak the real protocol, all driven from this process. Each joins,
waits for all the others and learns its place, as under torchrun.
"""

import argparse
import json
import multiprocessing
import resource
import statistics
import time
from multiprocessing.connection import Connection as Pipe

from gradwire import __version__
from gradwire.job import Settings
from gradwire.membership.coordinator.server import Coordinator
from gradwire.membership.protocol import HEARTBEAT_INTERVAL_S
from gradwire.wire import Connection, Endpoint, connect

TIMEOUT_S = 60
WORKERS_PER_HOST = 8


def coordinate(settings: Settings, pipe: Pipe) -> None:
    with Coordinator(settings.secret, settings.counts) as coordinator:
        pipe.send(coordinator.endpoint)
        while pipe.recv():
            pipe.send((time.process_time(), max(coordinator.silences_s().values(), default=0)))


def join(endpoint: Endpoint, settings: Settings, rank: int) -> Connection:
    connection = connect(endpoint, settings.secret, force_tcp=True)
    host = f"host{rank // WORKERS_PER_HOST}"
    identity = {"role": "worker", "rank": rank, "workers": settings.workers, "pid": rank, "info": None}
    route = {"host": host, "node": "", "address": endpoint.address, "dialled": endpoint.address}
    connection.send({"op": "join", "id": 0, "version": __version__, "generation": 0, **identity, **route})
    connection.send(
        {"op": "wait_for", "id": 1, "role": "worker", "count": settings.workers, "answer": "place"}
    )
    return connection


def beat(members: list[Connection]) -> None:
    """One heartbeat from each, spread evenly over the interval. A burst would be cheaper to serve."""
    start = time.perf_counter()
    for rank, member in enumerate(members):
        time.sleep(max(start + HEARTBEAT_INTERVAL_S * rank / len(members) - time.perf_counter(), 0))
        member.send({"op": "heartbeat"})


def measure(count: int) -> dict[str, float]:
    settings = Settings(workers=count)
    pipe, theirs = multiprocessing.Pipe()
    process = multiprocessing.Process(target=coordinate, args=[settings, theirs], daemon=True)
    process.start()
    endpoint = pipe.recv()

    def probe() -> tuple[float, float]:
        pipe.send(True)
        return pipe.recv()

    cpu_before_s, start = probe()[0], time.perf_counter()
    members = [join(endpoint, settings, rank) for rank in range(count)]
    for rank, member in enumerate(members):
        while (reply := member.receive(TIMEOUT_S).header).get("id") != 1:
            pass  # the welcome, and the answer to the join
        place = reply["value"]
        if place["local_rank"] != rank % WORKERS_PER_HOST:
            raise RuntimeError(f"worker {rank} was given the wrong place: {place}")
    start_s, cpu_started_s = time.perf_counter() - start, probe()[0]
    beat_start = time.perf_counter()
    beat(members)
    time.sleep(0.02)
    cpu_after_s, longest_silence_s = probe()
    if longest_silence_s > time.perf_counter() - beat_start:
        raise RuntimeError("the coordinator missed a heartbeat")
    pipe.send(False)
    process.join(TIMEOUT_S)
    for member in members:
        member.close()
    return {
        "start_ms": 1e3 * start_s,
        "start_cpu_us_per_member": 1e6 * (cpu_started_s - cpu_before_s) / count,
        "heartbeat_percent_of_a_core": 100 * (cpu_after_s - cpu_started_s) / HEARTBEAT_INTERVAL_S,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--members", type=int, nargs="+", default=[125, 250, 500, 1000])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    rounds = [{count: measure(count) for count in arguments.members} for _ in range(arguments.rounds)]
    for count in arguments.members:
        medians = {name: statistics.median(r[count][name] for r in rounds) for name in rounds[0][count]}
        print(json.dumps({"members": count, **{name: round(value, 2) for name, value in medians.items()}}))


if __name__ == "__main__":
    main()
