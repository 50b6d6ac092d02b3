"""The job behind the fixture of an incremental checkpoint, which is never made again:

gradwire run -n 2 -m tests.state.checkpoint.sample_increments tests/state/checkpoint/fixtures/v3-increments
"""

import sys

import torch
from torch import nn

import gradwire as gw


def build():
    store = gw.kv.create("dist_sync")
    store.set_optimizer(gw.kv.optimizer("sgd", learning_rate=1.0, momentum=0.5))
    fixed = gw.kv.Embedding(200, 2, store, std=0.0, reduce="mean")
    bounded = gw.kv.Embedding(None, 2, store, std=0.0, reduce="mean", max_rows=100, admit_after=2)
    return gw.State(tables=nn.ModuleList([fixed, bounded]))


def step(state, *ids):
    sum(table(torch.tensor(ids)).sum() for table in state.tables).backward()


def main(url):
    """At the end, id 2 has lost its row in the bounded table, and 4 has been seen once."""
    state = build()
    step(state, 1, 2, 3)
    step(state, 1, 2)
    state.save(url)
    step(state, 3, 4)
    state.tables[1].delete_rows(torch.tensor([2]))
    state.save(url, incremental=True)


if __name__ == "__main__":
    main(sys.argv[1])
