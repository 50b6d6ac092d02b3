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

if TYPE_CHECKING:
    from gradwire import export as export
    from gradwire import feed as feed
    from gradwire import kv as kv
    from gradwire import sagemaker as sagemaker
    from gradwire import storage as storage
    from gradwire.backend.default_group import init_process_group as init_process_group
    from gradwire.collectives.api import allgather as allgather
    from gradwire.collectives.api import allgather_async as allgather_async
    from gradwire.collectives.api import allreduce as allreduce
    from gradwire.collectives.api import allreduce_ as allreduce_
    from gradwire.collectives.api import allreduce_async as allreduce_async
    from gradwire.collectives.api import allreduce_async_ as allreduce_async_
    from gradwire.collectives.api import alltoall as alltoall
    from gradwire.collectives.api import alltoall_async as alltoall_async
    from gradwire.collectives.api import barrier as barrier
    from gradwire.collectives.api import barrier_async as barrier_async
    from gradwire.collectives.api import broadcast as broadcast
    from gradwire.collectives.api import broadcast_ as broadcast_
    from gradwire.collectives.api import broadcast_async as broadcast_async
    from gradwire.collectives.api import broadcast_async_ as broadcast_async_
    from gradwire.collectives.api import reducescatter as reducescatter
    from gradwire.collectives.api import reducescatter_async as reducescatter_async
    from gradwire.collectives.future import Future as Future
    from gradwire.collectives.group import Group as Group
    from gradwire.collectives.log import log as log
    from gradwire.collectives.objects import allgather_object as allgather_object
    from gradwire.collectives.objects import allgather_object_async as allgather_object_async
    from gradwire.collectives.objects import broadcast_object as broadcast_object
    from gradwire.collectives.objects import broadcast_object_async as broadcast_object_async
    from gradwire.collectives.world import device as device
    from gradwire.collectives.world import init as init
    from gradwire.collectives.world import local_rank as local_rank
    from gradwire.collectives.world import local_size as local_size
    from gradwire.collectives.world import new_group as new_group
    from gradwire.collectives.world import rank as rank
    from gradwire.collectives.world import shutdown as shutdown
    from gradwire.collectives.world import size as size
    from gradwire.feed.client.feed import Feed as Feed
    from gradwire.feed.client.sampler import Sampler as Sampler
    from gradwire.launch.function import run as run
    from gradwire.optim.batch_norm import SyncBatchNorm as SyncBatchNorm
    from gradwire.optim.ddp_hook import ddp_hook as ddp_hook
    from gradwire.optim.optimizer import DistributedOptimizer as DistributedOptimizer
    from gradwire.state.elastic.loop import elastic as elastic
    from gradwire.state.frozen import skip_frozen as skip_frozen
    from gradwire.state.state import State as State

_SUBPACKAGES = ("export", "feed", "kv", "sagemaker", "storage")
_NAMES_BY_MODULE = {
    "collectives.world": "init shutdown rank size local_rank local_size device new_group",
    "backend.default_group": "init_process_group",
    "collectives.group": "Group",
    "collectives.future": "Future",
    "collectives.api": (
        "allreduce allreduce_ allgather broadcast broadcast_ alltoall reducescatter barrier "
        "allreduce_async allreduce_async_ allgather_async broadcast_async broadcast_async_ "
        "alltoall_async reducescatter_async barrier_async"
    ),
    "collectives.objects": "allgather_object allgather_object_async broadcast_object broadcast_object_async",
    "feed.client.feed": "Feed",
    "optim.optimizer": "DistributedOptimizer",
    "optim.batch_norm": "SyncBatchNorm",
    "optim.ddp_hook": "ddp_hook",
    "collectives.log": "log",
    "state.elastic.loop": "elastic",
    "feed.client.sampler": "Sampler",
    "state.state": "State",
    "state.frozen": "skip_frozen",
    "launch.function": "run",
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f"gradwire.{name}")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'gradwire' has no attribute {name!r}")
    import_module("gradwire.job.system").require_linux()  # elsewhere, the next import may not even work
    value = globals()[name] = getattr(import_module(f"gradwire.{_MODULE_BY_NAME[name]}"), name)
    return value


def __dir__() -> list[str]:
    errors = ("DeadlineError", "Error", "MismatchError", "PeerError", "UsageError")
    return sorted(("__version__", *errors, *_SUBPACKAGES, *_MODULE_BY_NAME))
