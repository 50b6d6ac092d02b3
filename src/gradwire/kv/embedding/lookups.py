"""The inside of tables: which rows have been prefetched, where a gradient waits, and when it is pushed.

`TableLookups` decides for one table. The functions below it push and prefetch for any number at once.
"""

import logging
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from gradwire.errors import Error, UsageError
from gradwire.kv.client.client import Client, RowQuery, Rules, prefetch_rows, push_all
from gradwire.kv.client.values import Absent, Rows, Value
from gradwire.kv.embedding import loading
from gradwire.kv.embedding.torch_hooks import TorchHooks
from gradwire.kv.kernels import rows as row_kernels
from gradwire.kv.optimizers import UpdateSchedule
from gradwire.kv.placement import Key, KeySpec
from gradwire.kv.rule import Rule, wide_states
from gradwire.kv.store import tensors
from gradwire.kv.store.interface import StoreCall, calling_all
from gradwire.kv.store.sharded import ShardedStore
from gradwire.runtime.context import context
from gradwire.runtime.participant import Participant
from gradwire.runtime.step import GradientKeeper, RowGradient, StepTable
from gradwire.trace.meter import meter

_MAX_PREFETCHED_BATCHES = 8
# A prefetched batch that is still unused after this many steps is forgotten.
_MAX_PREFETCH_STEPS = 2

_log = logging.getLogger("gradwire")


class DDPStep(Protocol):
    """What a table tells the step of the DDP around it."""

    def begin_pass(self) -> None: ...

    def notice_other_update(self) -> None: ...

    def forget(self) -> None: ...


class Batch:
    """The ids of one lookup and, if they were prefetched, the rows as of one version of the table."""

    def __init__(self, table: "TableLookups", ids: np.ndarray) -> None:
        self.ids = ids
        self.client, self.key, self._padding = table.store.client, table.key, table.padding
        self._rows = table.store.client.placements[table.key].rows  # none, if the table grows
        self.state_arrays: int | None = None  # as in a `RowQuery`
        self.fetch: Future[list[np.ndarray]] | None = None  # perhaps of other tables' batches too
        self.place_in_fetch = 0
        self.version = -1
        self.steps_waited = 0

    @cached_property
    def distinct(self) -> tuple[np.ndarray, np.ndarray]:
        """Padding has no row, and the position -1."""
        if self._padding is None:
            return row_kernels.distinct(self.ids, self._rows)
        counts, positions = self.ids != self._padding, np.full(len(self.ids), -1)
        ids, positions[counts] = row_kernels.distinct(self.ids[counts], self._rows)
        return ids, positions

    def query(self, state_arrays: int | None) -> RowQuery:
        return RowQuery(self.key, self.distinct[0], state_arrays)


class _Push(NamedTuple):
    table: "TableLookups"
    value: Value
    rule: Rule


