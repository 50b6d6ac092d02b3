"""The job behind the fixture of slices and skipped weights, which is never made again:

gradwire run -n 2 -m tests.state.checkpoint.sample_slices tests/state/checkpoint/fixtures/v2-slices
"""

import sys
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor

import gradwire as gw
from tests.state.checkpoint.sharded import gloo, mesh

WEIGHT = torch.arange(9.0).view(3, 3)


def build(spread=lambda tensor: tensor):
    model = nn.ParameterDict({"weight": nn.Parameter(spread(WEIGHT.clone()))})
    model["base"] = nn.Parameter(torch.arange(4.0), requires_grad=False)
    return gw.State(model=model, optimizer=torch.optim.SGD([model.weight], 0.5, momentum=0.9))


def main(url):
    """One step in which every gradient is 1."""
    with tempfile.TemporaryDirectory() as scratch, gloo(Path(scratch)):
        grid = mesh(2)
        state = build(lambda tensor: distribute_tensor(tensor, grid, [Shard(0)]))
        gw.skip_frozen(state.model)
        state.model.weight.grad = torch.ones_like(state.model.weight)
        state.optimizer.step()
        state.columns = distribute_tensor(WEIGHT, grid, [Shard(1)])
        state.save(url)


if __name__ == "__main__":
    main(sys.argv[1])
