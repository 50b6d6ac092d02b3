"""Lets tables hear of what torch tells only to parameters, or to nobody.

A table must have no parameter, since one would change `model.parameters()` and with it every saved optimizer
state. A module does not know its parents either, and torch has no hook for `requires_grad_`, `zero_grad` or
a loss scale. So the first table of a process extends those methods, for good.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import wraps
from typing import Any, Protocol

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.utils.weak import WeakIdKeyDictionary


class HeardByTable(Protocol):
    def set_learning(self, learns: bool) -> None: ...

    def zero_grad(self, set_to_none: bool) -> None: ...


class TorchHooks:
    def __init__(self) -> None:
        self._tables: weakref.WeakKeyDictionary[nn.Module, HeardByTable] = weakref.WeakKeyDictionary()
        self._scalers: weakref.WeakSet[GradScaler] = weakref.WeakSet()
        self._set_by_module = WeakIdKeyDictionary()  # what `requires_grad_` last gave each parameter
        self._is_installed = False

    def add(self, layer: nn.Module, table: HeardByTable) -> None:
        self._tables[layer] = table
        if not self._is_installed:
            self._is_installed = True
            _extend(nn.Module, "requires_grad_", self._requires_grad)
            _extend(nn.Module, "zero_grad", self._zero_grad)
            _extend(GradScaler, "scale", self._scale)

    @property
    def is_scaling(self) -> bool:
        """Whether a GradScaler that still exists has scaled a loss."""
        return bool(self._scalers)

    def any_frozen_by_hand(self, parameters: Iterable[Tensor]) -> bool:
        """As in a loop over `model.parameters()`, which was perhaps meant to reach the tables too."""
        return any(not each.requires_grad and self._set_by_module.get(each, True) for each in parameters)

    def _tables_in(self, module: nn.Module) -> Iterator[HeardByTable]:
        return (self._tables[layer] for layer in module.modules() if layer in self._tables)

    def _requires_grad(self, module: nn.Module, requires_grad: bool = True) -> None:
        for table in self._tables_in(module):
            table.set_learning(requires_grad)
        for parameter in module.parameters():
            self._set_by_module[parameter] = requires_grad

    def _zero_grad(self, module: nn.Module, set_to_none: bool = True) -> None:
        for table in self._tables_in(module):
            table.zero_grad(set_to_none)

    def _scale(self, scaler: GradScaler, outputs: Any) -> None:
        if scaler.is_enabled():
            self._scalers.add(scaler)


def _extend(owner: type, name: str, first: Callable[..., None]) -> None:
    plain = getattr(owner, name)

    @wraps(plain)
    def method(*args: Any, **kwargs: Any) -> Any:
        first(*args, **kwargs)
        return plain(*args, **kwargs)

    setattr(owner, name, method)
