"""An elastic Horovod script that brings faults on itself at chosen steps, and records its global batches."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import horovod.torch as hvd

SAMPLES, BATCH, EPOCHS = 50, 2, 2
INPUTS = torch.randn(SAMPLES, 3, generator=torch.Generator().manual_seed(0))


def build(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    return model, optimizer


def schedule(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def loss_of(model, indices):
    return (model(INPUTS[indices]) - INPUTS[indices].prod(1, keepdim=True)).square().mean()


def is_first(folder, event):
    """Whether this is the first time in the job, since steps are repeated."""
    try:
        (folder / event).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def list_hosts(folder, hosts):
    (folder / "hosts.new").write_text(hosts)
    (folder / "hosts.new").replace(folder / "hosts")


def main(folder, plan):
    """`plan` has, by step, the rank to kill in its backward pass, or the hosts to list after the step."""
    folder = Path(folder)
    hvd.init()
    first_rank = hvd.rank()
    is_late = not is_first(folder, f"started as {first_rank}")
    model, optimizer = build(hvd.rank() + 10 * is_late)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    scheduler = schedule(optimizer)
    # Elastic scripts often keep these two, although the state's sync does their work.
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    if is_late:
        with pytest.raises(ValueError, match="joined a running job"):
            hvd.allreduce(torch.ones(1))
    sampler = hvd.elastic.ElasticSampler(range(SAMPLES), seed=3)
    state = hvd.elastic.TorchState(
        model, optimizer, sampler=sampler, scheduler=scheduler, epoch=0, batches=[]
    )
    sizes = [hvd.size()]
    state.register_reset_callbacks([lambda: sizes.append(hvd.size())])

    def die(gradient):
        os.kill(os.getpid(), signal.SIGKILL)

    @hvd.elastic.run
    def train(state):
        while state.epoch < EPOCHS:
            for position, indices in enumerate(DataLoader(range(SAMPLES), BATCH, sampler=sampler)):
                step = len(state.batches)
                event = plan.get(str(step))
                state.batches.append(hvd.allgather(indices).tolist())
                if event == hvd.rank() and is_first(folder, f"killed at {step}"):
                    model[0].weight.register_hook(die)
                loss_of(model, indices).backward()
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
                sampler.record_batch(position, BATCH)
                if step % 2:
                    state.commit()
                if isinstance(event, str):
                    if hvd.rank() == 0:
                        list_hosts(folder, event)
                    while True:
                        state.check_host_updates()
                        time.sleep(0.05)
            state.epoch += 1
            sampler.set_epoch(state.epoch)
            state.commit()
        return state.batches

    return {
        "batches": train(state),
        "weights": nn.utils.parameters_to_vector(model.parameters()).tolist(),
        "sizes": sizes,
        "ranks": [first_rank, hvd.rank()],
        "variables": [os.environ.get(f"HOROVOD_{name}") for name in ("RANK", "SIZE", "ELASTIC")],
    }


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1], json.loads(sys.argv[2]))))
