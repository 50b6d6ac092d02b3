"""How tables and feeds take part in an optimizer's step. They lie below `optim`, so the terms are here.

A layer names its tables in a method `__step_tables__`, and a feed its `Shares` in `__shares__`. Like
participants these are internal objects, so the user's class gains no public name.
"""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    import numpy as np


class RowGradient(NamedTuple):
    ids: np.ndarray  # int64, distinct
    rows: np.ndarray  # float32, one for each id


class GradientKeeper(Protocol):
    def add(self, gradient: RowGradient) -> None:
        """Call from autograd's hook, for each lookup. The keeper only reads the arrays."""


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
    def add_up(self, terms: Sequence[RowGradient]) -> RowGradient:
        """The sum of any number of terms, even none. It changes none of them."""

    @abstractmethod
    def apply_step(self, gradient: RowGradient) -> None:
        """Pushes this worker's part of one update. The mean over all workers is one process's gradient.

        Every worker calls this, or none: not in a step that is skipped, or in which no worker has a gradient.
        A worker that looked nothing up passes no rows. One that has joined calls it from inside a collective,
        so it must make no collective call, and not wait for the others' pushes of this same step.
        """


def step_tables_of(layer: object) -> Sequence[StepTable]:
    find = getattr(type(layer), "__step_tables__", None)
    return () if find is None else find(layer)


class Share(NamedTuple):
    """One worker's part of a global batch."""

    own: int  # as planned; 0 for a padded share
    total: int  # over all workers, as planned
    kept: int  # `own`, less the samples that collate_fn is known to have left out


class Shares:
    """The batches that a feed has handed to the script, from which an optimizer finds the one in training."""

    def __init__(self) -> None:
        self.last: Share | None = None

    def hand_over(self, batch: object, share: Share) -> None:
        """Call just before the script gets the batch. No reference to it is kept."""
        self.last = share

    def forget(self) -> None:
        """Call when the feed moves, as by a load or a recovery."""
        self.last = None
