"""What a second copy of every shard costs a step, and what it makes of the loss of a shard.

The step is the sparse one of `benchmarks.kv`, through an Embedding, with a commit after every step.
"""

import argparse
import os
import signal
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

import gradwire as gw
from benchmarks.harness import duration, print_table
from benchmarks.kv import workloads
from benchmarks.kv.__main__ import ONE_THREAD, in_a_ring
from gradwire.collectives import world
from gradwire.job import Role

# Where the two shards are: the number of servers, and whether all traffic takes TCP, as between hosts.
LAYOUTS = {
    "servers": (2, False),
    "workers": (0, False),
    "tcp": (2, True),
}
STEPS_BETWEEN_KILLS = 5


def sparse_step(rows: int) -> tuple[Callable[[int], None], gw.State]:
    table = gw.kv.Embedding(rows, workloads.TABLE_DIM, optimizer=gw.kv.optimizer("adam"))
    ids = [torch.from_numpy(batch) for batch in workloads.id_batches(gw.rank(), rows)]
    gradient = torch.full((workloads.IDS_PER_STEP, workloads.TABLE_DIM), 0.01)
    return lambda index: table(ids[index % len(ids)]).backward(gradient), gw.State(table=table, step=0)


def time_steps(rows: int, steps: int) -> float:
    step, state = sparse_step(rows)

    @gw.elastic
    def measure(state: gw.State) -> float:
        turns = workloads.Turns(gw.rank(), gw.barrier)
        seconds = turns.seconds_per_step(lambda index: (step(index), state.commit()), steps)
        turns.finish()
        return seconds

    return measure(state)


def report_steps(layouts: list[str], rows: int, steps: int) -> None:
    def job(servers: int, tcp: bool, replicas: int, variables: dict[str, str]) -> float:
        env = variables | {"GRADWIRE_FORCE_TCP": str(int(tcp))}
        options = {"workers": 2, "servers": servers, "replicas": replicas, "max_restarts": 1, "env": env}
        return gw.run(time_steps, [rows, steps], **options)[0]

    lines = []
    for name in layouts:
        one, two = in_a_ring([partial(job, *LAYOUTS[name], replicas) for replicas in (1, 2)])
        lines.append([name, duration(one), duration(two), f"{two / one:.2f}x"])
    print_table(["Sparse step and commit", "One replica", "Two", "Cost"], lines)


def time_pauses(rows: int, victim: Role, kills: int, folder: str) -> list[float]:
    """As worker 0 sees them: from the kill of worker 1 or server 1 until that step is committed."""
    step, state = sparse_step(rows)
    pauses = []

    @gw.elastic
    def train(state: gw.State) -> None:
        while state.step <= kills * STEPS_BETWEEN_KILLS:
            mark = Path(folder, str(state.step))
            is_due = gw.rank() == 0 and state.step > 0 and state.step % STEPS_BETWEEN_KILLS == 0
            step(state.step)
            if is_due and not mark.exists():
                mark.write_text(str(time.monotonic()))
                os.kill(world.current().member.members(victim)[1].pid, signal.SIGKILL)
            state.step += 1
            state.commit()
            if is_due:
                pauses.append(time.monotonic() - float(mark.read_text()))

    train(state)
    return pauses


def report_pauses(rows: int, kills: int) -> None:
    cases = {
        "a worker, beside servers": (2, Role.WORKER),
        "a server": (2, Role.SERVER),
        "a worker that holds a shard": (0, Role.WORKER),
    }
    lines = []
    for name, (servers, victim) in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            options = {"workers": 2, "servers": servers, "replicas": 2, "max_restarts": kills}
            pauses = gw.run(time_pauses, [rows, victim, kills, folder], env=ONE_THREAD, **options)[0]
        lines.append([name, duration(statistics.median(pauses)), duration(max(pauses))])
    print_table(["With two replicas, the pause after the loss of", "Median", "Longest"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["step", "pause"])
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--rows", type=int, default=workloads.TABLE_ROWS)
    parser.add_argument("--steps", type=int, default=workloads.STEPS["sparse"], help="in each turn")
    parser.add_argument("--kills", type=int, default=3)
    args = parser.parse_args()
    if args.only != "pause":
        report_steps(args.layouts, args.rows, args.steps)
    if args.only != "step":
        report_pauses(args.rows, args.kills)


if __name__ == "__main__":
    main()
