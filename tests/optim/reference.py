"""Runs one training recipe twice: distributed, and in plain PyTorch on the whole batch."""

import contextlib
import copy

import torch
from torch import nn, optim
from torch.testing import assert_close

import gradwire as gw
from tests.support.pool import shared_pool


def run(check, workers=3):
    return shared_pool(workers).run(check)


def mlp():
    return nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 5), nn.Tanh(), nn.Linear(5, 1))


def large_mlp():
    """Has tensors on both sides of the size at which gradients are packed, in two buckets."""
    return nn.Sequential(nn.Linear(6, 400), nn.Tanh(), nn.Linear(400, 401), nn.Tanh(), nn.Linear(401, 1))


def adam(parameters):
    return torch.optim.Adam(parameters, lr=0.01, weight_decay=0.1)


def batch(step, samples=12):
    generator = torch.Generator().manual_seed(step)
    return torch.randn(samples, 6, generator=generator, dtype=torch.float64)


def loss_of(model, x):
    return (model(x) - x[:, :1].sin()).square().mean()


class Plain:
    """Gives a torch optimizer the wrapper's extra methods, as one process would write them."""

    def __init__(self, optimizer):
        optimizer.no_sync = optimizer.join = contextlib.nullcontext
        optimizer.consolidate = lambda: None
        optimizer.clip_grad_norm_ = lambda *args: nn.utils.clip_grad_norm_(
            [parameter for group in optimizer.param_groups for parameter in group["params"]], *args
        )


def simple_step(model, optimizer, x):
    optimizer.zero_grad()
    loss_of(model, x).backward()
    optimizer.step()


def both(make_model=mlp, make_optimizer=adam, **options):
    """(model, optimizer) for the job and for the reference. Ranks start from different weights."""
    options.setdefault("overlap", True)  # the harder case, which a busy host would not choose
    torch.manual_seed(gw.rank())
    model = make_model().double()
    torch.manual_seed(0)
    alone = make_model().double()
    plain = make_optimizer(alone.parameters())
    Plain(plain)
    return (model, gw.DistributedOptimizer(make_optimizer(model.parameters()), model, **options)), (
        alone,
        plain,
    )


def assert_matches(model, alone, tolerance=1e-9):
    """Equal to the reference within the tolerance, and to the other ranks in every bit."""
    assert_close(model.state_dict(), alone.state_dict(), rtol=tolerance, atol=tolerance)
    for theirs in gw.allgather_object(copy.deepcopy(dict(model.named_parameters()))):
        assert_close(theirs, dict(model.named_parameters()), rtol=0, atol=0)


def share(x):
    return x.tensor_split(gw.size())[gw.rank()]


def compare(step=simple_step, make_model=mlp, make_optimizer=adam, steps=4, tolerance=1e-9, **options):
    job, reference = both(make_model, make_optimizer, **options)
    for number in range(steps):
        step(*job, share(batch(number)))
        step(*reference, batch(number))
    assert_matches(job[0], reference[0], tolerance)
    return job, reference


def normalised():
    return nn.Sequential(
        nn.Linear(6, 4), nn.Unflatten(1, (2, 2)), nn.BatchNorm1d(2), nn.Flatten(), nn.Linear(4, 1)
    )


def sgd(parameters):
    return optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01)


def both_normalised(**options):
    converted = iter([gw.SyncBatchNorm.convert_sync_batchnorm, lambda model: model])
    return both(lambda: next(converted)(normalised()), sgd, **options)
