"""How far an optimizer has come toward its next step, and what each backward pass counts for."""

import weakref
from typing import Protocol

import torch
from torch import Tensor

from gradwire.collectives import world
from gradwire.optim.backward import BackwardPass


class HasShare(Protocol):
    @property
    def last_share(self) -> tuple[int, int] | None: ...


class Step:
    """One for each optimizer, for as long as that lives. Nothing here communicates."""

    def __init__(self, feed: HasShare | None) -> None:
        self.feed = feed
        self.count = 0  # the steps that this rank has taken itself
        self.may_be_uneven = False  # ranks may differ in `count`, and so in their schedulers
        self.is_accumulating = False  # inside `no_sync`
        self.backward: weakref.ref[BackwardPass] | None = None  # the pass whose gradients are being reduced
        self.is_pending = False  # backward has left gradients that no step has used
        self.has_local = self.has_reduced = False  # of which kinds those are
        # A rank whose `.grad` went through the script's clipping, when others ran no backward at all.
        self.donor: int | None = None
        self._before: dict[Tensor, tuple[Tensor, Tensor]] = {}

    @property
    def weight(self) -> float:
        """What this rank's gradients count for, so that the mean over the ranks is the global batch's."""
        share = None if self.feed is None else self.feed.last_share
        return 1.0 if not share or not share[1] else share[0] * world.size() / share[1]

    @property
    def has_failed_pass(self) -> bool:
        return self.backward is not None and ((current := self.backward()) is None or not current.is_running)

    def before_accumulation(self, parameter: Tensor, incoming: Tensor) -> None:
        """Changes nothing, because `torch.autograd.grad` comes here too, and accumulates nothing."""
        if parameter.grad is not None and self.weight != 1:
            self._before[parameter] = (parameter.grad.clone(), incoming)
        else:
            self._before.pop(parameter, None)

    def after_accumulation(self, parameter: Tensor) -> None:
        """Weights only what this pass added to `.grad`, since accumulated batches have different weights."""
        if (weight := self.weight) == 1 or parameter.grad is None:
            return
        earlier, incoming = self._before.pop(parameter, (None, parameter.grad))
        with torch.no_grad():
            if weight == 0:
                parameter.grad = earlier  # the mean loss of no samples is NaN, and its gradient may be too
            elif earlier is None:
                parameter.grad = incoming * weight
            elif earlier.is_sparse and not incoming.is_sparse:
                parameter.grad = incoming * weight + earlier
            else:
                parameter.grad = earlier.add_(incoming, alpha=weight)

    def spend_gradients(self) -> None:
        """After a step or `zero_grad`: whatever `.grad` holds at the next step has yet to be reduced."""
        self.has_reduced, self.is_pending, self.donor = False, False, None

    def reset(self) -> None:
        """For a new generation."""
        self.count, self.may_be_uneven, self.backward, self.has_local = 0, False, None, False
        self._before.clear()
        self.spend_gradients()
