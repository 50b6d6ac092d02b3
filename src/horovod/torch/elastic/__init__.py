"""`hvd.elastic`: training that goes on when workers are lost, dropped or added."""

from collections.abc import Callable
from typing import TypeVar

from horovod.common.elastic import ObjectState, State, run_fn
from horovod.torch.elastic.sampler import ElasticSampler
from horovod.torch.elastic.state import TorchState

__all__ = ["ElasticSampler", "ObjectState", "State", "TorchState", "run"]

Result = TypeVar("Result")


def run(func: Callable[..., Result]) -> Callable[..., Result]:
    """Decorates `func(state, ...)`, which every rank calls, and which must go on from where `state` is.

    The state is synced first. When a worker is lost it goes back to the last commit; when hosts change it
    stays. The workers then regroup, the reset callbacks run, and `func` is called again in the same process.
    """
    return run_fn(func, reset=lambda: None)
