"""The Horovod drop-in and the DDP hook beside default DDP and torch's Gloo, with one thread for each rank.

Every contender steps the same plain optimizer, so the ratios show communication alone.
"""

import argparse
from functools import partial

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gradwire as gw
import horovod.torch as hvd
from benchmarks.harness import duration, in_turns, print_table, torch_gloo
from benchmarks.workloads import WORKLOADS, Step, Workload


def horovod_step(workload: Workload) -> Step:
    model = workload.model()
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    optimizer = workload.optimizer(model.parameters(), fused=False)
    return workload.step(model, hvd.DistributedOptimizer(optimizer, model.named_parameters()))


def hooked_step(workload: Workload) -> Step:
    model = DistributedDataParallel(workload.model())
    model.register_comm_hook(None, gw.ddp_hook)
    return workload.step(model, workload.optimizer(model.parameters(), fused=False))


def measure(names: list[str], turns: int) -> list[list[str]]:
    torch.set_num_threads(1)
    hvd.init()
    rows = []

    def add_row(label: str, times: dict[str, float]) -> None:
        baseline, *others = times.values()
        rows.append([label, duration(baseline), *(f"{duration(t)} ({baseline / t:.2f}x)" for t in others)])

    with torch_gloo():
        tensor = torch.zeros(1024)
        calls = {
            "torch": partial(dist.all_reduce, tensor),
            "hvd": partial(hvd.allreduce_, tensor, name="small", op=hvd.Sum),
        }
        add_row("4 KB allreduce", in_turns(calls, calls=200, turns=turns, between=gw.barrier))
        for name in names:
            workload = WORKLOADS[name]
            steps = {
                "torch": workload.ddp(tuned=False),
                "hvd": horovod_step(workload),
                "hook": hooked_step(workload),
            }
            add_row(
                f"{name} step",
                in_turns(steps, calls=workload.steps_per_turn, turns=turns, between=gw.barrier),
            )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["tiny", "wide"], help=", ".join(WORKLOADS))
    parser.add_argument("--turns", type=int, default=15)
    args = parser.parse_args()
    rows = gw.run(lambda: measure(args.workloads, args.turns), workers=2)[0]
    print_table(["", "torch's Gloo, default DDP", "horovod.torch", "DDP with gw.ddp_hook"], rows)


if __name__ == "__main__":
    main()