class TableLookups(Participant, StepTable):
    """One table's traffic on one worker. Its store holds it weakly, and tells it when a generation ends.

    Inside a `gw.DistributedOptimizer`'s module, gradients go to that optimizer's keeper. Otherwise they are
    the table's own, and wait here for a Trainer's step, for the step beside DDP, or for the end of backward.
    """

    def __init__(
        self, store: ShardedStore, spec: KeySpec, schedule: UpdateSchedule | None, padding: int | None
    ) -> None:
        """Makes the table on the shards. Call it inside a `StoreCall`."""
        self.store, self._spec, self.key = store, spec, spec.key
        self.padding = padding
        self.learns = True
        self._dense: list[Tensor] | None = []  # the wrapped module's; None once the script sets `learns`
        self.accumulates = False
        self._awaits_backward = False
        self._gradients: list[RowGradient] = []
        self._ddp_step: weakref.ref[DDPStep] | None = None
        self._warnings: set[str] = set()
        self._upcoming: deque[Batch] = deque(maxlen=_MAX_PREFETCHED_BATCHES)
        store.client.init([spec], [None])
        store.client.join([self.key])
        store.tables[self.key] = weakref.ref(self)
        if schedule is not None:
            store.own_schedules[self.key] = schedule

    # Lookups

    def expect(self, ids: np.ndarray) -> Batch | None:
        """Notes a coming batch. Gives it back if it can be fetched now, and else a push will come first."""
        self._upcoming.append(batch := Batch(self, ids))
        batch.state_arrays = self.state_arrays()
        is_next = not self._awaits_backward and len(self._upcoming) == 1
        return batch if is_next or not self._is_learning() else None

    def checked_ids(self, ids: Tensor) -> np.ndarray:
        if not isinstance(ids, Tensor) or ids.dtype not in (torch.int64, torch.int32):
            found = ids.dtype if isinstance(ids, Tensor) else type(ids).__name__
            raise UsageError(f"table {self.key!r} needs a tensor of int64 or int32 ids, not {found}")
        return tensors.id_array(self.store.client.placements[self.key], ids)

    def set_learning(self, learns: bool) -> None:
        self.learns, self._dense = learns, None

    def _is_learning(self) -> bool:
        return self.learns and torch.is_grad_enabled()

    def _schedule(self) -> UpdateSchedule | None:
        return self.store.own_schedules.get(self.key) or self.store.schedule

    @property
    def follows_trainer(self) -> bool:
        return self.learns and self._schedule() is None and self.store.trainer_schedule is not None

    def state_arrays(self) -> int | None:
        """For the `RowQuery` of a lookup that is made now."""
        if not self._is_learning():
            return None
        schedule = self._schedule() or self.store.trainer_schedule
        return wide_states(schedule.kernel) if schedule else 0

    def expect_gradient(self) -> bool:
        """Whether the rows of a lookup that is made now are to get one."""
        self._awaits_backward |= (is_learning := self._is_learning())
        return is_learning

    def take_batch(self, ids: np.ndarray) -> Batch:
        for position, batch in enumerate(self._upcoming):
            if np.array_equal(batch.ids, ids):
                for _ in range(position + 1):
                    self._upcoming.popleft()
                return batch
        return Batch(self, ids)

    def prefetched_rows(self, batch: Batch) -> np.ndarray | None:
        if batch.fetch is None or batch.fetch.cancel() or batch.version != batch.client.versions[self.key]:
            return None
        if self._spec.max_bytes and self._is_learning() and batch.state_arrays is None:
            return None  # these rows were only read, and must now be added
        started = time.monotonic()
        try:
            return batch.fetch.result()[batch.place_in_fetch]
        except Error:  # the pull that follows meets the same fault, if it is one
            return None
        finally:
            meter.waited(started)

    # Backward

    def collect(self, term: RowGradient, training: bool) -> bool:
        """Whether the term is the table's own, so that `finish_backward` has to follow."""
        if not self.learns:
            return False
        if self._spec.is_bounded and not training:  # the update would count the other ids, and admit them
            with StoreCall(self.store, "Embedding.backward"):
                known = loading.has_rows(self.store.client, self.key, term.ids)
            term = RowGradient(term.ids[known], term.rows[known])
        if self._schedule() is None and not self.follows_trainer:
            with StoreCall(self.store, "Embedding.backward"):
                raise UsageError(f"table {self.key!r} has no optimizer; pass optimizer=, or set the store's")
        if self._dense and context.part(TorchHooks).any_frozen_by_hand(self._dense):
            self._dense = None
            self.warn_once(
                "goes on learning in a model with frozen parameters, since it is not among "
                "model.parameters(). Call its requires_grad_(False) to freeze it, or requires_grad_(True) if "
                "it is meant to learn"
            )
        if (keeper := self.keeper) is not None and not self.follows_trainer:
            keeper.add(term)
            return False
        if (step := self.ddp_step) is not None:
            step.begin_pass()
        self._gradients.append(term)
        return True

    def finish_backward(self) -> bool:
        """Whether the gradient is to be pushed now."""
        if len(self._gradients) > 1:
            self._gradients = [self.add_up(self._gradients)]
        if not self._gradients or self.accumulates or self.ddp_step is not None:
            return False
        if context.part(TorchHooks).is_scaling and not self.follows_trainer:
            self.warn_once(
                "is updated during backward, with gradients that still carry any GradScaler's scale. Use "
                "dist_sync, and put the table in the module that gw.DistributedOptimizer or DDP wraps"
            )
        return True

    def warn_once(self, problem: str) -> None:
        if problem not in self._warnings:
            self._warnings.add(problem)
            _log.warning("gradwire: %s: the table %r %s.", self.store.settings.label, self.key, problem)

    # An optimizer's step

    def note_model(self, model: nn.Module) -> None:
        if self._dense is not None:
            self._dense = list(model.parameters())

    def keep_with(self, keeper: GradientKeeper) -> None:
        super().keep_with(keeper)
        self._ddp_step = None
        self._warn_if_alone()

    def wait_for(self, step: DDPStep | None) -> None:
        """Keeps gradients here until `step`, which is held weakly, has `push_own` push them."""
        self._keeper, self._ddp_step = None, None if step is None else weakref.ref(step)
        self._warn_if_alone()

    @property
    def ddp_step(self) -> DDPStep | None:
        return None if self._ddp_step is None or self.follows_trainer else self._ddp_step()

    def _warn_if_alone(self) -> None:
        if self.store.num_workers < self.store.settings.workers:
            self.warn_once(f"is on a {self.store.type} store, so each worker trains its own; use dist_sync")

    def add_up(self, terms: Sequence[RowGradient]) -> RowGradient:
        if not terms:
            return RowGradient(np.empty(0, np.int64), np.empty((0, self._spec.shape[1]), np.float32))
        if len(terms) == 1:
            return terms[0]
        ids, rows = [term.ids for term in terms], [term.rows for term in terms]
        return RowGradient(*row_kernels.sum_duplicates(ids, rows))

    @classmethod
    def apply_steps(cls, steps: Sequence[tuple[Any, RowGradient | None]]) -> None:
        if steps:
            with calling_all([table.store for table, _ in steps], "Embedding.step"):
                _push([push for table, gradient in steps if (push := table.scheduled_push(gradient))])

    def scheduled_push(self, gradient: RowGradient | None) -> _Push | None:
        """Counts the update. None if there is no optimizer, in which case no worker has a gradient."""
        if (schedule := self._schedule()) is None:
            return None
        push = self.make_push(gradient, schedule.rule([self.key]))
        schedule.advance([self.key])
        return push

    def zero_grad(self, set_to_none: bool) -> None:
        if (keeper := self.keeper) is not None:
            keeper.drop(set_to_none)
        if (step := self.ddp_step) is not None:
            step.notice_other_update()
        self._gradients.clear()

    # The gradient that no keeper holds

    def scale_own(self, factor: float) -> None:
        if factor != 1:
            self._gradients = [RowGradient(ids, rows * factor) for ids, rows in self._gradients if factor]

    def take_own(self) -> RowGradient | None:
        terms, self._gradients = self._gradients, []
        if not terms:
            return None
        gradient = self.add_up(terms)
        if row_kernels.all_finite(gradient.rows):
            return gradient
        _log.warning(
            "gradwire: %s: its gradient for the table %r is not finite, so the update goes without it.",
            self.store.settings.label,
            self.key,
        )
        return None

    # Pushes

    def make_push(self, gradient: RowGradient | None, rule: Rule) -> _Push:
        if self._spec.max_bytes and not rule.lazy:
            raise UsageError(f"the growing table {self.key!r} needs an optimizer with lazy_update=True")
        if self.key in self.store.mean_keys:
            rule = rule._replace(rescale_grad=rule.rescale_grad / self.store.num_workers)
        return _Push(self, Absent.NOTHING if gradient is None else Rows(*gradient), rule)

    def note_push(self, rule: Rule) -> Sequence[Batch]:
        """Gives the coming batches, whose rows must be fetched anew."""
        self._awaits_backward = False
        for batch in list(self._upcoming):
            batch.steps_waited += 1
            batch.state_arrays = wide_states(rule.kernel)
            if batch.steps_waited > _MAX_PREFETCH_STEPS:
                self._upcoming.remove(batch)
        return self._upcoming

    # Commits and recoveries

    def leave_generation(self) -> None:
        for batch in self._upcoming:
            if batch.fetch is not None:
                batch.fetch.cancel()
        self._upcoming.clear()
        self._gradients.clear()
        self._awaits_backward = False
        if (step := self.ddp_step) is not None:
            step.forget()

    def is_divided(self) -> bool:
        """Whether `no_sync` has left a gradient. Beside DDP or a Trainer, it is lost with the dense ones."""
        return bool(self._gradients) and self.ddp_step is None and not self.follows_trainer

    def progress(self) -> dict[str, Any]:
        return {"learns": self.learns, "gradient": [*map(list, self._gradients)] if self.is_divided() else []}

    def load_progress(self, progress: Any, everyones: Sequence[Any]) -> None:
        """With another number of workers, each takes the mean, as each does of the dense gradients."""
        self.learns = progress["learns"]
        held = everyones or [progress]
        terms = [term for theirs in held for term in theirs["gradient"]]
        self._gradients = [RowGradient(np.asarray(ids), np.asarray(rows) / len(held)) for ids, rows in terms]


