"""What `benchmarks.goodput` trains, until it is killed: `goodput_job.py gradwire|torchft FOLDER`."""

import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
from torch import nn

BATCH_SIZE = 256

system, folder = sys.argv[1], Path(sys.argv[2])
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10))
adam = torch.optim.Adam(model.parameters(), lr=1e-5, fused=True)
inputs = torch.randn(BATCH_SIZE, 784)


def backward(rank: int) -> float:
    labels = (torch.randint(10, (BATCH_SIZE,)) + rank) % 10
    loss = nn.functional.cross_entropy(model(inputs), labels)
    loss.backward()
    return loss.item()


def log(rank: int, step: int, loss: float) -> None:
    with open(folder / f"{rank}.log", "a") as file:
        file.write(f"{time.monotonic()} {os.getpid()} {step} {BATCH_SIZE} {loss!r}\n")


def train_with_gradwire() -> None:
    import gradwire as gw

    optimizer = gw.DistributedOptimizer(adam, model)

    @gw.elastic
    def train(state: gw.State) -> None:
        while True:
            optimizer.zero_grad()
            loss = backward(gw.rank())
            optimizer.step()
            state.step += 1
            state.commit()
            log(gw.rank(), state.step, loss)

    train(gw.State(model=model, optimizer=optimizer, step=0))


def train_with_torchft() -> None:
    import torchft

    def restore(saved: dict) -> None:
        model.load_state_dict(saved["model"])
        adam.load_state_dict(saved["adam"])

    rank = int(os.environ["REPLICA"])
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timeout=timedelta(seconds=2)),
        load_state_dict=restore,
        state_dict=lambda: {"model": model.state_dict(), "adam": adam.state_dict()},
        min_replica_size=1,
        replica_id=f"replica-{rank}",
        rank=0,
        world_size=1,
        hostname="127.0.0.1",
        store_addr="127.0.0.1",
        store_port=store.port,
        timeout=timedelta(seconds=10),
    )
    optimizer = torchft.Optimizer(manager, adam)
    while True:
        step = manager.current_step() + 1
        optimizer.zero_grad()
        loss = backward(rank)
        # By hand, because under torchft 0.2.0's DDP wrapper the survivor of a loss fails an assertion.
        for work in [manager.allreduce(parameter.grad) for parameter in model.parameters()]:
            work.wait()
        optimizer.step()
        if manager.current_step() == step:
            log(rank, step, loss)


{"gradwire": train_with_gradwire, "torchft": train_with_torchft}[system]()
