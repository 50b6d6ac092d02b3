"""Embedding tables that live on a store's shards. A worker holds only the rows of its batch."""

import contextlib
import math
import time
import weakref
import zlib
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradwire.errors import Error, UsageError
from gradwire.kv import protocol
from gradwire.kv.client.client import RowQuery
from gradwire.kv.client.values import Rows
from gradwire.kv.kernels import copies
from gradwire.kv.kernels import rows as row_kernels
from gradwire.kv.optimizers import Optimizer, Schedule, require_optimizer
from gradwire.kv.placement import KeySpec
from gradwire.kv.rule import STATE_COUNTS, Rule
from gradwire.kv.store import state_file, tensors
from gradwire.kv.store.factory import as_store
from gradwire.kv.store.interface import Call, KVStore
from gradwire.kv.store.sharded import ShardedStore
from gradwire.storage.shards import StoreCheckpoint
from gradwire.trace.meter import meter

DEFAULT_MAX_BYTES = 1 << 30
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


class _Expand(torch.autograd.Function):
    """`rows[positions]` on the CPU, where torch's backward for it takes several times as long."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, positions: np.ndarray, shape: torch.Size) -> Tensor:
        ctx.positions, ctx.count = positions, len(rows)
        out = np.empty((*shape, rows.shape[1]), np.float32)
        copies.gather(rows.detach().numpy(), positions, out.reshape(-1, rows.shape[1]))
        return torch.from_numpy(out)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        width = gradient.shape[-1]
        total = np.zeros((ctx.count, width), np.float32)
        row_kernels.add_rows(
            total, ctx.positions, tensors.host_array(gradient, torch.float32).reshape(-1, width)
        )
        return torch.from_numpy(total), None, None


class _Table(nn.Module):
    """What both forms share. It has no parameters, so DDP and torch's optimizers pass it by."""

    def __init__(
        self,
        rows: int | None,
        dim: int,
        store: KVStore | str = "dist_sync",
        *,
        optimizer: Optimizer | None = None,
        std: float = 1.0,
        seed: int = 0,
        name: str | None = None,
        max_bytes: int | None = None,
    ) -> None:
        super().__init__()
        _check_options(rows, dim, std, seed, max_bytes)
        schedule = None if optimizer is None else Schedule(require_optimizer(optimizer))
        store = as_store(store)
        if not isinstance(store, ShardedStore):
            raise UsageError(f"kv: a {store.type} store holds no tables; give the Embedding dist_sync")
        self.store, self.num_embeddings, self.embedding_dim = store, rows, dim
        self.name = f"embedding{len(store._tables)}" if name is None else tensors.checked_key(name)
        normal = ((seed << 32 ^ zlib.crc32(str(self.name).encode())) % 2**63, float(std))
        spec = KeySpec.of(self.name, (rows or 0, dim), "float32")._replace(normal=normal)
        if rows is None:
            spec = spec._replace(split=True, max_bytes=max_bytes or DEFAULT_MAX_BYTES)
        with Call(store, "Embedding"):
            store._client.init([spec], [None])
            store._client.join([self.name])
            store._tables[self.name] = weakref.ref(self)
            if schedule is not None:
                store._own_schedules[self.name] = schedule
        self._learns = True
        self._accumulating = False
        self._awaits_backward = False
        self._gradients: list[Rows] = []
        self._upcoming: deque[_Batch] = deque(maxlen=_MAX_PREFETCHED_BATCHES)

    def prefetch(self, ids: Tensor) -> None:
        """Starts to fetch the rows for a coming `forward(ids)`. It never changes a synchronous result.

        Between a forward and its backward, the fetch starts once that step's gradient has been pushed.
        """
        with Call(self.store, "Embedding.prefetch"):
            self._upcoming.append(_Batch(self._checked_ids(ids).copy()))
            if not self._is_learning():
                self._start_fetch(self._upcoming[-1], None)
            elif not self._awaits_backward and len(self._upcoming) == 1:  # or a push will come first
                self._start_fetch(self._upcoming[-1], self._state_arrays())

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in this block keep their gradients, and the next one outside pushes the sum."""
        before, self._accumulating = self._accumulating, True
        try:
            yield
        finally:
            self._accumulating = before

    def requires_grad_(self, requires_grad: bool = True) -> "_Table":
        self._learns = requires_grad
        return self

    def ids(self) -> Tensor:
        """The ids that have a row, ascending."""
        if self.num_embeddings is not None:
            return torch.arange(self.num_embeddings)
        with Call(self.store, "Embedding.ids"):
            return torch.from_numpy(state_file.read_rows(self.store._client, self.name, 0)[0])

    def to_embedding(self, ids: Tensor | None = None) -> nn.Embedding:
        """A copy for export, whose row `i` is that of `ids[i]`; by default, of `self.ids()[i]`.

        One worker may call it alone.
        """
        ids = self.ids() if ids is None else ids
        with Call(self.store, "Embedding.to_embedding"):
            wanted = self._checked_ids(ids)
            weight = np.empty((len(wanted), self.embedding_dim), np.float32)
            step = max(protocol.BATCH_BYTES // (16 * self.embedding_dim), 1)
            for first in range(0, len(wanted), step):
                query = RowQuery(self.name, wanted[first : first + step])
                weight[first : first + step] = self.store._client.pull_rows([query])[0]
        return nn.Embedding.from_pretrained(torch.from_numpy(weight), freeze=False)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, store={self.store.type!r}, name={self.name!r}"

    def _checkpoint_stores(self) -> list[StoreCheckpoint]:
        return self.store._checkpoint_stores()

    def _checked_ids(self, ids: Tensor) -> np.ndarray:
        if not isinstance(ids, Tensor) or ids.dtype not in (torch.int64, torch.int32):
            found = ids.dtype if isinstance(ids, Tensor) else type(ids).__name__
            raise UsageError(f"table {self.name!r} needs a tensor of int64 or int32 ids, not {found}")
        return tensors.id_array(self.store._client.placements[self.name], ids)

    def _is_learning(self) -> bool:
        return self._learns and torch.is_grad_enabled()

    def _schedule(self) -> Schedule | None:
        return self.store._own_schedules.get(self.name) or self.store._schedule

    def _trainer_schedule(self) -> Schedule | None:
        return self.store._trainer_schedule() if self.store._trainer_schedule else None

    @property
    def _follows_trainer(self) -> bool:
        return self._learns and self._schedule() is None and self._trainer_schedule() is not None

    def _state_arrays(self) -> int:
        schedule = self._schedule() or self._trainer_schedule()
        return STATE_COUNTS[schedule.kernel] if schedule else 0

    def _lookup(self, ids: Tensor) -> tuple[Tensor, np.ndarray]:
        """The distinct rows on the device of `ids`, and each id's position among them."""
        learning, client = self._is_learning(), self.store._client
        with Call(self.store, "Embedding.forward"):
            batch = self._take_batch(self._checked_ids(ids))
            state_arrays = self._state_arrays() if learning else None
            array = self._prefetched_rows(batch, state_arrays)
            distinct, positions = batch.distinct
            if array is None:
                array = client.pull_rows([RowQuery(self.name, distinct, state_arrays)])[0]
        rows = torch.from_numpy(array).to(ids.device)
        if learning:
            self._awaits_backward = True
            rows.requires_grad_().register_post_accumulate_grad_hook(
                lambda leaf: self._collect(distinct, leaf)
            )
        return rows, positions

    def _take_batch(self, ids: np.ndarray) -> _Batch:
        for position, batch in enumerate(self._upcoming):
            if np.array_equal(batch.ids, ids):
                for _ in range(position + 1):
                    self._upcoming.popleft()
                return batch
        return _Batch(ids)

    def _prefetched_rows(self, batch: _Batch, state_arrays: int | None) -> np.ndarray | None:
        if (
            batch.rows is None
            or batch.rows.cancel()
            or batch.version != self.store._client.versions[self.name]
        ):
            return None
        if self.num_embeddings is None and state_arrays is not None and batch.state_arrays is None:
            return None  # these rows were only read, and must now be added
        started = time.monotonic()
        try:
            return batch.rows.result()
        except Error:  # the pull that follows meets the same fault, if it is one
            return None
        finally:
            meter.waited(started)

    def _start_fetch(self, batch: _Batch, state_arrays: int | None) -> None:
        client, name = self.store._client, self.name
        if batch.rows is not None:
            batch.rows.cancel()
        batch.version, batch.state_arrays = client.versions[name], state_arrays
        batch.rows = client.prefetch_rows(lambda: RowQuery(name, batch.distinct[0], state_arrays))

    def _collect(self, ids: np.ndarray, leaf: Tensor) -> None:
        gradient, leaf.grad = leaf.grad, None
        if gradient is not None:
            self._gradients.append(Rows(ids, tensors.host_array(gradient, torch.float32)))
            # A table may be looked up several times, and one backward pass must be one update.
            torch.autograd.Variable._execution_engine.queue_callback(self._finish_backward)

    def _finish_backward(self) -> None:
        with Call(self.store, "Embedding.backward"):
            if len(self._gradients) > 1:
                ids, rows = [term.ids for term in self._gradients], [term.rows for term in self._gradients]
                self._gradients = [Rows(*row_kernels.sum_duplicates(ids, rows))]
            if not self._gradients or self._accumulating or self._follows_trainer:
                return
            if (schedule := self._schedule()) is None:
                self._gradients.clear()
                raise UsageError(f"table {self.name!r} has no optimizer; pass optimizer=, or set the store's")
            self._push_gradient(schedule.rule([self.name]))
            schedule.advance([self.name])

    def _drop_step(self) -> None:
        for batch in self._upcoming:
            if batch.rows is not None:
                batch.rows.cancel()
        self._upcoming.clear()
        self._gradients.clear()
        self._awaits_backward = False

    def _push_gradient(self, rule: Rule) -> None:
        nothing = Rows(np.empty(0, np.int64), np.empty((0, self.embedding_dim), np.float32))
        gradient = self._gradients.pop() if self._gradients else nothing
        if self.num_embeddings is None and not rule.lazy:
            raise UsageError(f"the growing table {self.name!r} needs an optimizer with lazy_update=True")
        self.store._send({self.name: gradient}, rule)
        self._awaits_backward = False
        for batch in list(self._upcoming):
            batch.steps_waited += 1
            if batch.steps_waited > _MAX_PREFETCH_STEPS:
                self._upcoming.remove(batch)
            else:
                self._start_fetch(batch, STATE_COUNTS[rule.kernel])


