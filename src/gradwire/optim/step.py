"""Weights a rank's gradients by its share of the samples, so that their mean is the global batch's."""

from typing import Protocol

import torch
from torch import Tensor


class HasShare(Protocol):
    @property
    def last_share(self) -> tuple[int, int] | None: ...


class Weighting:
    """Scales what each backward pass adds to `.grad`, since accumulated batches have different weights."""

    def __init__(self, feed: HasShare) -> None:
        self._feed = feed
        self._before: dict[Tensor, tuple[Tensor, Tensor]] = {}

    def weight(self, size: int) -> float:
        share = self._feed.last_share
        return 1.0 if not share or not share[1] else share[0] * size / share[1]

    def forget_pass(self) -> None:
        self._before.clear()

    def before_accumulation(self, parameter: Tensor, incoming: Tensor, size: int) -> None:
        """Changes nothing, because `torch.autograd.grad` comes here too, and accumulates nothing."""
        if parameter.grad is not None and self.weight(size) != 1:
            self._before[parameter] = (parameter.grad.clone(), incoming)
        else:
            self._before.pop(parameter, None)

    def after_accumulation(self, parameter: Tensor, size: int) -> None:
        weight = self.weight(size)
        if weight == 1 or parameter.grad is None:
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
