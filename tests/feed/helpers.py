"""What the feed's tests share."""

import contextlib
import re
import select
import sys
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

import gradwire as gw
from gradwire.job import Settings
from tests.support.jobs import GRADWIRE, finish, run_command, started
from tests.support.requirements import ROOT

SECRET = "a secret for the tests alone"


def plain(nest):
    """A form that `==` compares exactly: types, dtypes, shapes and values."""
    if isinstance(nest, (torch.Tensor, np.ndarray)):
        return type(nest).__name__, str(nest.dtype), tuple(nest.shape), nest.tolist()
    if isinstance(nest, dict):
        return {key: plain(value) for key, value in nest.items()}
    if isinstance(nest, (list, tuple)):
        return type(nest).__name__, [plain(item) for item in nest]
    return type(nest).__name__, nest


def indices(batches):
    return [index for batch in batches for index in batch.tolist()]


def feeds_of(workers, source, stall_warning_s=60.0, **options):
    """Every worker's feed, in this one process. That is faithful because feeds never confer on a batch."""
    feeds = []
    for rank in range(workers):
        settings = Settings(rank=rank, workers=workers, stall_warning_s=stall_warning_s)
        member = SimpleNamespace(settings=settings, is_newcomer=False)
        runtime = SimpleNamespace(member=member, settings=settings, follow=lambda feed: None)
        with (
            mock.patch("gradwire.collectives.world.current", return_value=runtime),
            mock.patch("gradwire.feed.client.feed.Agreement", return_value=None),
        ):
            feeds.append(gw.Feed(source, **options))
    return feeds


@dataclass
class Served:
    process: object
    address: str


@contextlib.contextmanager
def served(*arguments):
    """`gradwire feed serve`, with the address that it announces first."""
    with started([*GRADWIRE, "feed", "serve", *arguments], cwd=ROOT) as process:
        assert select.select([process.stdout], [], [], 150)[0], "the service did not start"
        announced = re.search(r" at (\S+)$", process.stdout.readline().decode())
        assert announced, finish(process)
        yield Served(process, announced[1])


def protoc(*arguments):
    """In a process of its own: some builds of torch have a libprotobuf that clashes with the compiler's."""
    run_command([sys.executable, "-m", "grpc_tools.protoc", *arguments]).succeeded()