def push_own(tables: Iterable[TableLookups]) -> None:
    """Pushes the gradients that no keeper holds, and that wait for no Trainer."""
    TableLookups.apply_steps([(table, table.take_own()) for table in tables if not table.follows_trainer])


def push_for_trainer(rules: Iterable[tuple[TableLookups, Rule]]) -> None:
    """Call it inside the Trainer's `StoreCall`."""
    _push([table.make_push(table.take_own() or table.add_up([]), rule) for table, rule in rules])


def _push(pushes: Sequence[_Push]) -> None:
    values: defaultdict[Client, dict[Key, Value]] = defaultdict(dict)
    rules: defaultdict[Client, dict[Key, Rule | None]] = defaultdict(dict)
    for table, value, rule in pushes:
        client = table.store.client
        # A worker that has joined has missed the script's changes of the rate, so it leaves that to others.
        has_say = value is not Absent.NOTHING or not client.mode.synchronous
        values[client][table.key], rules[client][table.key] = value, rule if has_say else None
    push_all([(client, own, _shortest(rules[client])) for client, own in values.items()])
    upcoming = [table.note_push(rule) for table, _, rule in pushes]
    for place in range(max(map(len, upcoming), default=0)):
        start_fetch([batches[place] for batches in upcoming if place < len(batches)])


def _shortest(rules: dict[Key, Rule | None]) -> Rules:
    distinct = set(rules.values())
    return distinct.pop() if len(distinct) == 1 else rules


def start_fetch(batches: Sequence[Batch]) -> None:
    if not batches:
        return
    for batch in batches:
        if batch.fetch is not None:
            batch.fetch.cancel()
    fetch = prefetch_rows([(batch.client, partial(batch.query, batch.state_arrays)) for batch in batches])
    for place, batch in enumerate(batches):
        batch.fetch, batch.place_in_fetch, batch.version = fetch, place, batch.client.versions[batch.key]
