"""Times every torch optimizer and DataLoader of this process, whoever has wrapped them."""

from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

from gradwire.runtime.torch_compat import LoaderIterator
from gradwire.trace.meter import meter, timed

_is_compiling = torch.compiler.is_compiling


class TorchHooks:
    """Once installed they stay, since a process records until it exits."""

    def __init__(self) -> None:
        self._is_installed = False

    def install(self) -> None:
        if self._is_installed:
            return
        self._is_installed = True
        register_optimizer_step_pre_hook(_before_step)
        register_optimizer_step_post_hook(_after_step)
        # Untimed, a job that starves on a DataLoader would seem to compute, and torch has no hook for it.
        # `__next__` does open a `record_function` range, but only C++ can subscribe to those. From Python
        # that takes the profiler, which slows every operator, gives its events only once stopped, and is
        # stopped by the script's own. `__iter__`, which starts the loader's processes, opens no range.
        for owner, name in ((DataLoader, "__iter__"), (LoaderIterator, "__next__")):
            setattr(owner, name, timed("data")(getattr(owner, name)))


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
                gloo=dist.is_initialized() and dist.get_backend() != "gradwire",
            )
