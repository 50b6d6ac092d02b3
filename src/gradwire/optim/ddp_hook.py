"""A communication hook that carries DistributedDataParallel's gradients over gradwire's transports."""

import logging
import threading
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from gradwire.collectives import Communicator, Future, operations, world
from gradwire.errors import UsageError
from gradwire.optim.buckets import overlap_pays
from gradwire.runtime import torch_compat
from gradwire.runtime.context import context

logger = logging.getLogger("gradwire")


class _Exchange:
    """The buckets in flight for one of torch's process groups. DDP launches them in one order everywhere."""

    def __init__(self, group: Communicator) -> None:
        self.group = group
        self._lock = threading.Lock()
        self._in_flight: list[tuple[Future[Tensor], torch.futures.Future[Tensor]]] = []

    def launch(self, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        buffer, is_last = bucket.buffer(), bucket.is_last()
        promised: torch.futures.Future[Tensor] = torch.futures.Future(
            devices=None if buffer.is_cpu else [buffer.device]
        )
        operation = operations.allreduce(buffer, "mean", f"DDP's bucket {bucket.index()}", in_place=True)
        operation.overlaps = True
        in_background = not is_last and overlap_pays(self.group, buffer)
        future = self.group.submit(operation, in_background=in_background)
        with self._lock:
            self._in_flight.append((future, promised))
        # Waiting at an earlier bucket could deadlock with another collective, such as batch norm's.
        if is_last:
            self.complete()
        elif torch_compat.is_in_backward():
            # DDP may skip its last bucket. This runs before the callback in which DDP waits, which a
            # `BackwardPass` would not if both come from inside a reentrant checkpoint.
            torch_compat.after_backward(self.complete)
        return promised

    def complete(self) -> None:
        with self._lock:
            in_flight, self._in_flight = self._in_flight, []
        for future, promised in in_flight:
            promised.set_result(future.wait())


class _Exchanges(weakref.WeakKeyDictionary[world.World, dict[tuple[int, ...], _Exchange | None]]):
    """By world, and then by the ranks of torch's group. None where gradwire cannot reach those ranks."""


def ddp_hook(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Use as `model.register_comm_hook(None, gw.ddp_hook)`, on every rank. It averages, as DDP does.

    `state` is the `process_group` that DDP was given, or None for the default one. Where torch's ranks are
    not a job that gradwire recognises, as after `mp.spawn`, this warns once and leaves the work to torch.
    """
    if state is not None and not isinstance(state, dist.ProcessGroup):
        raise UsageError(f"the state of gw.ddp_hook is None or DDP's process group, not {state!r:.80}")
    with torch.cuda.device_of(bucket.buffer()):  # starting gradwire selects a GPU, and DDP has chosen its own
        current = world.current()
    exchanges = context.part(_Exchanges).setdefault(current, {})
    group: Any = dist.group.WORLD if state is None else state
    ranks = tuple(dist.get_process_group_ranks(group))
    if ranks not in exchanges or not ((known := exchanges[ranks]) is None or current.holds(known.group)):
        exchanges[ranks] = _connect(current, group, bucket.buffer().device)
    exchange = exchanges[ranks]
    return allreduce_hook(group, bucket) if exchange is None else exchange.launch(bucket)


def _connect(current: world.World, group: dist.ProcessGroup, device: torch.device) -> _Exchange | None:
    settings = current.settings
    # Counting sizes is enough where they differ, and then every rank decides alike without asking.
    agrees = settings.workers == dist.get_world_size()
    if agrees:
        flag = torch.tensor([int(settings.rank == dist.get_rank())], device=device)
        dist.all_reduce(flag, dist.ReduceOp.MIN, group=group)
        agrees = bool(flag)
    if agrees:
        return _Exchange(current.new_group(dist.get_process_group_ranks(group), "ddp"))
    logger.warning(
        "gradwire: gw.ddp_hook leaves the gradients to torch, because torch's rank %d of %d is gradwire's %d "
        "of %d. Start the job with torchrun, or set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT.",
        dist.get_rank(),
        dist.get_world_size(),
        settings.rank,
        settings.workers,
    )
    return None
