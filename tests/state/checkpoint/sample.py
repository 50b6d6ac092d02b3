"""The job behind the format's fixture. A fixture is never made again; a new version gets a new one:

gradwire run -n 2 --servers 2 -m tests.state.checkpoint.sample tests/state/checkpoint/fixtures/vN
"""

import sys
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import torch
from torch import nn

import gradwire as gw

IDS = torch.tensor([1, 2**40])


def values():
    """One of every tag in the format."""
    plain = [None, 1.5, float("inf"), "é", b"\0", 1j, (1,), {2}, frozenset([3]), deque([4], 2), {5: 6}]
    plain += [
        OrderedDict(a=1),
        Counter(a=2),
        defaultdict(int, a=3),
        Path("p"),
        np.float32(0.5),
        np.array(["s"]),
    ]
    plain += [torch.Size([1]), torch.float16, torch.device("cpu"), torch.eye(2).to_sparse()]
    return [*plain, torch.arange(6).view(2, 3).T, torch.tensor([1j], dtype=torch.complex128), np.arange(2)]


def build():
    torch.manual_seed(0)
    table = gw.kv.Embedding(None, 2, optimizer=gw.kv.optimizer("sgd", learning_rate=0.5), std=0.0)
    model = nn.ModuleDict({"linear": nn.Linear(2, 300), "table": table})
    optimizer = gw.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.25, 0.9), model, shard=True)
    return gw.State(
        model=model,
        optimizer=optimizer,
        scheduler=torch.optim.lr_scheduler.MultiStepLR(optimizer, [1], 0.5),
        feed=gw.Feed(range(10), global_batch_size=4),
        generator=torch.Generator(),
    )


def main(url):
    """One step in which every gradient is 1, from weights of 0."""
    state = build()
    for parameter in state.model.parameters():
        nn.init.zeros_(parameter)
    next(iter(state.feed))
    (sum(p.sum() for p in state.model.parameters()) + state.model["table"](IDS).sum()).backward()
    state.optimizer.step()
    state.scheduler.step()
    state.generator.manual_seed(7)
    torch.manual_seed(gw.rank())
    state.values, state.rank = values(), gw.rank()
    state.save(url)


if __name__ == "__main__":
    main(sys.argv[1])
