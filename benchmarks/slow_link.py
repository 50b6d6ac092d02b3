"""What helps on a link of 100 Mbit/s: the time and accuracy of DDP on our backend, with torch's own hooks.

Two hosts train on MNIST (LeCun and Cortes; CC BY-SA 3.0) for equally many steps. Needs root and sshd.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook, powerSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer
from torch.utils.data import TensorDataset

import gradwire as gw
from benchmarks.harness import duration, print_table
from benchmarks.workloads import mlp
from examples.mnist import evaluate, load_mnist

BATCH, PLAIN_STEPS, POWERSGD_RANK, LOCAL_STEPS = 128, 10, 4, 16
METHODS = ("plain", "bfloat16", "PowerSGD", "local SGD")


def train(method: str, seed: int, data: TensorDataset, epochs: int) -> tuple[nn.Module, float]:
    torch.manual_seed(seed)
    bare = nn.Sequential(nn.Flatten(), mlp(784, 512, 512, 10))
    model = nn.parallel.DistributedDataParallel(bare)
    optimizer = plain = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    if method == "bfloat16":
        model.register_comm_hook(None, in_bfloat16)
    elif method == "PowerSGD":
        state = powerSGD_hook.PowerSGDState(None, POWERSGD_RANK, start_powerSGD_iter=PLAIN_STEPS)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    elif method == "local SGD":
        alone = dist.new_subgroups(1)[0]
        state = post_localSGD_hook.PostLocalSGDState(None, alone, PLAIN_STEPS)
        model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
        optimizer = PostLocalSGDOptimizer(plain, PeriodicModelAverager(LOCAL_STEPS, PLAIN_STEPS))
    steps = len(data) // (BATCH * gw.size())
    scheduler = torch.optim.lr_scheduler.LinearLR(plain, 1.0, 0.0, epochs * steps)
    gw.barrier()
    started = time.perf_counter()
    for _ in range(epochs):
        for indices in torch.randperm(len(data))[: steps * BATCH * gw.size()].view(steps, gw.size(), BATCH):
            images, labels = data[indices[gw.rank()]]
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            scheduler.step()
    for parameter in bare.parameters():  # local SGD ends between two averages
        gw.allreduce_(parameter)
    return bare, time.perf_counter() - started


def in_bfloat16(state: object, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """DDP refuses torch's hook by its name, unless NCCL is there."""
    return default_hooks.bf16_compress_hook(state, bucket)


def measure(folder: Path, epochs: int, seeds: int) -> None:
    torch.set_num_threads(1)
    gw.init_process_group()
    data, test = load_mnist(folder, "train"), load_mnist(folder, "test")
    times: dict[str, list[float]] = {method: [] for method in METHODS}
    accuracies: dict[str, list[str]] = {method: [] for method in METHODS}
    for seed in range(seeds):
        for method in METHODS:
            model, seconds = train(method, seed, data, epochs)
            times[method].append(seconds)
            accuracies[method].append(f"{evaluate(model, test):.2%}")
    medians = {method: statistics.median(times[method]) for method in METHODS}
    rows = [
        [m, duration(t), f"{medians['plain'] / t:.1f}x", ", ".join(accuracies[m])] for m, t in medians.items()
    ]
    if gw.rank() == 0:
        print_table(["Method", "Time", "Speed over plain", "Test accuracy, by seed"], rows)


def main() -> None:
    from tests.support.hosts import Network

    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", type=Path, required=True, help="the folder of MNIST's idx files")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    if "GRADWIRE_COORDINATOR" in os.environ:
        measure(args.data, args.epochs, args.seeds)
        return
    with Network(2, rate="100mbit") as network:
        network.start_sshd()
        launch = [sys.executable, "-m", "gradwire.cli", "run", "--hosts", "host0:1,host1:1"]
        subprocess.run(network[0].command(*launch, "-m", "benchmarks.slow_link", *sys.argv[1:]), check=True)


if __name__ == "__main__":
    main()
