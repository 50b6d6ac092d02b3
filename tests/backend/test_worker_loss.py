"""A worker dies under DDP."""

import os

import pytest
import torch
import torch.distributed as dist

import gradwire as gw
from tests.backend.support import pool
from tests.support.jobs import gradwire_run, write_script
from tests.support.pool import WorkerDied

ELASTIC = """
import os
import torch
import gradwire as gw

torch.manual_seed(0)
inputs = torch.randn(6, 2, 4)
model, alone = torch.nn.Linear(4, 1), torch.nn.Linear(4, 1)
alone.load_state_dict(model.state_dict())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
gw.init_process_group()


@gw.elastic
def train(state):
    gw.init_process_group()
    ddp = torch.nn.parallel.DistributedDataParallel(model)
    while state.step < len(inputs):
        optimizer.zero_grad()
        loss = ddp(inputs[state.step, gw.rank()]).square().mean()
        if state.step == 3 and gw.rank() == 1 and not os.path.exists("died"):
            os.mkdir("died")
            os.kill(os.getpid(), 9)
        loss.backward()
        optimizer.step()
        state.step += 1
        state.commit()


train(gw.State(model=model, optimizer=optimizer, step=0))
for batch in inputs:
    (gradient,) = torch.autograd.grad(alone(batch).square().mean(), alone.weight)
    (shift,) = torch.autograd.grad(alone(batch).square().mean(), alone.bias)
    alone.weight.data -= 0.1 * gradient
    alone.bias.data -= 0.1 * shift
torch.testing.assert_close(model.state_dict(), alone.state_dict())
print("equal")
"""


def test_a_dead_peer_is_named():
    def run():
        gw.init_process_group()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        loss, rank = model(torch.ones(2)).sum(), dist.get_rank()
        if rank == 2:
            for peer in (0, 1):
                dist.send(torch.ones(1), peer)
            os._exit(1)
        dist.recv(torch.ones(1), 2)
        for call in (loss.backward, lambda: dist.recv(torch.ones(1)), lambda: dist.send(torch.ones(1), 2)):
            with pytest.raises(gw.PeerError, match="worker 2"):
                call()

    try:
        first, second, third = pool().outcomes(run)
    finally:
        pool().close()
    assert (first, second) == (None, None) and isinstance(third, WorkerDied)


@pytest.mark.slow
def test_an_elastic_function_makes_the_group_and_ddp_again(tmp_path):
    outcome = gradwire_run("-n", "2", "--max-restarts", "1", write_script(tmp_path, ELASTIC), cwd=tmp_path)
    assert outcome.succeeded().stdout.count("equal") == 2 and (tmp_path / "died").exists()
