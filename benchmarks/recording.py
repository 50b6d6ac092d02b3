"""What recording adds to a training step, with one thread for each rank.

The difference between two whole steps drowns in their noise. So this also times all that recording adds to a
step in a loop of its own, with the writing thread's work included, and divides that by the step.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable

import torch

import gradwire as gw
from benchmarks.harness import duration, in_turns, print_table
from benchmarks.workloads import WORKLOADS, Step
from gradwire.trace.meter import meter

_COLLECTIVES_PER_STEP = 4  # the cnn's buckets, and room to spare
_ADDED = "recording alone"


class Idle(torch.optim.Optimizer):
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        pass


def empty_step(*, recorded: bool) -> Step:
    optimizer, loss = Idle([torch.zeros(1)], {}), torch.ones(())

    def step() -> None:
        with meter.span("data"):
            meter.samples += 32
        for _ in range(_COLLECTIVES_PER_STEP):
            started = time.monotonic()
            meter.moved_bytes += loss.nbytes
            meter.transfer_s += time.monotonic() - started
            meter.waited(started)
        optimizer.step()
        gw.log(loss=loss)

    return step if recorded else optimizer.step


def measure(names: list[str], turns: int, recorded: bool) -> dict[str, float]:
    torch.set_num_threads(1)
    loss, times = torch.ones(()), {}
    for name in names:
        workload = WORKLOADS[name]
        train = workload.gradwire(shard=False)

        def step(train: Step = train) -> None:
            train()
            gw.log(loss=loss)

        times |= in_turns({name: step}, calls=workload.steps_per_turn, turns=turns, between=gw.barrier)
    # Each turn outlasts the pause between two writes.
    return times | in_turns(
        {_ADDED: empty_step(recorded=recorded)}, calls=30_000, turns=3, between=gw.barrier
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["tiny", "cnn"], help=", ".join(WORKLOADS))
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--turns", type=int, default=15)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(GRADWIRE_RUNS_DIR=folder, GRADWIRE_PROGRESS="0")
        off, on = (
            gw.run(
                lambda recorded: measure(args.workloads, args.turns, recorded),
                args=[recorded],
                workers=args.workers,
                env={"GRADWIRE_RECORD": str(int(recorded))},
            )[0]
            for recorded in (False, True)
        )
    added_s = on[_ADDED] - off[_ADDED]
    rows = [
        [name, duration(off[name]), duration(on[name]), f"{duration(added_s)} ({added_s / off[name]:.2%})"]
        for name in args.workloads
    ]
    print_table(["Step", "GRADWIRE_RECORD=0", "recorded, with gw.log", _ADDED], rows)


if __name__ == "__main__":
    main()