class Embedding(_Table):
    """Like `nn.Embedding`, but the float32 table lives on the shards of `store`. Every worker builds it.

    Forward pulls the distinct rows. Backward pushes their gradients, which are summed over workers and
    applied by `optimizer`, or else by the store's, or else at the step of a Trainer on the same store.
    A row starts normal with deviation `std`, as a function of `seed`, `name` and its id alone.

    With `rows=None` any int64 is an id. A row is added when it is first looked up with gradients on, until
    the table, with optimizer state and index, would exceed `max_bytes` (1 GiB) on all shards together.
    """

    def forward(self, input: Tensor) -> Tensor:
        rows, positions = self._lookup(input)
        if rows.is_cpu:
            return _Expand.apply(rows, positions, input.shape)
        return nn.functional.embedding(torch.from_numpy(positions).to(rows.device).view(input.shape), rows)


class EmbeddingBag(_Table):
    """An `Embedding` that pools each bag of ids, as `nn.EmbeddingBag` does."""

    def __init__(
        self,
        rows: int | None,
        dim: int,
        store: KVStore | str = "dist_sync",
        *,
        mode: str = "mean",
        **options: Any,
    ) -> None:
        if mode not in ("sum", "mean", "max"):
            raise UsageError(f"kv: a bag's mode is sum, mean or max, not {mode!r}")
        super().__init__(rows, dim, store, **options)
        self.mode = mode

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        rows, positions = self._lookup(input)
        local_ids = torch.from_numpy(positions).to(rows.device, input.dtype).view(input.shape)
        return nn.functional.embedding_bag(
            local_ids, rows, offsets, mode=self.mode, per_sample_weights=per_sample_weights
        )

    def to_embedding_bag(self, ids: Tensor | None = None) -> nn.EmbeddingBag:
        """`to_embedding`, with this bag's pooling."""
        return nn.EmbeddingBag.from_pretrained(
            self.to_embedding(ids).weight.data, freeze=False, mode=self.mode
        )


def _check_options(rows: Any, dim: Any, std: Any, seed: Any, max_bytes: Any) -> None:
    for option, value in {"rows": rows, "dim": dim, "max_bytes": max_bytes}.items():
        if (value is not None or option == "dim") and not (isinstance(value, int) and 0 < value < 2**63):
            raise UsageError(f"kv: an Embedding's {option} must be a positive int, not {value!r}")
    if not isinstance(std, int | float) or not 0 <= std < math.inf or not isinstance(seed, int):
        raise UsageError(f"kv: an Embedding needs a std from 0 and an int seed, not {std!r} and {seed!r}")
    if rows is not None and max_bytes is not None:
        raise UsageError("kv: max_bytes caps a table with rows=None; this one has a fixed size")
