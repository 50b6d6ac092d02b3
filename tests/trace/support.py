"""Jobs with a chosen bottleneck. Sleeps stand for the work, so that a busy machine changes little."""

import contextlib
import os
import time
from pathlib import Path
from unittest import mock

import torch

import gradwire as gw
from gradwire.collectives import world
from gradwire.report.run import Run
from gradwire.trace import recorder
from gradwire.trace.meter import meter
from gradwire.trace.records import Window
from gradwire.trace.verdict import judge

STEPS = 8


@contextlib.contextmanager
def recording(root, **variables):
    """A run of its own, in a process that may have recorded before."""
    member = world.current().member
    recorder.stop()
    meter.facts.clear()
    with mock.patch.dict(os.environ, GRADWIRE_RUNS_DIR=str(root), **variables):
        recorder.start(member)
    try:
        yield
    finally:
        recorder.stop()
        recorder.start(member)


class Recorded:
    def __init__(self, root):
        self.run = Run.read(Path(root))
        self.total = sum((worker.total for worker in self.run.workers()), Window())
        self.verdict = judge(self.run.workers(), self.run.facts)
        self.step_s = self.total.duration_s / self.total.steps

    def per_step(self, phase):
        return self.total.seconds[phase] / self.total.steps

    def __repr__(self):
        return "\n".join(self.run.summary())


def record(pool, root, job, *args, **kwargs):
    pool.run(_record, root, job, args, kwargs)
    return Recorded(root)


def _record(root, job, args, kwargs):
    with recording(root):
        job(*args, **kwargs)


class SlowData(torch.utils.data.Dataset):
    def __init__(self, sample_s, length):
        self.sample_s, self.length = sample_s, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.sample_s)
        return torch.ones(4)


class SlowSGD(torch.optim.SGD):
    """Takes 80 ms for the whole model, and less for a slice of it."""

    def step(self, closure=None):
        time.sleep(0.08 * sum(p.numel() for group in self.param_groups for p in group["params"]) / 400)


def train(
    compute_s=lambda step: 0.03,
    *,
    batches=None,
    plain=torch.optim.SGD,
    after=lambda: None,
    model=None,
    **options,
):
    model = model or torch.nn.Linear(4, 100, bias=False)
    optimizer = gw.DistributedOptimizer(plain(model.parameters(), lr=0.01), model, **options)
    for step, batch in enumerate([torch.ones(1, 4)] * (STEPS + 1) if batches is None else batches):
        time.sleep(compute_s(step))
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()
        after()
