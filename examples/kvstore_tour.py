"""A tour of the KVStore, which checks each value that it prints.

python examples/kvstore_tour.py
gradwire run -n 2 examples/kvstore_tour.py
"""

import argparse
import sys

import common
import torch
from torch import Tensor, nn

import gradwire as gw

SHAPE = (2, 3)


def allreduce(store: gw.kv.KVStore, key: str, tensors: list[Tensor]) -> None:
    """Leaves in each tensor the sum over all devices of all workers."""
    store.push(key, tensors)
    store.pull(key, out=tensors)


def main(arguments: list[str]) -> common.Metrics:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--store", default="dist_sync", help="a synchronous store (default: %(default)s)")
    name = parser.parse_args(arguments).store
    if name.lower() == "dist_async":
        parser.error("dist_async has no rounds, so no sum over workers to show")

    # Four of a worker's GPUs, in turn if it has fewer. Without any, four tensors on the CPU play their part.
    gpus = range(gw.local_rank(), torch.cuda.device_count(), gw.local_size())
    own = [torch.device("cuda", index) for index in gpus] or [gw.device()]
    devices = [own[n % len(own)] for n in range(4)]
    shown = {}

    def filled(*values: float) -> list[Tensor]:
        return [torch.full(SHAPE, float(value), device=devices[n]) for n, value in enumerate(values)]

    def show(label: str, tensors: list[Tensor], expected: float) -> None:
        common.report(f"{label}: {tensors[0].tolist()}")
        if not all((tensor == expected).all() for tensor in tensors):
            sys.exit(f"{label}: rank {gw.rank()} expected {expected} everywhere, but has {tensors}")
        shown[label] = tensors[0].mean().item()

    local, out = gw.kv.create("device"), filled(0, 0, 0, 0)
    local.init("weight", filled(2))
    local.pull("weight", out=out)  # a copy on each device
    show("init", out, 2)

    local.push("weight", filled(8))  # with no optimizer, a push replaces the value
    local.pull("weight", out=out)
    show("push", out, 8)

    local.push("weight", filled(1, 2, 3, 4))  # one tensor for each device: they are summed
    local.pull("weight", out=out)
    show("push_from_devices", out, 10)

    local.set_optimizer(gw.kv.optimizer("sgd", learning_rate=0.5))  # now the sum is a gradient
    local.push("weight", filled(1, 1, 1, 1))
    local.pull("weight", out=out)
    show("sgd_step", out, 10 - 0.5 * 4)

    store = common.create_store(name)
    store.init("sum", filled(7 + store.rank))  # rank 0's value wins
    store.pull("sum", out=out)
    show("init_from_rank_0", out, 7)

    gradients = filled(*(4 * store.rank + n + 1 for n in range(4)))  # 1, 2, 3, ... over all devices
    allreduce(store, "sum", gradients)
    show("allreduce", gradients, sum(range(4 * store.num_workers + 1)))

    # A table inside a wrapped module is updated at the step, here by the mean gradient of all workers.
    sgd = gw.kv.optimizer("sgd", learning_rate=0.5)
    table = gw.kv.Embedding(*SHAPE, store, optimizer=sgd, std=0, reduce="mean")
    model = nn.Sequential(table, nn.PReLU(init=1)).to(gw.device())
    optimizer = gw.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.5), model)
    ids = torch.arange(SHAPE[0], device=gw.device())
    model(ids).sum().backward()
    optimizer.step()
    show("table_step", [table(ids).detach()], -0.5)
    return shown | {"workers": store.num_workers}


if __name__ == "__main__":
    common.run(main)
