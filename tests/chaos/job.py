"""A tiny job with every kind of state that a recovery must get right."""

import argparse
import random
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn

import gradwire as gw
from tests.chaos.plan import GLOBAL_BATCH, SAMPLES, STEPS_PER_EPOCH
from tests.chaos.probe import Probe

ROWS = 40_000  # enough to be split over the servers


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        noise = torch.randn(6) + np.random.normal() + random.random()
        # The second id is new at every visit, so a row that a rollback fails to remove shows.
        ids = torch.tensor([index * 701 % 13 * 3001, random.getrandbits(62)])
        return index, torch.arange(6.0).add(index).sin() + 0.1 * noise, ids, index % 3


class Model(nn.Module):
    def __init__(self, store, *, resizable):
        super().__init__()
        adam = gw.kv.optimizer("adam", learning_rate=0.01)
        self.fixed = gw.kv.Embedding(ROWS, 4, store, optimizer=adam, std=0.1)
        self.growing = gw.kv.Embedding(None, 4, store, optimizer=gw.kv.optimizer("adagrad"), std=0.1)
        per_rank = [] if resizable else [nn.BatchNorm1d(16), nn.Dropout(0.25)]
        self.trunk = nn.Sequential(nn.Linear(14, 16), *per_rank, nn.Tanh())
        self.head = nn.Linear(16, 3)

    def forward(self, features, ids, share):
        rows = torch.cat([self.fixed(ids[:, 0]), self.growing(ids[:, 1])], dim=1)
        rows.register_hook(lambda gradient: gradient * share)  # servers sum the workers' means
        return self.head(self.trunk(torch.cat([features, rows], dim=1)))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--resizable", action="store_true", help="no dropout and no batch statistics")
    args = parser.parse_args()

    gw.init()
    probe = Probe(args.folder / "probe")
    torch.manual_seed(gw.rank())
    model = Model(gw.kv.create("dist_sync"), resizable=args.resizable)
    # With no room to work ahead, a lost feeder always holds batches that are needed soon.
    feed = gw.Feed(Samples(), global_batch_size=GLOBAL_BATCH, shuffle=True, seed=1, prefetch_bytes=1)
    whole = torch.optim.SGD(model.trunk.parameters(), lr=0.05, momentum=0.9)
    whole = gw.DistributedOptimizer(whole, model.trunk, feed=feed)
    sharded = torch.optim.Adam(model.head.parameters(), lr=0.01)
    sharded = gw.DistributedOptimizer(sharded, model.head, feed=feed, shard=True)
    schedule = torch.optim.lr_scheduler.ExponentialLR(whole, 0.99)
    state = gw.State(model=model, whole=whole, sharded=sharded, schedule=schedule, feed=feed, epoch=0, step=0)
    checkpoints = args.folder / "checkpoints"
    state.load(checkpoints)
    model.head.weight.register_hook(lambda _: probe.reach("backward"))

    @gw.elastic
    def train(state):
        if state.step == 0:
            state.save(checkpoints, keep=2)
        while state.epoch < args.epochs:
            for indices, features, ids, labels in feed:
                probe.step = state.step
                probe.reach("forward", indices.tolist())
                whole.zero_grad()
                sharded.zero_grad()
                own, total = feed.last_share
                nn.functional.cross_entropy(model(features, ids, own / total), labels).backward()
                whole.step()
                sharded.step()
                schedule.step()
                state.step += 1
                state.commit()
                probe.reach("between steps")
            state.epoch += 1
            assert state.step == state.epoch * STEPS_PER_EPOCH, (state.epoch, state.step)
            probe.reach("checkpoint")
            state.save(checkpoints, keep=2)

    train(state)
    probe.reach("end")
    tables = {
        "fixed": model.fixed.to_embedding().weight,
        "growing": model.growing.to_embedding(model.growing.ids()).weight,
    }
    final = {**model.state_dict(), **tables, "ids": model.growing.ids(), "random": torch.get_rng_state()}
    save_file({name: tensor.detach() for name, tensor in final.items()}, args.folder / f"final-{gw.rank()}")


if __name__ == "__main__":
    main()
