"""Two functions of `torch.distributed` shut out every group that is written in Python, so they are wrapped.

That happens when the first gradwire group is made. Calls on other groups reach torch's function unchanged.
"""

from collections.abc import Callable
from datetime import timedelta
from functools import cache, wraps
from typing import Any

import torch.distributed as dist

from gradwire.runtime import torch_compat


@cache
def install(ours: type) -> None:
    for wrap in (_monitored_barrier, _batch_isend_irecv):
        name = wrap.__name__.removeprefix("_")
        original = getattr(dist, name)
        wrapper = wraps(original)(wrap(original, ours))
        for module in (dist, dist.distributed_c10d):
            setattr(module, name, wrapper)


def _monitored_barrier(original: Callable[..., None], ours: type) -> Callable[..., None]:
    """Before 2.14, torch refuses every backend that is not called Gloo."""

    def call(
        group: Any = None, timeout: timedelta | float | None = None, wait_all_ranks: bool = False
    ) -> None:
        chosen: Any = dist.group.WORLD if group is None else group
        if not isinstance(chosen, ours):
            original(group, timeout, wait_all_ranks)
            return
        limit = timedelta(seconds=timeout) if isinstance(timeout, (int, float)) else timeout
        chosen.monitored_barrier(limit, wait_all_ranks)  # type: ignore[attr-defined]

    return call


def _batch_isend_irecv(original: Callable[..., list[Any]], ours: type) -> Callable[..., list[Any]]:
    """Before 2.14, torch would start NCCL's transfers one by one, and they can wait for each other for ever.

    From then on it asks the group for a native backend, and ours have none for the CPU.
    """

    def call(p2p_op_list: list[Any]) -> list[Any]:
        groups = [op.group if isinstance(op, dist.P2POp) else None for op in p2p_op_list]
        if not (groups and isinstance(groups[0], ours) and all(group is groups[0] for group in groups)):
            return original(p2p_op_list)
        if not (tensor := p2p_op_list[0].tensor).is_cuda:
            return list(map(_start, p2p_op_list))
        with torch_compat.coalescing(groups[0], tensor.device, async_ops=True) as batch:
            for op in p2p_op_list:
                _start(op)
        return list(batch.works)

    return call


def _start(op: Any) -> Any:
    peer = {"group_dst" if op.op is dist.isend else "group_src": op.group_peer}
    return op.op(op.tensor, group=op.group, tag=op.tag, **peer)
