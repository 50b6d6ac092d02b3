"""Keeps the gradients of a model's tables until the step, as `.grad` does for its parameters."""

import logging
import math
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradwire.collectives import Match, Operation, Transport
from gradwire.collectives.sparse import gather_rows
from gradwire.optim.group import OptimizerGroup
from gradwire.optim.step import Weighing
from gradwire.runtime.step import RowGradient, StepTable, step_tables_of

_Terms = list[tuple[RowGradient, float]]  # each with a factor that has yet to be applied
_MAX_TERMS = 16
_STEPS_BEFORE_WARNING = 20
_SEARCH_INTERVAL_S = 1.0  # walking a large model at every step would show in its time

_log = logging.getLogger("gradwire.optim")


class TableGradient:
    """This worker's part of one table's gradient. Only the table's shards ever hold the sum over workers."""

    def __init__(self, table: StepTable, start_pass: Callable[[], float | None]) -> None:
        """`start_pass` is a method, held weakly. It gives the pass's weight, or None to leave it out."""
        self.table, self._start_pass = table, weakref.WeakMethod(start_pass)
        self.fresh: _Terms = []  # since the last reduction
        self.weighed: _Terms = []  # their mean over the workers is the gradient
        self.exists = False  # as `.grad is not None` would be; on any rank, once there has been a reduction
        self._existed = False
        self.steps_missed = 0  # that older optimizers of the model have taken while this gradient waited
        table.keep_with(self)

    def add(self, gradient: RowGradient) -> None:
        if (start_pass := self._start_pass()) is not None and (weight := start_pass()) is not None:
            self.exists = True
            if not weight:  # its gradient may be NaN, but a lazy optimizer moves every row that was looked up
                gradient, weight = RowGradient(gradient.ids, np.zeros_like(gradient.rows)), 1.0
            self.fresh.append((gradient, weight))

    def drop(self, set_to_none: bool) -> None:
        self.exists = self._existed = (self.exists or self._existed) and not set_to_none
        self.fresh, self.weighed, self.steps_missed = [], [], 0

    def total(self) -> RowGradient:
        terms = [
            term if factor == 1 else RowGradient(term.ids, _times(term.rows, factor))
            for term, factor in self.weighed
        ]
        total = terms[0] if len(terms) == 1 else self.table.add_up(terms)
        self.weighed = [(total, 1.0)]
        return total

    def spend(self) -> None:
        self.drop(set_to_none=False)
        self.exists = False


