"""The inside of an Embedding: pulls the rows of a batch, prefetches, and pushes their gradients."""

import time
import weakref
from collections import deque
from concurrent.futures import Future
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from gradwire.errors import Error, UsageError
from gradwire.kv.client.client import RowQuery
from gradwire.kv.client.values import Rows
from gradwire.kv.kernels import rows as row_kernels
from gradwire.kv.optimizers import UpdateSchedule
from gradwire.kv.placement import KeySpec
from gradwire.kv.rule import STATE_COUNTS, Rule
from gradwire.kv.store import tensors
from gradwire.kv.store.interface import StoreCall
from gradwire.kv.store.sharded import ShardedStore
from gradwire.runtime import torch_compat
from gradwire.runtime.participant import Participant
from gradwire.trace.meter import meter

_MAX_PREFETCHED_BATCHES = 8
# A prefetched batch that is still unused after this many steps is forgotten.
_MAX_PREFETCH_STEPS = 2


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


class TableLookups(Participant):
    """One table's traffic on one worker. Its store holds it weakly, and tells it when a generation ends."""

    def __init__(self, store: ShardedStore, spec: KeySpec, schedule: UpdateSchedule | None) -> None:
        """Makes the table on the shards. Call it inside a `StoreCall`."""
        self._store, self._spec, self.key = store, spec, spec.key
        self.learns = True
        self.accumulates = False
        self._awaits_backward = False
        self._gradients: list[Rows] = []
        self._upcoming: deque[_Batch] = deque(maxlen=_MAX_PREFETCHED_BATCHES)
        store.client.init([spec], [None])
        store.client.join([self.key])
        store.tables[self.key] = weakref.ref(self)
        if schedule is not None:
            store.own_schedules[self.key] = schedule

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

    def _collect(self, ids: np.ndarray, leaf: Tensor) -> None:
        gradient, leaf.grad = leaf.grad, None
        if gradient is not None:
            self._gradients.append(Rows(ids, tensors.host_array(gradient, torch.float32)))
            # A table may be looked up several times, and one backward pass must be one update.
            torch_compat.after_backward(self._finish_backward)

    def _finish_backward(self) -> None:
        with StoreCall(self._store, "Embedding.backward"):
            if len(self._gradients) > 1:
                ids, rows = [term.ids for term in self._gradients], [term.rows for term in self._gradients]
                self._gradients = [Rows(*row_kernels.sum_duplicates(ids, rows))]
            if not self._gradients or self.accumulates or self.follows_trainer:
                return
            if (schedule := self._schedule()) is None:
                self._gradients.clear()
                raise UsageError(f"table {self.key!r} has no optimizer; pass optimizer=, or set the store's")
            self.push_gradient(schedule.rule([self.key]))
            schedule.advance([self.key])

    def leave_generation(self) -> None:
        for batch in self._upcoming:
            if batch.rows is not None:
                batch.rows.cancel()
        self._upcoming.clear()
        self._gradients.clear()
        self._awaits_backward = False

    def push_gradient(self, rule: Rule) -> None:
        nothing = Rows(np.empty(0, np.int64), np.empty((0, self._spec.shape[1]), np.float32))
        gradient = self._gradients.pop() if self._gradients else nothing
        if self._spec.max_bytes and not rule.lazy:
            raise UsageError(f"the growing table {self.key!r} needs an optimizer with lazy_update=True")
        self._store.send({self.key: gradient}, rule)
        self._awaits_backward = False
        for batch in list(self._upcoming):
            batch.steps_waited += 1
            if batch.steps_waited > _MAX_PREFETCH_STEPS:
                self._upcoming.remove(batch)
            else:
                self._start_fetch(batch, STATE_COUNTS[rule.kernel])
