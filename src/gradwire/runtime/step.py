"""How a table takes part in an optimizer's step. Tables lie below `optim`, so the terms are here.

A layer names its tables in a method `__step_tables__`. Like participants these are internal objects, so the
user's class gains no public name.
"""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    import numpy as np
    from torch import nn


class RowGradient(NamedTuple):
    ids: np.ndarray  # int64, distinct
    rows: np.ndarray  # float32, one for each id


class GradientKeeper(Protocol):
    def add(self, gradient: RowGradient) -> None:
        """Call from autograd's hook, for each lookup. The keeper only reads the arrays."""

    def drop(self, set_to_none: bool) -> None:
        """Call when a module's `zero_grad` reaches the table."""


class StepTable(ABC):
    """A synchronous table. While an optimizer keeps its gradients, it pushes only when that one steps.

    The keeper weights, accumulates, unscales, clips, drops, commits and rolls back what it is given.
    """

    key: Any  # for messages
    _keeper: weakref.ref[GradientKeeper] | None = None

    @property
    def keeper(self) -> GradientKeeper | None:
        """None outside any wrapped module, and once the optimizer has been dropped."""
        return None if self._keeper is None else self._keeper()

    def keep_with(self, keeper: GradientKeeper) -> None:
        self._keeper = weakref.ref(keeper)

    @abstractmethod
    def note_model(self, model: nn.Module) -> None:
        """Shows the table the wrapped module that it is in."""

    @abstractmethod
    def add_up(self, terms: Sequence[RowGradient]) -> RowGradient:
        """The sum of any number of terms, even none. It changes none of them."""

    @classmethod
    @abstractmethod
    def apply_steps(cls, steps: Sequence[tuple[StepTable, RowGradient | None]]) -> None:
        """Pushes this worker's part of one update of each table, together.

        The mean over all workers is one process's gradient.
        Every worker calls this, or none: not in a step that is skipped, or in which no worker has a gradient.
        A worker that looked nothing up passes None. One that has joined calls it from inside a collective,
        so it must make no collective call, and not wait for the others' pushes of this same step.
        """


def step_tables_of(layer: object) -> Sequence[StepTable]:
    find = getattr(type(layer), "__step_tables__", None)
    return () if find is None else find(layer)
