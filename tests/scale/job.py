"""A job with all three roles, whose last worker waits to lose its host. Worker 0 saves the final weights."""

import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import gradwire as gw

ROWS, DIM, BATCH, STEPS, LOSS_AT_STEP, RATE = 40_000, 8, 96, 12, 5, 0.05


def samples():
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(300, (BATCH * STEPS, 3), generator=generator) * 131
    return TensorDataset(ids, torch.randn(len(ids), 4, generator=generator))


def first_rows():
    return torch.randn(ROWS, DIM, generator=torch.Generator().manual_seed(1))


def dense_layers():
    """Two buckets, both too large for the ranks' own links."""
    torch.manual_seed(0)
    layers = nn.Linear(3 * DIM, 600), nn.Tanh(), nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 4)
    return nn.Sequential(nn.Flatten(), *layers)


def dense_optimizer(dense):
    return torch.optim.SGD(dense.parameters(), lr=RATE, momentum=0.9)


def in_one_process():
    table, dense = nn.Embedding.from_pretrained(first_rows(), freeze=False), dense_layers()
    optimizers = dense_optimizer(dense), torch.optim.SGD(table.parameters(), lr=RATE)
    for ids, targets in torch.utils.data.DataLoader(samples(), BATCH):
        nn.functional.mse_loss(dense(table(ids)), targets).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return dense.state_dict() | table.state_dict()


def main(folder):
    gw.init()
    sgd = gw.kv.optimizer("sgd", learning_rate=RATE)
    table, dense = (
        gw.kv.Embedding.from_pretrained(first_rows(), freeze=False, optimizer=sgd, reduce="mean"),
        dense_layers(),
    )
    model, feed = nn.Sequential(table, dense), gw.Feed(samples(), global_batch_size=BATCH)
    optimizer = gw.DistributedOptimizer(
        dense_optimizer(dense), model, feed=feed, shard=sys.argv[2] == "sharded"
    )
    state = gw.State(model=model, optimizer=optimizer, feed=feed, step=0, starts=[])

    @gw.elastic
    def train(state):
        state.starts = [*state.starts, (state.step, gw.size())]
        for ids, targets in feed if state.step < STEPS else ():
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(ids), targets)
            if state.step == LOSS_AT_STEP and gw.rank() == gw.size() - 1 and not (folder / "due").exists():
                (folder / "due").touch()
                time.sleep(600)
            loss.backward()
            optimizer.step()
            state.step += 1
            state.commit()

    train(state)
    table.store.barrier()
    if gw.rank() == 0:
        torch.save(
            (dense.state_dict() | table.to_embedding().state_dict(), state.starts), folder / "result.pt"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
