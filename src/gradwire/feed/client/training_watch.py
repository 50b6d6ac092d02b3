"""Warns of two ways to train on a feed's shares that give a wrong model and no error."""

import logging
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from gradwire.feed.client.weights import ShareLog
from gradwire.runtime.context import context
from gradwire.trace.meter import meter

# A script may average its weights only now and then.
_PATIENCE_STEPS = 100

_log = logging.getLogger("gradwire.feed")


class TrainingWatch:
    """Hears of each step of a torch optimizer, from the feed's first training batch on.

    Scripts combine gradients in many ways, but all of them move about as many bytes as the gradients have.
    What goes through `torch.distributed` is not counted, so a script that uses it is taken at its word.
    """

    def __init__(self, log: ShareLog) -> None:
        self._log = log
        self._doubts_padding = self._doubts_gradients = True
        self._lone_steps = 0
        self._moved_bytes = meter.moved_bytes
        context.part(_Watches).add(self)

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        log = self._log
        if self._doubts_padding and not log.is_heeded and log.recent[-1].is_padded:
            self._doubts_padding = False
            _log.warning(
                "%s has trained on the sample that pads an empty share, and nothing gave it a weight of "
                "zero. Pass feed= to gw.DistributedOptimizer, use gradwire.integrations, or weight the loss "
                "by feed.last_share",
                log.worker.label,
            )
        if not self._doubts_gradients:
            return
        moved_bytes, self._moved_bytes = meter.moved_bytes - self._moved_bytes, meter.moved_bytes
        uses_torchs = torch.distributed.is_available() and torch.distributed.is_initialized()
        if log.followers or uses_torchs or 2 * moved_bytes >= _gradient_bytes(optimizer):
            self._doubts_gradients = False
            return
        self._lone_steps += 1
        if self._lone_steps == _PATIENCE_STEPS:
            self.after_loop()

    def after_loop(self) -> None:
        if self._doubts_gradients and self._lone_steps:
            self._doubts_gradients = False
            _log.warning(
                "%s shares a feed with other workers, but nothing has combined their gradients in %d steps, "
                "so each trains its own model on a part of the data. Wrap the optimizer: "
                "gw.DistributedOptimizer(optimizer, model, feed=feed)",
                self._log.worker.label,
                self._lone_steps,
            )


class _Watches:
    """One hook serves all, and stays: torch's hooks cannot be removed while a step runs them."""

    def __init__(self) -> None:
        self._watches: weakref.WeakSet[TrainingWatch] = weakref.WeakSet()
        self._is_hooked = False

    def add(self, watch: TrainingWatch) -> None:
        self._watches.add(watch)
        if not self._is_hooked:
            self._is_hooked = True
            register_optimizer_step_post_hook(self._after_step)

    def _after_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            for watch in list(self._watches):
                watch.after_step(optimizer)


def _gradient_bytes(optimizer: torch.optim.Optimizer) -> int:
    gradients = (parameter.grad for group in optimizer.param_groups for parameter in group["params"])
    return sum(each.nbytes for each in gradients if each is not None and each.layout == torch.strided)
