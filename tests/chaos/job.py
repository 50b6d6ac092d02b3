"""A tiny job with every kind of state that a recovery must get right."""

import argparse
import contextlib
import os
import random
import time
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import gradwire as gw
from tests.chaos.plan import GLOBAL_BATCH, SAMPLES, STEPS_PER_EPOCH
from tests.chaos.probe import Probe

ROWS = 40_000  # enough to be split over the servers


class Samples(torch.utils.data.Dataset):
    def __init__(self, trap):
        self.trap = str(trap)

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        with contextlib.suppress(FileNotFoundError):  # the one read that takes this file hangs
            os.rename(self.trap, f"{self.trap}-{os.getpid()}")
            time.sleep(1e6)
        noise = torch.randn(6) + np.random.normal() + random.random()
        # The second id is new at every visit, so a row that a rollback fails to remove shows.
        ids = torch.tensor([index * 701 % 13 * 3001, random.getrandbits(62)])
        return index, torch.arange(6.0).add(index).sin() + 0.1 * noise, ids, index % 3


class Model(nn.Module):
    def __init__(self, store, probe, *, resizable):
        super().__init__()
        self.probe, self.has_tables = probe, store is not None
        if self.has_tables:
            adam = gw.kv.optimizer("adam", learning_rate=0.01)
            self.fixed = gw.kv.Embedding(ROWS, 4, store, optimizer=adam, std=0.1)
            self.growing = gw.kv.Embedding(None, 4, store, optimizer=gw.kv.optimizer("adagrad"), std=0.1)
        per_rank = [] if resizable else [nn.BatchNorm1d(16), nn.Dropout(0.25)]
        self.trunk = nn.Sequential(nn.Linear(14 if self.has_tables else 6, 16), *per_rank, nn.Tanh())
        self.head = nn.Linear(16, 3)

    def forward(self, features, ids, share):
        if self.has_tables:
            rows = torch.cat([self.fixed(ids[:, 0]), self.growing(ids[:, 1])], dim=1)
            rows.register_hook(lambda gradient: gradient * share)  # servers sum the workers' means
            features = torch.cat([features, rows], dim=1)
        hidden = self.trunk(features)
        hidden.register_hook(lambda _: self.probe.reach("backward"))
        return self.head(hidden)

    def tensors(self):
        """What this worker holds of the weights and buffers, and the whole tables."""
        found = {
            name: getattr(value, "to_local", value.detach)() for name, value in self.state_dict().items()
        }
        if self.has_tables:
            found["ids"] = self.growing.ids()
            found["fixed"] = self.fixed.to_embedding().weight
            found["growing"] = self.growing.to_embedding(found["ids"]).weight
        return found


def distribute(kind, model, feed):
    """The module to call, and its optimizers."""
    if kind == "gradwire":
        whole = torch.optim.SGD(model.trunk.parameters(), lr=0.05, momentum=0.9)
        sharded = torch.optim.Adam(model.head.parameters(), lr=0.01)
        return model, {
            "optimizer": gw.DistributedOptimizer(whole, model.trunk, feed=feed),
            "sharded": gw.DistributedOptimizer(sharded, model.head, feed=feed, shard=True),
        }
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        mesh = init_device_mesh("cpu", (gw.size(),))
        fully_shard(model.trunk, mesh=mesh)
        fully_shard(model, mesh=mesh)
    return model, {"optimizer": torch.optim.Adam(model.parameters(), lr=0.01)}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--model", choices=["gradwire", "ddp", "fsdp2"], default="gradwire")
    parser.add_argument("--resizable", action="store_true", help="no dropout and no batch statistics")
    args = parser.parse_args()

    is_ours = args.model == "gradwire"
    gw.init() if is_ours else gw.init_process_group()
    probe = Probe(args.folder / "probe", sees_collectives=not is_ours)
    probe.reach("start-up")
    torch.manual_seed(0)
    model = Model(gw.kv.create("dist_sync") if is_ours else None, probe, resizable=args.resizable)
    # With no room to work ahead, a lost feeder always holds batches that are needed soon.
    samples = Samples(args.folder / "trap")
    feed = gw.Feed(samples, global_batch_size=GLOBAL_BATCH, shuffle=True, seed=1, prefetch_bytes=1)
    module, optimizers = distribute(args.model, model, feed)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizers["optimizer"], 0.999)
    state = gw.State(model=module, **optimizers, schedule=schedule, feed=feed, epoch=0, step=0)
    last = args.folder / "last"
    is_resumed = state.load(last)

    @gw.elastic
    def train(state):
        if not is_resumed:  # a replacement finds a checkpoint where the first workers found none
            gw.barrier(name="only in a fresh job")
        if state.step == 0:
            torch.manual_seed(gw.rank())
            state.save(last, keep=3)
        while state.epoch < args.epochs:
            for indices, features, ids, labels in feed:
                probe.step = state.step
                probe.reach("forward", indices.tolist())
                for optimizer in optimizers.values():
                    optimizer.zero_grad()
                own, total = feed.last_share
                loss = nn.functional.cross_entropy(module(features, ids, own / total), labels)
                loss.backward()
                for optimizer in optimizers.values():
                    optimizer.step()
                schedule.step()
                state.step += 1
                state.commit()
                probe.reach("between steps", loss.item().hex())
            state.epoch += 1
            assert state.step == state.epoch * STEPS_PER_EPOCH, (state.epoch, state.step)
            probe.reach("checkpoint")
            probe.is_last_save = state.epoch == args.epochs
            state.save(last, keep=3, background=probe.is_last_save or state.epoch % 3 == 0)
            # A stop must leave these alone. A rerun may not save to a folder that it has not loaded.
            if state.epoch <= 10 and not probe.is_last_save:
                state.save(args.folder / f"best-{state.epoch}", keep=1)

    train(state)
    state.wait()
    final = {**model.tensors(), "random": torch.get_rng_state()}
    save_file({name: tensor.detach() for name, tensor in final.items()}, args.folder / f"final-{gw.rank()}")
    assert state.load(last) and state.epoch == args.epochs, f"the last checkpoint is of epoch {state.epoch}"


if __name__ == "__main__":
    main()
