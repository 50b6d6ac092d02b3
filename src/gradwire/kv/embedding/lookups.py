"""The inside of an Embedding: pulls the rows of a batch, prefetches, and pushes their gradients."""

import logging
import math
import time
import weakref
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from gradwire.errors import Error, UsageError
from gradwire.kv.client.client import RowQuery
from gradwire.kv.client.values import Absent, Rows
from gradwire.kv.embedding.torch_hooks import TorchHooks
from gradwire.kv.kernels import rows as row_kernels
from gradwire.kv.optimizers import UpdateSchedule
from gradwire.kv.placement import KeySpec
from gradwire.kv.rule import STATE_COUNTS, Rule
from gradwire.kv.store import tensors
from gradwire.kv.store.interface import StoreCall
from gradwire.kv.store.sharded import ShardedStore
from gradwire.runtime.backward import after_whole_backward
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


class _Batch:
    """The ids of one lookup and, if they were prefetched, the rows as of one version of the table."""

    def __init__(self, ids: np.ndarray) -> None:
        self.ids = ids
        self.rows: Future[np.ndarray] | None = None
        self.version = -1
        self.steps_waited = 0
        self.state_arrays: int | None = None

    @cached_property
    def distinct(self) -> tuple[np.ndarray, np.ndarray]:
        return row_kernels.distinct(self.ids)


