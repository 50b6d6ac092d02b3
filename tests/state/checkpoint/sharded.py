"""A model under FSDP2 and its relatives, on Gloo. The shapes divide evenly almost nowhere."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import gradwire as gw


@contextlib.contextmanager
def gloo(folder):
    """torch's default group, for as long as a test needs it."""
    file = gw.broadcast_object(folder / f"gloo-{torch.seed()}", 0)
    dist.init_process_group("gloo", init_method=f"file://{file}", rank=gw.rank(), world_size=gw.size())
    try:
        yield
        dist.barrier()
    finally:
        dist.destroy_process_group()


def mesh(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner")[: len(shape)])


def build(form, seed=0, optimizer=torch.optim.Adam):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 5), nn.Tanh(), nn.Linear(5, 1)).double()
    model.register_buffer("seed", torch.tensor(seed))
    if form == "rows":
        fully_shard(model, mesh=mesh(gw.size()))
    elif form == "columns":
        by_columns = lambda weight: Shard(1) if weight.shape[1:] in ((6,), (12,)) else None  # noqa: E731
        fully_shard(model, mesh=mesh(gw.size()), shard_placement_fn=by_columns)
    elif form == "hybrid":
        fully_shard(model, mesh=mesh(2, gw.size() // 2))
    elif form == "tensor parallel":
        grid = mesh(2, gw.size() // 2)
        parallelize_module(model, grid["inner"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        fully_shard(model, mesh=grid["outer"])
    optimizer = optimizer(model.parameters(), lr=0.05, foreach=False)
    if form == "gradwire":
        optimizer = gw.DistributedOptimizer(optimizer, model, shard=True)
    return gw.State(model=model, optimizer=optimizer, step=0)


def train(state, until):
    """All workers have the same batch, so any number of them computes what one process does."""
    while state.step < until:
        x = torch.randn(4, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(state.step))
        state.optimizer.zero_grad()
        (state.model(x) - x.sum(1, keepdim=True)).square().mean().backward()
        state.optimizer.step()
        state.step += 1
    return {name: whole(tensor).clone() for name, tensor in state.model.state_dict().items()}


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
