"""`gw.init_process_group`."""

from datetime import timedelta

import torch.distributed as dist

from gradwire.backend.group import ProcessGroup
from gradwire.collectives import world
from gradwire.collectives.store import CoordinatorStore
from gradwire.errors import PeerError, UsageError
from gradwire.runtime.context import context


class _Stores(list[CoordinatorStore]):
    """Kept for good, since torch may use a store for as long as anything refers to one of its groups."""


def init_process_group(*, timeout: timedelta | None = None) -> None:
    """`gw.init()`, and then makes gradwire torch's default process group. May be repeated.

    Every worker calls it, in place of `torch.distributed.init_process_group`, whose `timeout` this is.
    """
    current = world.current()
    member, settings = current.member, current.settings
    if (default := dist.group.WORLD) is not None:
        if not isinstance(default, ProcessGroup):
            raise UsageError(
                f"{settings.label}: torch's default process group already runs on {dist.get_backend()}. Call "
                "gw.init_process_group() in place of torch's, and before any library starts one"
            )
        if default.is_current:
            return
        dist.destroy_process_group()

    def check() -> None:
        if disruption := member.disruption:
            raise PeerError(disruption)

    timeout = timeout or dist.default_pg_timeout
    prefix = f"torch/{current.init_count}/{current.next_serial('default process group')}/"
    store = CoordinatorStore(member, prefix, check, timeout)
    context.part(_Stores).append(store)
    dist.init_process_group(
        world.BACKEND_NAME, timeout=timeout, world_size=settings.workers, rank=settings.rank, store=store
    )
