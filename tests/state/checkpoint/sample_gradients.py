"""The job behind the fixture of gradients that wait for a step, which is never made again:

gradwire run -n 2 -m tests.state.checkpoint.sample_gradients tests/state/checkpoint/fixtures/v2-gradients
"""

import sys

import torch
from torch import nn

import gradwire as gw

IDS = torch.tensor([1])


def build():
    sgd = gw.kv.optimizer("sgd", learning_rate=1.0)
    table = gw.kv.Embedding(2, 2, optimizer=sgd, std=0.0, reduce="mean")
    model = nn.Sequential(table)
    model.weight = nn.Parameter(torch.zeros(300))
    optimizer = gw.DistributedOptimizer(torch.optim.SGD([model.weight], 1.0), model, shard=True)
    return gw.State(model=model, optimizer=optimizer)


def backward(state, gradient):
    """Of every dense weight, and of one row."""
    with state.optimizer.weighted(1):
        (gradient * (state.model.weight.sum() + state.model(IDS).sum())).backward()


def main(url):
    """A pass that is reduced and one that is not. The mean of the four gradients is 4."""
    state = build()
    backward(state, 1 + 2 * gw.rank())
    with state.optimizer.no_sync():
        backward(state, 5 + 2 * gw.rank())
    state.save(url)


if __name__ == "__main__":
    main(sys.argv[1])
