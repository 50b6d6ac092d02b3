"""Distributed training for PyTorch. `docs/api.md` lists the public names.

Names load at first use, so that the launcher and the servers can import this package without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gradwire._version import __version__ as __version__
from gradwire.errors import DeadlineError as DeadlineError
from gradwire.errors import Error as Error
from gradwire.errors import MismatchError as MismatchError
from gradwire.errors import PeerError as PeerError
from gradwire.errors import UsageError as UsageError

_SUBPACKAGES = ("export", "feed", "kv", "sagemaker", "storage")
_NAMES_BY_MODULE = {
    "collectives.runtime": "init shutdown rank size local_rank local_size device new_group",
    "collectives.group": "Group",
    "collectives.future": "Future",
    "collectives.api": "allreduce allreduce_ allgather broadcast broadcast_ alltoall reducescatter barrier",
    "collectives.async_api": (
        "allreduce_async allreduce_async_ allgather_async broadcast_async broadcast_async_ "
        "alltoall_async reducescatter_async barrier_async"
    ),
    "collectives.objects": "allgather_object allgather_object_async broadcast_object broadcast_object_async",
    "feed.feed": "Feed",
    "training.optimizer": "DistributedOptimizer",
    "training.batch_norm": "SyncBatchNorm",
    "training.ddp": "ddp_hook",
    "training.sampler": "Sampler",
    "training.state": "State",
    "launch.function": "run",
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f"gradwire.{name}")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'gradwire' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"gradwire.{_MODULE_BY_NAME[name]}"), name)
    return value


if TYPE_CHECKING:
    pass
