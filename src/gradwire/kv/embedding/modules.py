"""Embedding tables that live on a store's shards. A worker holds only the rows of its batch."""

import contextlib
import gc
import itertools
import math
import numbers
import weakref
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from gradwire.collectives import eager
from gradwire.errors import UsageError
from gradwire.kv import protocol
from gradwire.kv.client.client import RowQuery
from gradwire.kv.embedding import features, loading, pooling, stand_ins
from gradwire.kv.embedding.ddp import DDPWatch
from gradwire.kv.embedding.features import Feature
from gradwire.kv.embedding.lookups import TableLookups
from gradwire.kv.embedding.torch_hooks import TorchHooks
from gradwire.kv.optimizers import Optimizer, UpdateSchedule
from gradwire.kv.placement import EVICTIONS, Key, KeySpec
from gradwire.kv.store import state_file, tensors
from gradwire.kv.store.checkpoint import ShardsParticipant
from gradwire.kv.store.factory import as_store
from gradwire.kv.store.interface import KVStore, StoreCall
from gradwire.kv.store.sharded import ShardedStore
from gradwire.runtime import torch_compat
from gradwire.runtime.context import context
from gradwire.runtime.participant import Participant, StateDicts
from gradwire.runtime.step import StepTable

DEFAULT_MAX_BYTES = 1 << 30
_MAX_ADMIT_AFTER = 1_000_000

TableT = TypeVar("TableT", bound="_EmbeddingBase")


class _DefaultSeed(int):
    """Tells a seed that was left out from one that is given as 0."""


_DEFAULT_SEED = _DefaultSeed(0)


class _DefaultTables(weakref.WeakValueDictionary[str, nn.Module]):
    """The tables with neither name nor seed that still exist, by the text that seeded their rows."""

    def claim(self, key: Key, table: nn.Module) -> str:
        """The key itself, unless a table on another store has started from that."""
        if key in self:
            gc.collect()  # or the rows would depend on when garbage was last collected
        texts = itertools.chain([str(key)], (f"{key}, copy {n}" for n in itertools.count(1)))
        text = next(text for text in texts if text not in self)
        self[text] = table
        return text


