"""`gw.init_process_group`, and what a recovery does to the groups that torch knows."""

from datetime import timedelta

import torch.distributed as dist

from gradwire.backend.group import ProcessGroup
from gradwire.collectives import world
from gradwire.collectives.store import CoordinatorStore
from gradwire.errors import PeerError, UsageError
from gradwire.runtime import torch_compat
from gradwire.runtime.context import context
from gradwire.runtime.participant import Participant


class _Stores(list[CoordinatorStore]):
    """Kept for good, since torch may use a store for as long as anything refers to one of its groups."""


def init_process_group(*, timeout: timedelta | None = None) -> None:
    """`gw.init()`, and then makes gradwire torch's default process group. May be repeated.

    Every worker calls it, in place of `torch.distributed.init_process_group`, whose `timeout` this is.
    """
    rank, current = world.rank(), world.current()  # a spare waits here for its rank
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
        if member.is_newcomer:
            raise UsageError(
                f"{settings.label} joined a running job, and the others wait for it inside gw.elastic. Only "
                "gradwire's process groups can be made before that point: make any other inside the function"
            )

    timeout = timeout or dist.default_pg_timeout
    prefix = f"torch/{current.init_count}/{current.next_serial('default process group')}/"
    store = CoordinatorStore(member, prefix, check, timeout)
    context.part(_Stores).append(store)
    dist.init_process_group(
        world.BACKEND_NAME, timeout=timeout, world_size=settings.workers, rank=rank, store=store
    )


class TorchGroups(Participant):
    """Made on entering an elastic function. The groups that a call makes end with it, as gradwire's own do.

    torch names groups by counting them, so a survivor must also count on from where a new worker does.
    """

    def __init__(self) -> None:
        self._at_entry = torch_compat.KnownGroups()

    def forget_step(self) -> None:
        if isinstance(dist.group.WORLD, ProcessGroup):
            self._at_entry.destroy_newer()
