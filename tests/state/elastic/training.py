"""A training script that uses all that a commit must hold, and that suffers faults where it is told to."""

import contextlib
import os
import random
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import nn

import gradwire as gw
from gradwire.collectives.transports.gloo import GlooTransport
from gradwire.optim import buckets, slices
from gradwire.state.elastic import commits, recovery

SAMPLES, BATCH, EPOCHS = 46, 8, 3

_PATCHED = {
    "collective": [(buckets.Averaging, "whole"), (buckets.Averaging, "sliced")],
    "mid-transfer": [(GlooTransport, "alltoall")],
    "update": [(slices, "_gather")],
    "exchange": [(commits.Commits, "_exchange")],
    "confirm": [(commits.Commits, "_confirm")],
    "keep": [(commits.Commits, "_keep")],
    "agree": [(recovery, "_agree")],
    "hand over": [(recovery, "_hand_over")],
    "restore": [(recovery, "_restore")],
}


class Faults:
    """Each of `faults` is (action, rank, batch, phase), and strikes once, at that batch or the next chance.

    An "error" stands for a loss at no cost in processes: the ranks regroup as they would after one.
    """

    def __init__(self, folder, faults):
        self._folder, self._faults = Path(folder), faults
        self.batch = -1

    def reach(self, phase):
        for index, (action, rank, batch, wanted) in enumerate(self._faults):
            marker = self._folder / f"fault-{index}"
            if (rank, wanted) == (gw.rank(), phase) and self.batch >= batch and not marker.exists():
                marker.touch()
                if action == "error":
                    raise gw.PeerError(f"rehearsal at {phase}")
                os.kill(os.getpid(), {"kill": signal.SIGKILL, "term": signal.SIGTERM}[action])

    @contextlib.contextmanager
    def armed(self):
        def before(phase, original):
            def call(*args):
                self.reach(phase)
                return original(*args)

            return call

        with contextlib.ExitStack() as stack:
            for phase, targets in _PATCHED.items():
                for owner, name in targets:
                    stack.enter_context(mock.patch.object(owner, name, before(phase, getattr(owner, name))))
            yield


def build(noisy):
    layers = [nn.BatchNorm1d(16), nn.Dropout(0.3)] if noisy else []
    return nn.Sequential(nn.Linear(5, 16), *layers, nn.Tanh(), nn.Linear(16, 1))


def dataset():
    x = torch.randn(SAMPLES, 5, generator=torch.Generator().manual_seed(1))
    return torch.utils.data.TensorDataset(x, x.sum(1, keepdim=True), torch.arange(SAMPLES))


def train(folder, faults=(), *, shard=False, noisy=True, saves=False, device="cpu", to_neighbour=False):
    """Two batches make a step, and every batch is committed. Without `noisy`, any size gives one result."""
    Path(folder).mkdir(exist_ok=True)
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(gw.rank())
    injected = Faults(folder, faults)
    model = build(noisy).to(device)
    model[0].weight.register_hook(lambda _: injected.reach("backward"))
    feed = gw.Feed(dataset(), global_batch_size=BATCH, shuffle=True, device=device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    optimizer = gw.DistributedOptimizer(optimizer, model, feed=feed, shard=shard)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    scaler = torch.amp.GradScaler(device, growth_interval=2)
    everyone = gw.new_group(range(gw.size())) if noisy else None
    state = gw.State(model=model, optimizer=optimizer, feed=feed, scheduler=scheduler, scaler=scaler)
    state.epoch, state.batch, state.seen = 0, 0, []
    if saves:
        state.load(Path(folder, "run"))
    starts = []

    @gw.elastic
    def loop(state):
        starts.append(state.batch)
        while state.epoch < EPOCHS:
            for x, y, indices in feed:
                injected.batch = state.batch
                noise = random.random() + np.random.rand() if noisy else 0
                is_last = state.batch % 2
                with optimizer.no_sync() if state.batch % 4 == 0 else contextlib.nullcontext():
                    scaler.scale(nn.functional.mse_loss(model(x + noise), y)).backward()
                if is_last:
                    scaler.unscale_(optimizer)
                    injected.reach("unscaled")
                    optimizer.clip_grad_norm_(1.0)
                    scaler.step(optimizer)
                    scaler.update()
                    scheduler.step()
                    optimizer.zero_grad()
                state.seen += gw.allgather(indices, group=everyone).tolist()
                state.batch += 1
                state.commit()
            model.eval()
            state.epoch += 1
            state.last_epoch_ended_at = state.batch
            injected.reach("evaluation")
            gw.barrier()
            model.train()
            if saves:
                state.save(Path(folder, "run"), keep=2)
        injected.reach("end")

    limit = 0 if to_neighbour else commits._EVERYWHERE_BYTES
    with injected.armed(), mock.patch.object(commits, "_EVERYWHERE_BYTES", limit):
        loop(state)
    return {
        "weights": {name: tensor.cpu() for name, tensor in model.state_dict().items()},
        "values": (state.seen, state.batch, state.last_epoch_ended_at, scaler.get_scale()),
        "starts": starts,
    }


def train_plainly():
    """What `train(noisy=False)` computes, in ordinary PyTorch. Only the order comes from a Feed."""
    torch.manual_seed(0)
    model = build(noisy=False)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    feed = gw.Feed(dataset(), global_batch_size=BATCH, shuffle=True)
    seen = []
    for batch, (x, y, indices) in enumerate(item for _ in range(EPOCHS) for item in feed):
        nn.functional.mse_loss(model(x), y).backward()
        seen += indices.tolist()
        if batch % 2:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    return model.state_dict(), seen


def assert_identical(results, expected):
    for ours, theirs in zip(results, expected, strict=True):
        torch.testing.assert_close(ours["weights"], theirs["weights"], rtol=0, atol=0)
        assert ours["values"] == theirs["values"]
