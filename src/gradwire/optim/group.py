"""The ranks that train one optimizer together."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from gradwire.collectives import Communicator, Match, Operation, Transport, world
from gradwire.collectives.group import Group


class OptimizerGroup:
    """Names an optimizer's operations, so that they pair with no other's, nor with the script's."""

    def __init__(self, group: Group | Iterable[int] | None) -> None:
        # The whole job is looked up at each use, because a later `init` replaces it.
        self._subgroup = None if group is None else world.resolve(group)
        self.communicator.position()
        self.number = world.current().next_serial(f"optimizer of {self._subgroup}")
        self.name = f"optimizer {self.number}"
        self.is_whole_job, self.is_joining = group is None, False

    def __str__(self) -> str:
        return f"worker {world.rank()}, {self.name}"

    @property
    def communicator(self) -> Communicator:
        return world.resolve(self._subgroup)

    @property
    def size(self) -> int:
        return world.resolve(self._subgroup).size

    def operation(
        self,
        kind: str,
        run: Callable[[Transport, Match], Any],
        details: Mapping[str, Any] | None = None,
        suffix: str = "",
        note: Any = None,
        device: torch.device | None = None,
    ) -> Operation:
        signature = {"kind": kind, "optimizer": self.number, **(details or {})}
        return Operation(
            self.name + suffix, signature, run, note=note, device=device, joinable=self.is_joining
        )
