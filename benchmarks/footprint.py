"""Start-up time beside torchrun's, and memory beside DDP's. Each figure comes from a job of its own."""

import os
import socket
import statistics
import subprocess
import sys
import time

import psutil
import torch

import gradwire as gw
from benchmarks.harness import duration, print_table, torch_gloo
from benchmarks.workloads import WORKLOADS

# Ready means that a first collective has finished.
GRADWIRE_START = "import time, gradwire as gw; gw.init(); gw.barrier(); print(time.time())"
TORCH_START = (
    "import time, torch.distributed as d; d.init_process_group('gloo'); d.barrier(); print(time.time())"
)


def seconds_to_start(command: list[str]) -> float:
    started = time.time()
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONUNBUFFERED": ""}
    output = subprocess.run(command, check=True, capture_output=True, text=True, env=environment).stdout
    return max(float(line.split()[-1]) for line in output.splitlines() if line[-1:].isdigit()) - started


def start_up() -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    commands = {
        "gradwire run": ["gradwire.cli", "run", "-n", "2", sys.executable, "-c", GRADWIRE_START],
        "torchrun": [*torchrun, "--no-python", sys.executable, "-c", TORCH_START],
    }
    turns = [
        [seconds_to_start([sys.executable, "-m", *command]) for command in commands.values()]
        for _ in range(3)
    ]
    print_table(
        ["Two workers ready", *commands],
        [["", *(duration(statistics.median(t)) for t in zip(*turns, strict=True))]],
    )


def peak_megabytes() -> float:
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


def train_wide(contender: str) -> float:
    torch.set_num_threads(1)
    wide = WORKLOADS["wide"]
    if contender.startswith("shard"):
        step = wide.gradwire(shard=contender == "shard=True")
        for _ in range(10):
            step()
        return peak_megabytes()
    with torch_gloo():
        step = wide.ddp(tuned=contender == "tuned DDP")
        for _ in range(10):
            step()
        return peak_megabytes()


def growth_megabytes() -> tuple[float, float]:
    """Resident memory gained over 10,000 sharded steps, and by an in-place allreduce of 1 GB."""
    process, step = psutil.Process(), WORKLOADS["tiny"].gradwire(shard=True)
    marks = []
    for steps in (500, 10_000):
        for _ in range(steps):
            step()
        marks.append(process.memory_info().rss)
    large = torch.ones(1 << 28)
    before = peak_megabytes()
    gw.allreduce_(large)
    return (marks[1] - marks[0]) / 2**20, peak_megabytes() - before


def main() -> None:
    start_up()
    contenders = ["default DDP", "tuned DDP", "shard=False", "shard=True"]
    peaks = [max(gw.run(lambda name=name: train_wide(name), workers=2)) for name in contenders]
    print_table(["Peak resident memory", *contenders], [["wide", *(f"{peak:.0f} MB" for peak in peaks)]])
    over_steps, over_size = gw.run(growth_megabytes, workers=2)[0]
    print(f"Growth: {over_steps:.1f} MB over 10,000 steps; {over_size:.1f} MB for an allreduce of 1 GB")


if __name__ == "__main__":
    main()