class Tables:
    """The synchronous tables of a wrapped model. Each belongs to the newest optimizer that wraps it."""

    def __init__(
        self, model: nn.Module, group: OptimizerGroup, start_pass: Callable[[], float | None]
    ) -> None:
        # A store serves the whole job, so under a smaller group its tables go on pushing in backward.
        found = _tables_in(model) if group.is_whole_job else {}
        self._model, self._known, self._search_at = model, set(found), 0.0
        self.all = [TableGradient(table, start_pass) for table in found.values()]
        self._group, self._has_warned = group, False
        for table in found.values():
            table.note_model(model)

    def warn_once(self, problem: str) -> None:
        """Of a loop over the parameters, which misses the tables. It may be meant for the dense layers."""
        if self.all and not self._has_warned:
            self._has_warned = True
            _log.warning(f"%s: the table %r {problem}", self._group, self.all[0].table.key)

    def existing(self) -> list[int]:
        return [index for index, each in enumerate(self.all) if each.exists]

    def weigh(self, weighing: Weighing, existing: Sequence[Sequence[int]]) -> None:
        """After a reduction, whose headers told of each rank's `existing`."""
        factor = weighing.factor(1.0) * self._group.size / weighing.ranks
        for each in self.all:
            each.weighed, each.fresh = _scale(each.weighed, weighing.earlier) + _scale(each.fresh, factor), []
            if len(each.weighed) > _MAX_TERMS:
                each.total()
        for index in set().union(*existing):
            self.all[index].exists = True

    def scale(self, factor: float) -> None:
        for each in self.all:
            each.weighed = _scale(each.weighed, factor)

    def drop(self, set_to_none: bool) -> None:
        for each in self.all:
            each.drop(set_to_none)

    def spend(self) -> None:
        """After a step, which may have been that of an optimizer whose tables a newer one has taken."""
        if (now := time.monotonic()) >= self._search_at:
            self._search_at = now + _SEARCH_INTERVAL_S
            self._warn_of_strays()
        for each in self.all:
            each.spend()
            if (keeper := each.table.keeper) is None:
                each.table.keep_with(each)
            elif isinstance(keeper, TableGradient) and keeper.exists:
                keeper.steps_missed += 1
                if keeper.steps_missed == _STEPS_BEFORE_WARNING:
                    _log.warning(
                        "%s: the table %r is not being updated, since it follows a newer optimizer that does "
                        "not step. Wrap this optimizer last, or give the other a module without the table",
                        *(self._group, each.table.key),
                    )

    def _warn_of_strays(self) -> None:
        for identity, table in _tables_in(self._model).items():
            if identity not in self._known and table.keeper is None:
                self._known.add(identity)
                _log.warning(
                    "%s: the table %r is updated by each backward pass, and not by this optimizer's step. %s",
                    *(self._group, table.key),
                    "Add it to the model before wrapping the optimizer"
                    if self._group.is_whole_job
                    else "Its store serves the whole job, so wrap it in an optimizer with no group=",
                )

    def overflows(self) -> bool:
        """Whether this worker holds a number that is not finite."""
        terms = (term for each in self.all for term, _ in each.fresh + each.weighed)
        rows = (torch.from_numpy(term.rows) for term in terms)
        return not all(math.isfinite(each.sum()) or each.isfinite().all() for each in rows)

    def push(self) -> None:
        if (existing := self.existing()) and self._group.is_joining:
            self._group.communicator.run(self._group.operation("push", lambda *_: None, {"tables": existing}))
        _apply([(self.all[index].table, self.all[index].total()) for index in existing])

    def norm_operation(self, norm_type: float, existing: Sequence[int]) -> Operation:
        """Its result is the norm of the mean over the workers, whose rows may coincide."""
        own = [self.all[index].total() for index in existing]

        def run(transport: Transport, match: Match) -> Tensor:
            sums = []
            for at, (index, gradient) in enumerate(zip(existing, own, strict=True)):
                counts = [0 if theirs is None else theirs[at] for theirs in match.notes]
                ids, rows = (
                    gather_rows(transport, torch.from_numpy(a), counts).split(counts) for a in gradient
                )
                terms = [RowGradient(i.numpy(), r.numpy()) for i, r in zip(ids, rows, strict=True)]
                if any(counts):
                    sums.append(torch.from_numpy(self.all[index].table.add_up(terms).rows))
            return nn.utils.get_total_norm(sums, norm_type) / transport.size

        details = {"type": norm_type, "tables": existing}
        return self._group.operation("table norm", run, details, note=[len(each.ids) for each in own])

    def stand_in(self, signature: Mapping[str, Any]) -> Operation:
        existing = signature["tables"]
        self.spend()
        if signature["kind"] == "table norm":
            return self.norm_operation(signature["type"], existing)

        def run(transport: Transport, match: Match) -> None:
            _apply([(self.all[index].table, None) for index in existing])

        return self._group.operation("push", run, {"tables": existing})

    def progress(self) -> list[dict[str, Any]]:
        return [
            {"exists": each.exists, "fresh": _plain(each.fresh), "weighed": _plain(each.weighed)}
            for each in self.all
        ]

    def add_progress(
        self, progress: Sequence[Mapping[str, Any]], factors: tuple[float, float] | None
    ) -> None:
        """`factors` are for another worker's fresh and weighed terms, which then all count as weighed."""
        for each, saved in zip(self.all, progress, strict=True):
            fresh, weighed = (
                [(RowGradient(ids, rows), factor) for ids, rows, factor in saved[kind]]
                for kind in ("fresh", "weighed")
            )
            if factors is not None:
                fresh, weighed = [], _scale(fresh, factors[0]) + _scale(weighed, factors[1])
            each.fresh, each.weighed = each.fresh + fresh, each.weighed + weighed
            each.exists |= saved["exists"]


def _apply(steps: Sequence[tuple[StepTable, RowGradient | None]]) -> None:
    if steps:
        steps[0][0].apply_steps(steps)


def _tables_in(model: nn.Module) -> dict[int, StepTable]:
    return {id(table): table for layer in model.modules() for table in step_tables_of(layer)}


def _scale(terms: _Terms, by: float) -> _Terms:
    return [(term, factor * by) for term, factor in terms]


def _times(rows: np.ndarray, factor: float) -> np.ndarray:
    return (torch.from_numpy(rows) * factor).numpy()  # numpy would warn of each overflow


def _plain(terms: _Terms) -> list[list[Any]]:
    return [[*term, factor] for term, factor in terms]
