"""Takes torch's DDP through the recoveries of an elastic function.

A loss can leave DDP's reducer at any point of a pass, and a new worker's has made no pass at all. So every
worker gets a new one. Its buckets are those of the commit: where a gradient lies in its bucket decides in
which order a ring adds it up, and DDP rearranges them after its first pass.
"""

import inspect
import weakref
from collections.abc import Iterator, Sequence
from functools import cache, wraps
from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from gradwire.runtime import torch_compat
from gradwire.runtime.context import context
from gradwire.runtime.participant import Participant


class _Wrappers(weakref.WeakKeyDictionary[DistributedDataParallel, torch_compat.ReducerMaker]):
    """The DDPs on gradwire's groups, oldest first."""


@cache
def watch_constructor(ours: type) -> None:
    """A script may keep only the bare model in its State, and a new worker has nobody to compare it with."""
    construct = DistributedDataParallel.__init__

    @wraps(construct)
    def construct_and_note(self: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        if context.world is not None and context.world.is_newcomer:  # it gets its weights in gw.elastic
            call = inspect.signature(construct).bind(self, *args, **kwargs)
            call.arguments["init_sync"] = False
            args, kwargs = call.args[1:], call.kwargs
        construct(self, *args, **kwargs)
        if isinstance(self.process_group, ours) and hasattr(self, "reducer"):
            context.part(_Wrappers)[self] = torch_compat.ReducerMaker(self)

    DistributedDataParallel.__init__ = construct_and_note  # type: ignore[method-assign]


def wrappers_of(parameters: set[Tensor]) -> list["DDPParticipant"]:
    """For the newest DDP around each of these. An older one may be garbage that one rank has yet to free."""
    found, taken = [], set[Tensor]()
    for wrapper, maker in reversed(list(context.part(_Wrappers).items())):
        if not parameters.isdisjoint(maker.parameters) and taken.isdisjoint(maker.parameters):
            taken.update(maker.parameters)
            found.append(DDPParticipant(wrapper, maker))
    return found


class DDPParticipant(Participant):
    """Lasts for one call of an elastic function."""

    def __init__(self, wrapper: DistributedDataParallel, maker: torch_compat.ReducerMaker) -> None:
        self._wrapper, self._maker = wrapper, maker
        self._buckets: list[list[int]] | None = None  # until they are rebuilt

    @property
    def hook_states(self) -> list[Any]:
        return torch_compat.comm_hook_states(self._wrapper)

    def settle(self) -> None:
        self._buckets = self._buckets or torch_compat.rebuild_buckets(self._wrapper)

    def progress(self) -> list[Any]:
        """After a pass under `no_sync` or `no_grad`, the next leaves each rank's buffers as they are."""
        return [self._buckets, self._wrapper.require_forward_param_sync]

    def common_tensors(self) -> Iterator[Tensor]:
        wrapper: Any = self._wrapper
        for name, parameter in wrapper.module.named_parameters() if wrapper.process_group.is_default else ():
            if name not in wrapper.parameters_to_ignore:
                yield parameter

    def forget_step(self) -> None:
        self.load_progress([None, True], ())

    def load_progress(self, progress: Any, everyones: Sequence[Any]) -> None:
        self._buckets, self._wrapper.require_forward_param_sync = progress
        self._maker.renew(self._wrapper, self._buckets)