class _EmbeddingBase(nn.Module):
    """What both forms share. It has no parameters, so DDP and torch's optimizers pass it by."""

    def __init__(
        self,
        rows: int | None,
        dim: int,
        store: KVStore | str = "dist_sync",
        *,
        optimizer: Optimizer | None = None,
        std: float = 1.0,
        seed: int = _DEFAULT_SEED,
        name: str | None = None,
        max_bytes: int | None = None,
        reduce: str = "sum",
        padding_idx: int | None = None,
        max_rows: int | None = None,
        evict: str = "lru",
        admit_after: int = 1,
    ) -> None:
        super().__init__()
        _check_options(rows, dim, std, seed, max_bytes, reduce)
        _check_bounds(rows, max_bytes, max_rows, evict, admit_after)
        self.padding_idx = _padding_id(padding_idx, rows)
        schedule = None if optimizer is None else UpdateSchedule(optimizer)
        store = as_store(store, shares=True)
        if not isinstance(store, ShardedStore):
            raise UsageError(f"kv: a {store.type} store holds no tables; give the Embedding dist_sync")
        self.store, self.num_embeddings, self.embedding_dim = store, rows, dim
        self.name = f"embedding{len(store.tables)}" if name is None else tensors.checked_key(name)
        self._is_named = name is not None
        self._stand_in: nn.Module | None = None  # during an export
        is_default = name is None and seed is _DEFAULT_SEED
        text = context.part(_DefaultTables).claim(self.name, self) if is_default else str(self.name)
        normal = ((seed << 32 ^ zlib.crc32(text.encode())) % 2**63, float(std))
        spec = KeySpec.of(self.name, (rows or 0, dim), "float32")._replace(normal=normal)
        if rows is None:
            spec = spec._replace(split=True, max_bytes=max_bytes or DEFAULT_MAX_BYTES)
            spec = spec._replace(max_rows=max_rows or 0, evict=evict, admit_after=admit_after)
        with StoreCall(store, "Embedding"):
            self._lookups = TableLookups(store, spec, schedule, self.padding_idx)
        if reduce == "mean":
            store.mean_keys.add(self.name)
        self.register_state_dict_post_hook(_EmbeddingBase._after_state_dict)
        self.register_load_state_dict_pre_hook(_EmbeddingBase._before_load)
        context.part(TorchHooks).add(self, self._lookups)
        context.part(DDPWatch).install()

    @classmethod
    def from_pretrained(
        cls: type[TableT],
        embeddings: Tensor | np.ndarray,
        freeze: bool = True,
        *,
        ids: Tensor | np.ndarray | None = None,
        **options: Any,
    ) -> TableT:
        """A table with rank 0's `embeddings`, which may be memory-mapped. With `ids`, it is a growing one.

        Every worker calls it. The others' values are not read, so a meta tensor of that shape will do.
        """
        if not isinstance(embeddings, Tensor | np.ndarray) or len(shape := embeddings.shape) != 2:
            raise UsageError(f"kv: from_pretrained needs a matrix of embeddings, not {embeddings!r:.80}")
        if ids is not None and len(ids) != shape[0]:
            raise UsageError(f"kv: from_pretrained was given {len(ids)} ids for {shape[0]} embeddings")
        wanted = None if ids is None else loading.as_ids(ids)
        table = cls(shape[0] if ids is None else None, shape[1], **options)
        if table.store.rank == 0:
            table._load("from_pretrained", wanted, embeddings)
        if not table.store.client.is_detached:
            table.store.barrier()
        if freeze:
            table.requires_grad_(False)
        return table

    def load_rows(self, ids: Tensor | np.ndarray, rows: Tensor | np.ndarray) -> None:
        """Sets the row of `ids[i]` to `rows[i]`, and leaves its optimizer state. `rows` may be memory-mapped.

        One worker may call it alone. The others are sure to see the rows after a `store.barrier()`.
        """
        self._load("load_rows", loading.as_ids(ids), rows)

    def delete_rows(self, ids: Tensor | np.ndarray) -> None:
        """Forgets these ids: they read and learn as new ones do. It is called as `load_rows` is."""
        with StoreCall(self.store, "Embedding.delete_rows"):
            loading.delete_rows(self.store.client, self.name, loading.as_ids(ids))

    def prefetch(self, ids: Tensor) -> None:
        """Starts to fetch the rows for a coming `forward(ids)`. It never changes a synchronous result.

        Between a forward and its backward, the fetch starts once that step's gradient has been pushed.
        """
        if self._stand_in is None:
            features.prefetch([(self._lookups, ids)], "Embedding.prefetch")

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in this block keep their gradients, and the next one outside pushes the sum.

        Inside a wrapped module it is not needed: there the table waits for the step.
        """
        before, self._lookups.accumulates = self._lookups.accumulates, True
        try:
            yield
        finally:
            self._lookups.accumulates = before

    def requires_grad_(self, requires_grad: bool = True) -> "_EmbeddingBase":
        self._lookups.set_learning(requires_grad)
        return self

    def ids(self) -> Tensor:
        """The ids that have a row, ascending."""
        if self.num_embeddings is not None:
            return torch.arange(self.num_embeddings)
        with StoreCall(self.store, "Embedding.ids"):
            return torch.from_numpy(state_file.read_rows(self.store.client, self.name, None)[0])

    def to_embedding(self, ids: Tensor | None = None) -> nn.Embedding:
        """A copy whose row `i` is that of `ids[i]`; by default, of `self.ids()[i]`.

        So a growing table's copy does not take its ids. One worker may call this alone.
        """
        may_renumber = ids is None and self.num_embeddings is None
        ids = self.ids() if ids is None else ids
        with StoreCall(self.store, "Embedding.to_embedding"):
            wanted = self._lookups.checked_ids(ids)
            weight = np.empty((len(wanted), self.embedding_dim), np.float32)
            step = max(protocol.BATCH_BYTES // (16 * self.embedding_dim), 1)
            for first in range(0, len(wanted), step):
                query = RowQuery(self.name, wanted[first : first + step])
                weight[first : first + step] = self.store.client.pull_rows([query])[0]
        padding = np.flatnonzero(self.padding_idx is not None and wanted == self.padding_idx)
        weight[padding] = 0
        place = int(padding[0]) if len(padding) else None
        copy = nn.Embedding.from_pretrained(torch.from_numpy(weight), freeze=False, padding_idx=place)
        if may_renumber and not np.array_equal(wanted, np.arange(len(wanted))):
            vars(copy)["renumbers_ids"] = True  # which an export refuses
            self._lookups.warn_once(
                "grows, so its to_embedding() is numbered from 0 and gives wrong rows for raw ids. To serve "
                "it, pass the model as it is to gw.export.triton. If you translate the ids yourself, call "
                "to_embedding(table.ids())"
            )
        return copy

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, store={self.store.type!r}, name={self.name!r}"

    def __participants__(self) -> Sequence[Participant]:
        return [ShardsParticipant(self.store, None if self._is_named else self.name), self._lookups]

    def __step_tables__(self) -> Sequence[StepTable]:
        return [self._lookups] if self.store.client.mode.synchronous else []

    def __is_fusible__(self) -> bool:
        """Whether a collection may look up this table's `__feature__` in place of calling it."""
        is_plain = getattr(self.forward, "__func__", None) in (Embedding.forward, EmbeddingBag.forward)
        return is_plain and self._stand_in is None and not torch_compat.has_hooks(self)

    def __stand_in__(self) -> nn.Module:
        """A copy in plain torch, which gives what this table gives in evaluation."""
        if self.num_embeddings is not None:
            return stand_ins.Lookup(stand_ins.FixedRows(self.to_embedding().weight.data), self.padding_idx)
        ids = self.ids()
        weight = self.to_embedding(nn.functional.pad(ids, (0, 1))).weight.data
        with StoreCall(self.store, "export"):  # a load brings the saved seed, which only the shards know
            seed, std = self.store.client.ask(0, "seed_of", self.name)
        return stand_ins.Lookup(stand_ins.GrownRows(ids, weight, seed, std), self.padding_idx)

    @contextlib.contextmanager
    def __replaced_by__(self, stand_in: nn.Module) -> Iterator[None]:
        """The table stays in its place, so that subclasses, hooks and other references to it still work."""
        self._stand_in = stand_in
        try:
            yield
        finally:
            del self._stand_in  # from among the children
            self._stand_in = None

    def _after_state_dict(self, destination: dict[str, Any], prefix: str, metadata: Any) -> None:
        how = context.part(StateDicts).tables
        if how == "include":
            ids = self.ids()
            destination[f"{prefix}weight"] = self.to_embedding(ids).weight.detach()
            if self.num_embeddings is None:
                destination[f"{prefix}ids"] = ids
        elif how == "warn":
            self._lookups.warn_once(
                "is left out of state_dict(), because its rows are in the store. Save the model with "
                "gw.State, or export it with gw.export.triton"
            )

    def _before_load(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Torch passes a copy of the script's dictionary."""
        if (weight := state_dict.pop(f"{prefix}weight", None)) is not None:
            ids = state_dict.pop(f"{prefix}ids", None) if self.num_embeddings is None else None
            if ids is None and self.num_embeddings is None:
                raise UsageError(f"kv: the growing table {self.name!r} needs 'ids' beside 'weight'")
            # Every worker may get here. No round completes until the last has, and all write the same.
            self._load("load_state_dict", None if ids is None else loading.as_ids(ids), weight)
        elif context.part(StateDicts).tables != "skip":
            self._lookups.warn_once(
                f"keeps its present rows, because what load_state_dict() was given has no '{prefix}weight'. "
                "Save and load the model with gw.State"
            )

    def _load(self, operation: str, ids: np.ndarray | None, rows: Any) -> None:
        """With no ids, `rows` are all of a fixed table."""
        with StoreCall(self.store, f"Embedding.{operation}"):
            loading.require_fit(self.store.client.placement(self.name), ids, rows)
            self._require_zero_padding(ids, rows)
            loading.load_rows(self.store.client, self.name, ids, rows, self.padding_idx)

    def _require_zero_padding(self, ids: np.ndarray | None, rows: Tensor | np.ndarray) -> None:
        """torch's Embedding would give out such a row. Its bags ignore it, as ours do."""
        if self.padding_idx is None or isinstance(self, EmbeddingBag):
            return
        positions = [self.padding_idx] if ids is None else np.flatnonzero(ids == self.padding_idx).tolist()
        if any(rows[position].any() for position in positions):
            raise UsageError(
                f"table {self.name!r} gives zeros for padding_idx={self.padding_idx}, but the row given "
                "for it has other values; set them to zero, or leave padding_idx out"
            )


class Embedding(_EmbeddingBase):
    """Like `nn.Embedding`, but the float32 table lives on the shards of `store`. Every worker builds it.

    Forward pulls the distinct rows. Their gradients are summed over workers, or averaged with
    `reduce="mean"`, and applied by `optimizer`, or else by the store's, or else by a Trainer on the same
    store. Inside the module of a `gw.DistributedOptimizer` or of DDP, a synchronous table is updated at the
    optimizer's step. Any other is updated by each backward pass.

    A row starts normal with deviation `std`, as a function of `seed`, `name` and its id alone. A table that
    is given neither starts unlike every other that exists.

    The id `padding_idx` gives zeros and gets no gradient. A bag leaves it out.

    With `rows=None` any int64 is an id. A row is added when it is first looked up with gradients on, until
    the table, with optimizer state and index, would exceed `max_bytes` (1 GiB) on all shards together.

    With `max_rows` it instead evicts the least recently (`evict="lru"`) or frequently (`"lfu"`) updated rows.
    With `admit_after=k`, an id gets its row in the k-th update that has it. Either makes a bounded table, to
    which only updates add rows, and not those of lookups in `eval()` mode.
    """

    def forward(self, input: Tensor) -> Tensor:
        if self._stand_in is not None:
            return cast(Tensor, self._stand_in(input))
        return features.look_up([self.__feature__(input)], "Embedding.forward")[0]

    def __feature__(self, input: Tensor) -> Feature:
        return Feature(self._lookups, pooling.Pooling(input), self.training)


class EmbeddingBag(_EmbeddingBase):
    """An `Embedding` that pools each bag of ids, as `nn.EmbeddingBag` does."""

    def __init__(
        self,
        rows: int | None,
        dim: int,
        store: KVStore | str = "dist_sync",
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        **options: Any,
    ) -> None:
        if mode not in ("sum", "mean", "max"):
            raise UsageError(f"kv: a bag's mode is sum, mean or max, not {mode!r}")
        super().__init__(rows, dim, store, **options)
        self.mode, self.include_last_offset = mode, bool(include_last_offset)

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        if self._stand_in is not None:
            return cast(Tensor, self._stand_in(input, offsets, per_sample_weights))
        feature = self.__feature__(input, offsets, per_sample_weights)
        return features.look_up([feature], "Embedding.forward")[0]

    @eager
    def __feature__(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Feature:
        try:
            bounds = pooling.bag_bounds(input, offsets, self.include_last_offset)
        except UsageError as error:
            raise UsageError(f"{self.store.settings.label}: kv: the bag {self.name!r} {error}") from None
        return Feature(
            self._lookups, pooling.Pooling(input, bounds, per_sample_weights, self.mode), self.training
        )

    def to_embedding_bag(self, ids: Tensor | None = None) -> nn.EmbeddingBag:
        """`to_embedding`, with this bag's pooling."""
        rows = self.to_embedding(ids)
        bag = nn.EmbeddingBag.from_pretrained(
            rows.weight.data,
            freeze=False,
            mode=self.mode,
            include_last_offset=self.include_last_offset,
            padding_idx=rows.padding_idx,
        )
        if hasattr(rows, "renumbers_ids"):
            vars(bag)["renumbers_ids"] = True
        return bag

    def __stand_in__(self) -> nn.Module:
        lookup = cast(stand_ins.Lookup, super().__stand_in__())
        return stand_ins.BagLookup(lookup, self.mode, self.include_last_offset)


def _padding_id(padding_idx: Any, rows: int | None) -> int | None:
    """As in torch, a negative one counts from the end of a fixed table."""
    if padding_idx is None:
        return None
    limit = rows or 2**63
    if not (isinstance(padding_idx, numbers.Integral) and -limit <= int(padding_idx) < limit):
        raise UsageError(f"kv: an Embedding's padding_idx must be one of its ids, not {padding_idx!r}")
    return int(padding_idx) % rows if rows else int(padding_idx)


def _check_options(rows: Any, dim: Any, std: Any, seed: Any, max_bytes: Any, reduce: Any) -> None:
    if reduce not in ("sum", "mean"):
        raise UsageError(f"kv: an Embedding's reduce is sum or mean, not {reduce!r}")
    for option, value in {"rows": rows, "dim": dim, "max_bytes": max_bytes}.items():
        if (value is not None or option == "dim") and not (isinstance(value, int) and 0 < value < 2**63):
            raise UsageError(f"kv: an Embedding's {option} must be a positive int, not {value!r}")
    if not isinstance(std, int | float) or not 0 <= std < math.inf or not isinstance(seed, int):
        raise UsageError(f"kv: an Embedding needs a std from 0 and an int seed, not {std!r} and {seed!r}")
    if rows is not None and max_bytes is not None:
        raise UsageError("kv: max_bytes caps a table with rows=None; this one has a fixed size")


def _check_bounds(rows: Any, max_bytes: Any, max_rows: Any, evict: Any, admit_after: Any) -> None:
    if max_rows is not None and not (type(max_rows) is int and 0 < max_rows < 2**60):
        raise UsageError(f"kv: an Embedding's max_rows must be a positive int, not {max_rows!r}")
    if not (type(admit_after) is int and 1 <= admit_after <= _MAX_ADMIT_AFTER):
        raise UsageError(
            f"kv: admit_after must be an int from 1 to {_MAX_ADMIT_AFTER:,}, not {admit_after!r}"
        )
    if evict not in EVICTIONS:
        raise UsageError(f"kv: an Embedding's evict is {' or '.join(EVICTIONS)}, not {evict!r}")
    if rows is not None and (max_rows is not None or admit_after > 1):
        raise UsageError(
            "kv: max_rows and admit_after bound a table with rows=None; this one has a fixed size"
        )
    if max_rows is None and evict != "lru":
        raise UsageError(f"kv: evict={evict!r} needs max_rows, without which no row is evicted")
    if max_rows is not None and max_bytes is not None:
        raise UsageError(
            "kv: give max_rows, at which a table evicts, or max_bytes, at which it raises; not both"
        )