class TableLookups(Participant, StepTable):
    """One table's traffic on one worker. Its store holds it weakly, and tells it when a generation ends.

    Inside a `gw.DistributedOptimizer`'s module, gradients go to that optimizer's keeper. Otherwise they are
    the table's own, and wait here for a Trainer's step, for the step beside DDP, or for the end of backward.
    """

    def __init__(self, store: ShardedStore, spec: KeySpec, schedule: UpdateSchedule | None) -> None:
        """Makes the table on the shards. Call it inside a `StoreCall`."""
        self._store, self._spec, self.key = store, spec, spec.key
        self.learns = True
        self._dense: list[Tensor] | None = []  # the wrapped module's; None once the script sets `learns`
        self.accumulates = False
        self._awaits_backward = False
        self._gradients: list[RowGradient] = []
        self._ddp_step: weakref.ref[DDPStep] | None = None
        self._warnings: set[str] = set()
        self._upcoming: deque[_Batch] = deque(maxlen=_MAX_PREFETCHED_BATCHES)
        store.client.init([spec], [None])
        store.client.join([self.key])
        store.tables[self.key] = weakref.ref(self)
        if schedule is not None:
            store.own_schedules[self.key] = schedule

    # Lookups

    def prefetch(self, ids: Tensor) -> None:
        with StoreCall(self._store, "Embedding.prefetch"):
            self._upcoming.append(_Batch(self.checked_ids(ids).copy()))
            if not self._is_learning():
                self._start_fetch(self._upcoming[-1], None)
            elif not self._awaits_backward and len(self._upcoming) == 1:  # or a push will come first
                self._start_fetch(self._upcoming[-1], self._state_arrays())

    def checked_ids(self, ids: Tensor) -> np.ndarray:
        if not isinstance(ids, Tensor) or ids.dtype not in (torch.int64, torch.int32):
            found = ids.dtype if isinstance(ids, Tensor) else type(ids).__name__
            raise UsageError(f"table {self.key!r} needs a tensor of int64 or int32 ids, not {found}")
        return tensors.id_array(self._store.client.placements[self.key], ids)

    def set_learning(self, learns: bool) -> None:
        self.learns, self._dense = learns, None

    def _is_learning(self) -> bool:
        return self.learns and torch.is_grad_enabled()

    def _schedule(self) -> UpdateSchedule | None:
        return self._store.own_schedules.get(self.key) or self._store.schedule

    @property
    def follows_trainer(self) -> bool:
        return self.learns and self._schedule() is None and self._store.trainer_schedule is not None

    def _state_arrays(self) -> int:
        schedule = self._schedule() or self._store.trainer_schedule
        return STATE_COUNTS[schedule.kernel] if schedule else 0

    def look_up(self, ids: Tensor) -> tuple[Tensor, np.ndarray]:
        """The distinct rows on the device of `ids`, and each id's position among them."""
        learning, client = self._is_learning(), self._store.client
        with StoreCall(self._store, "Embedding.forward"):
            batch = self._take_batch(self.checked_ids(ids))
            state_arrays = self._state_arrays() if learning else None
            array = self._prefetched_rows(batch, state_arrays)
            distinct, positions = batch.distinct
            if array is None:
                array = client.pull_rows([RowQuery(self.key, distinct, state_arrays)])[0]
        rows = torch.from_numpy(array).to(ids.device)
        if learning:
            self._awaits_backward = True
            rows.requires_grad_().register_post_accumulate_grad_hook(partial(self._collect, distinct))
        return rows, positions

    def _take_batch(self, ids: np.ndarray) -> _Batch:
        for position, batch in enumerate(self._upcoming):
            if np.array_equal(batch.ids, ids):
                for _ in range(position + 1):
                    self._upcoming.popleft()
                return batch
        return _Batch(ids)

    def _prefetched_rows(self, batch: _Batch, state_arrays: int | None) -> np.ndarray | None:
        version = self._store.client.versions[self.key]
        if batch.rows is None or batch.rows.cancel() or batch.version != version:
            return None
        if self._spec.max_bytes and state_arrays is not None and batch.state_arrays is None:
            return None  # these rows were only read, and must now be added
        started = time.monotonic()
        try:
            return batch.rows.result()
        except Error:  # the pull that follows meets the same fault, if it is one
            return None
        finally:
            meter.waited(started)

    def _start_fetch(self, batch: _Batch, state_arrays: int | None) -> None:
        client, key = self._store.client, self.key
        if batch.rows is not None:
            batch.rows.cancel()
        batch.version, batch.state_arrays = client.versions[key], state_arrays
        batch.rows = client.prefetch_rows(lambda: RowQuery(key, batch.distinct[0], state_arrays))

    # Backward

    def _collect(self, ids: np.ndarray, leaf: Tensor) -> None:
        gradient, leaf.grad = leaf.grad, None
        if gradient is None or not self.learns:
            return
        term = RowGradient(ids, tensors.host_array(gradient, torch.float32))
        if self._schedule() is None and not self.follows_trainer:
            with StoreCall(self._store, "Embedding.backward"):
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
            return
        if (step := self.ddp_step) is not None:
            step.begin_pass()
        self._gradients.append(term)
        # A table may be looked up several times, and one backward pass must be one update.
        after_whole_backward(self._finish_backward)

    def _finish_backward(self) -> None:
        if len(self._gradients) > 1:
            self._gradients = [self.add_up(self._gradients)]
        if not self._gradients or self.accumulates or self.ddp_step is not None:
            return
        if context.part(TorchHooks).is_scaling and not self.follows_trainer:
            self.warn_once(
                "is updated during backward, with gradients that still carry any GradScaler's scale. Use "
                "dist_sync, and put the table in the module that gw.DistributedOptimizer or DDP wraps"
            )
        self.push_own()

    def warn_once(self, problem: str) -> None:
        if problem not in self._warnings:
            self._warnings.add(problem)
            _log.warning("gradwire: %s: the table %r %s.", self._store.settings.label, self.key, problem)

    # An optimizer's step

    def note_model(self, model: nn.Module) -> None:
        if self._dense is not None:
            self._dense = list(model.parameters())

    def keep_with(self, keeper: GradientKeeper) -> None:
        super().keep_with(keeper)
        self._ddp_step = None
        self._warn_if_alone()

    def wait_for(self, step: DDPStep | None) -> None:
        """Keeps gradients here until `step`, which is held weakly, calls `push_own`."""
        self._keeper, self._ddp_step = None, None if step is None else weakref.ref(step)
        self._warn_if_alone()

    @property
    def ddp_step(self) -> DDPStep | None:
        return None if self._ddp_step is None or self.follows_trainer else self._ddp_step()

    def _warn_if_alone(self) -> None:
        if self._store.num_workers < self._store.settings.workers:
            self.warn_once(f"is on a {self._store.type} store, so each worker trains its own; use dist_sync")

    def add_up(self, terms: Sequence[RowGradient]) -> RowGradient:
        if not terms:
            return RowGradient(np.empty(0, np.int64), np.empty((0, self._spec.shape[1]), np.float32))
        if len(terms) == 1:
            return terms[0]
        ids, rows = [term.ids for term in terms], [term.rows for term in terms]
        return RowGradient(*row_kernels.sum_duplicates(ids, rows))

    def apply_step(self, gradient: RowGradient | None) -> None:
        with StoreCall(self._store, "Embedding.step"):
            if (schedule := self._schedule()) is not None:  # or else no worker has a gradient
                self._push(gradient, schedule.rule([self.key]))
                schedule.advance([self.key])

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

    def push_own(self) -> None:
        if not self.follows_trainer:
            self.apply_step(self._take_own())

    def push_gradient(self, rule: Rule) -> None:
        """For a Trainer, inside its `StoreCall`."""
        self._push(self._take_own() or self.add_up([]), rule)

    def _take_own(self) -> RowGradient | None:
        terms, self._gradients = self._gradients, []
        if not terms:
            return None
        gradient = self.add_up(terms)
        # The sum is several times as fast, but may overflow by itself.
        if math.isfinite(torch.from_numpy(gradient.rows).sum()) or np.isfinite(gradient.rows).all():
            return gradient
        _log.warning(
            "gradwire: %s: its gradient for the table %r is not finite, so the update goes without it.",
            self._store.settings.label,
            self.key,
        )
        return None

    def _push(self, gradient: RowGradient | None, rule: Rule) -> None:
        store = self._store
        if self._spec.max_bytes and not rule.lazy:
            raise UsageError(f"the growing table {self.key!r} needs an optimizer with lazy_update=True")
        if self.key in store.mean_keys:
            rule = rule._replace(rescale_grad=rule.rescale_grad / store.num_workers)
        if gradient is not None:
            store.send({self.key: Rows(*gradient)}, rule)
        elif store.client.mode.synchronous:
            # With no rule, since a worker that has joined has missed the script's changes of the rate.
            store.send({self.key: Absent.NOTHING}, None)
        else:
            store.send({self.key: Absent.NOTHING}, rule)
        self._awaits_backward = False
        for batch in list(self._upcoming):
            batch.steps_waited += 1
            if batch.steps_waited > _MAX_PREFETCH_STEPS:
                self._upcoming.remove(batch)
            else:
                self._start_fetch(batch, STATE_COUNTS[rule.kernel])

    # Commits and recoveries

    def leave_generation(self) -> None:
        for batch in self._upcoming:
            if batch.rows is not None:
                batch.rows.cancel()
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
