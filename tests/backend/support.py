"""One pool of three workers for all of the backend's tests, and the groups that they compare."""

import functools
from contextlib import contextmanager

import torch
import torch.distributed as dist

import gradwire as gw
from tests.support.pool import shared_pool

SIZE = 3


def pool():
    return shared_pool(SIZE, env={"GLOO_SOCKET_IFNAME": "lo"})


@contextmanager
def default_group():
    gw.init_process_group()
    try:
        yield
    finally:
        dist.destroy_process_group()


def on_workers(test):
    """Runs the test's body on every worker, with gradwire as torch's default group."""

    @functools.wraps(test)
    def run(**arguments):
        pool().run(_run, test.__module__, test.__name__, arguments)

    return run


def _run(module, name, arguments):
    with default_group():
        getattr(__import__(module, fromlist=[name]), name).__wrapped__(**arguments)


def gloo(ranks=None):
    return dist.new_group(ranks, backend="gloo")


def drawn(seed, shape, dtype=torch.float32):
    """Small whole numbers, so that sums are exact in any order and results must be equal to the bit."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randint(-4, 5, shape, generator=generator)
    if dtype.is_complex:
        return torch.complex(values.float(), torch.randint(-4, 5, shape, generator=generator).float())
    return values > 0 if dtype is torch.bool else values.to(dtype)
