import os
import random

import numpy as np
import torch
from torch import nn

import gradwire as gw
from gradwire.runtime.context import context
from gradwire.state.checkpoint import folder


def seed(number):
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def marked(step):
    """A State whose every file shows which step it is from."""
    model = nn.Linear(2, 2)
    nn.init.constant_(model.weight, step)
    return gw.State(model=model, extra=torch.full((3,), float(step)), step=step)


def save_steps(place, steps, **options):
    for step in steps:
        marked(step).save(place, **options)


def loaded_step(url):
    """The step that a fresh State resumes from, after checking that all parts agree on it."""
    state = marked(-1)
    if not state.load(url):
        return None
    assert state.model.weight.unique().tolist() == state.extra.unique().tolist() == [state.step]
    return state.step


def become_another_job():
    """Forget which checkpoints this process has seen."""
    context.part(folder._LatestSeen).clear()


def folders(place):
    """The URLs of the checkpoints that have a manifest, oldest first."""
    return [os.path.dirname(url) for url in gw.storage.list(place) if url.endswith("/manifest.json")]


def flip_a_bit(url):
    with gw.storage.open(url, "rb") as file:
        content = bytearray(file.read())
    content[-3] ^= 1
    with gw.storage.open(url, "wb") as file:
        file.write(content)
