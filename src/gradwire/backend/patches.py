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
    """torch would start the transfers one by one, and NCCL's can then wait for each other for ever."""

    def call(p2p_op_list: list[Any]) -> list[Any]:
        first = p2p_op_list[0] if p2p_op_list else None
        if not (isinstance(first, dist.P2POp) and isinstance(first.group, ours) and first.tensor.is_cuda):
            return original(p2p_op_list)
        with torch_compat.coalescing(first.group, first.tensor.device, async_ops=True) as batch:
            original(p2p_op_list)
        return list(batch.works)

    return call
