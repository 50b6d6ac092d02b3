"""Brings GradScaler and torch's `clip_grad_norm_` to the optimizer. Both look only at `.grad`.

Neither offers a hook, so a function inside each is wrapped, once. They do as before for other optimizers.
"""

import weakref
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor

from gradwire.collectives import eager
from gradwire.optim.update import Updater, updater_of
from gradwire.runtime import torch_compat
from gradwire.runtime.context import context


class _Hooks:
    def __init__(self) -> None:
        self.sees_unscaling = self.sees_clipping = False
        self.beyond_grad: weakref.WeakSet[Updater] = weakref.WeakSet()  # with gradients elsewhere


def watch_torch(updater: Updater) -> None:
    hooks = context.part(_Hooks)
    if not hooks.sees_unscaling:
        hooks.sees_unscaling = True
        torch_compat.around_unscaling(_unscale)
    if updater.slices is not None or updater.tables.all:
        hooks.beyond_grad.add(updater)
        if not hooks.sees_clipping:
            hooks.sees_clipping = True
            torch_compat.before_clipping(_check_clipping)


def _unscale(
    scaler: Any, optimizer: object, inverse_scale: Tensor, found_inf: Tensor, unscale: Callable[[], Any]
) -> Any:
    if (updater := updater_of(optimizer)) is None:
        return unscale()
    return updater.unscale(scaler, inverse_scale, found_inf, unscale)


@eager
def _check_clipping(parameters: Collection[Tensor]) -> None:
    for updater in context.part(_Hooks).beyond_grad:
        updater.check_torch_clipping(set(map(id, parameters)))
