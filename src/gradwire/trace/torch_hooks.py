"""Times every torch optimizer and DataLoader of this process, whoever has wrapped them."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import dataloader

from gradwire.trace.meter import meter

_is_compiling = torch.compiler.is_compiling


@cache
def install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    # torch has no hook for these. Without them, a job that starves on a DataLoader would seem to compute.
    for owner, name in ((dataloader.DataLoader, "__iter__"), (dataloader._BaseDataLoaderIter, "__next__")):
        setattr(owner, name, _as_data_wait(getattr(owner, name)))


def _before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    # A closure holds the forward and backward passes, so a step that has one counts as compute.
    if not _is_compiling() and not (args[1] if len(args) > 1 else kwargs.get("closure")):
        meter.begin_update()


def _after_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not _is_compiling():
        meter.end_update(optimizer)
        if "fused" not in meter.facts:
            groups = optimizer.param_groups
            meter.facts.update(
                fused=any(group.get("fused") for group in groups),
                gpu=any(parameter.is_cuda for group in groups for parameter in group["params"]),
            )


def _as_data_wait(method: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @wraps(method)
    def call(self: Any) -> Any:
        with meter.span("data"):
            return method(self)

    return call
