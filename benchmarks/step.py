"""A training step beside DDP's, with one thread for each rank."""

import argparse
import os
from dataclasses import replace

import torch

import gradwire as gw
from benchmarks.harness import duration, in_turns, print_table, torch_gloo
from benchmarks.workloads import GPU_WORKLOADS, WORKLOADS


def measure(names: list[str], turns: int, device: torch.device | str = "cpu") -> dict[str, dict[str, float]]:
    torch.set_num_threads(1)
    times = {}
    on_gpu = torch.device(device).type == "cuda"
    drain = torch.cuda.synchronize if on_gpu else lambda: None
    with torch_gloo(with_nccl=on_gpu):
        for name in names:
            workload = replace((WORKLOADS | GPU_WORKLOADS)[name], device=device)
            contenders = {
                "no communication": workload.alone(),
                "default DDP": workload.ddp(tuned=False),
                "tuned DDP": workload.ddp(tuned=True),
                "shard=False": workload.gradwire(shard=False),
                "shard=True": workload.gradwire(shard=True),
            }
            times[name] = in_turns(
                contenders, calls=workload.steps_per_turn, turns=turns, between=gw.barrier, drain=drain
            )
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--transport", choices=["auto", "gloo"], default="auto")
    parser.add_argument("--turns", type=int, default=7)
    args = parser.parse_args()
    os.environ["GRADWIRE_TRANSPORT"] = args.transport
    times = gw.run(lambda: measure(args.workloads, args.turns), workers=args.workers)[0]
    rows = [
        [
            contender,
            *(f"{duration(t[contender])} ({t['tuned DDP'] / t[contender]:.2f}x)" for t in times.values()),
        ]
        for contender in next(iter(times.values()))
    ]
    print_table(["Step (speed over tuned DDP's)", *times], rows)


if __name__ == "__main__":
    main()
