"""The stores that have shards: one in this process, or many in servers or workers."""

import logging
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gradwire.errors import UsageError
from gradwire.job import Settings
from gradwire.kv.client import compression
from gradwire.kv.client.client import Client, RowQuery
from gradwire.kv.client.values import Rows, Value
from gradwire.kv.kernels import rows as row_kernels
from gradwire.kv.optimizers import Optimizer, UpdateSchedule
from gradwire.kv.placement import Key, KeyPlacement
from gradwire.kv.protocol import StoreId
from gradwire.kv.rule import Rule
from gradwire.kv.store import state_file, tensors
from gradwire.kv.store.checkpoint import ShardsParticipant, schedule_name
from gradwire.kv.store.interface import BaseStore, Keys, Path, StoreCall, Tensor, Updater, Values
from gradwire.runtime import torch_compat
from gradwire.runtime.participant import Participant

_log = logging.getLogger("gradwire")


class ShardedStore(BaseStore):
    """Trainers, tables and checkpoints use the members that `KVStore` lacks, inside a `StoreCall`."""

    def __init__(
        self, name: str, settings: Settings, client: Client, store_id: StoreId | None = None
    ) -> None:
        super().__init__(name, settings, distributed=name.startswith("dist"))
        self.client = client
        self.id = store_id
        self._has_short_way = client.mode.synchronous and client.local_shard is None
        self._sum_device = "nccl" if name == "nccl" else "first" if "device" in name else "cpu"
        self.compressor = compression.TwoBitCompressor()
        self._updater: Updater | None = None
        self.schedule: UpdateSchedule | None = None
        # Of the Embeddings that have an optimizer of their own.
        self.own_schedules: dict[Key, UpdateSchedule] = {}
        self.tables: dict[Key, weakref.ref[Participant]] = {}
        self.mean_keys: set[Key] = set()  # of the tables with reduce="mean"
        self.has_recovered = False
        self._trainer_keys = 0
        self.restarts_trainers = False  # whether the last warm start left their keys out
        self._trainer_schedule: weakref.ref[UpdateSchedule] | None = None
        # Under dist_async, the identity and version of the parameters last pulled into. A pull is no edit.
        self.last_pulls: dict[Key, list[tuple[int, int]]] = {}
        # Telling the shards lets them fail a wait for this worker, and free the store after the last one.
        weakref.finalize(self, client.close).atexit = False

    def init(self, key: Keys, value: Values) -> None:
        with StoreCall(self, "init"):
            self.client.join(self.init_keys(self._first_values(key, value)))

    def push(self, key: Keys, value: Values, priority: int = 0) -> None:
        with StoreCall(self, "push"):
            if not self._push_small(key, value):
                self._push(tensors.by_key(key, value))

    def pull(
        self, key: Keys, out: Values | None = None, priority: int = 0, ignore_sparse: bool = True
    ) -> Any:
        with StoreCall(self, "pull"):
            if out is None:
                keys = tensors.checked_keys(key)
                specs = [self.client.placement(one).spec for one in keys]
                made = [torch.empty(spec.shape, dtype=getattr(torch, spec.dtype)) for spec in specs]
                self.pull_into(self._checked_outs(keys, made))
                return made if tensors.is_many(key) else made[0]
            if small := self._small(key, out):
                self._pull_small(*small)
                return None
            outs = self._checked_outs(key, out)
            if ignore_sparse and any(tensor.is_sparse for group in outs.values() for tensor in group):
                _log.warning(
                    "kv pull leaves sparse outputs untouched; use row_sparse_pull or ignore_sparse=False"
                )
                outs = {
                    k: dense for k, group in outs.items() if (dense := [t for t in group if not t.is_sparse])
                }
            self.pull_into(outs)
            return None

    def pushpull(self, key: Keys, value: Values, out: Values | None = None, priority: int = 0) -> None:
        with StoreCall(self, "pushpull"):
            out = value if out is None else out
            if (small := self._small(key, out)) and self._push_small(key, value):
                self._pull_small(*small)
                return
            outs = self._checked_outs(key, out)
            self._push(tensors.by_key(key, value))
            self.pull_into(outs)

    def broadcast(self, key: Keys, value: Values, out: Values, priority: int = 0) -> None:
        with StoreCall(self, "broadcast"):
            values, outs = self._first_values(key, value), tensors.by_key(key, out)
            for one, group in outs.items():
                for tensor in group:
                    tensors.require_shape(tensors.spec_of(one, values[one]), tensor)
            keys = self.init_keys(values)
            if self.client.is_detached:
                tensors.overwrite_all(outs, values)
            else:
                self.pull_into(outs)
            self.client.join(keys)

    def row_sparse_pull(
        self, key: Keys, out: Values | None = None, priority: int = 0, row_ids: Any = None
    ) -> Any:
        with StoreCall(self, "row_sparse_pull"):
            wanted = self._row_requests(key, out, row_ids)
            queries: dict[tuple[Key, int], RowQuery] = {}
            for one, _, ids in wanted:
                if (one, id(ids)) not in queries:
                    queries[one, id(ids)] = RowQuery(one, _ascending_ids(self.client.placement(one), ids))
            pulled = dict(zip(queries, self.client.pull_rows(list(queries.values())), strict=True))
            results = []
            for one, target, ids in wanted:
                spec, where = self.client.placement(one).spec, (one, id(ids))
                result = tensors.sparse_tensor(spec, queries[where].ids, pulled[where])
                if target is not None:
                    tensors.overwrite(target, result)
                results.append(result.to(ids.device) if target is None else target)
            return results if tensors.is_many(key) or len(results) > 1 else results[0]

    def set_optimizer(self, optimizer: Optimizer) -> None:
        schedule = UpdateSchedule(optimizer)
        with StoreCall(self, "set_optimizer"):
            if self.schedule is not None and not self.client.is_detached:
                keys = [key for key in self.client.placements if self._is_governed(key)]
                self.client.reset_states((key, None, 0) for key in keys)
            self.schedule, self._updater = schedule, None
            self.share_rule()

    def set_updater(self, updater: Updater) -> None:
        with StoreCall(self, "set_updater"):
            if self._distributed:
                raise UsageError(
                    f"servers run no code of yours, so {self._name} has no updater; use set_optimizer"
                )
            if not callable(updater):
                raise UsageError(f"an updater is a function of (key, value, stored), not {updater!r}")
            self.schedule, self._updater = None, updater

    def set_gradient_compression(self, compression_params: Mapping[str, Any]) -> None:
        with StoreCall(self, "set_gradient_compression"):
            if not self._distributed and "device" not in self._name:
                raise UsageError(f"a {self._name} store does not compress; use a device or dist store")
            self.compressor.threshold = compression.threshold_of(compression_params)

    def save_optimizer_states(self, fname: Path, dump_optimizer: bool = False) -> None:
        with StoreCall(self, "save_optimizer_states"):
            state_file.save(os.fspath(fname), *self._optimizer_states(), options=dump_optimizer)

    def load_optimizer_states(self, fname: Path) -> None:
        with StoreCall(self, "load_optimizer_states"):
            state_file.load(os.fspath(fname), *self._optimizer_states())

    def barrier(self) -> None:
        with StoreCall(self, "barrier"):
            self.client.ask_all("barrier")
            for key in self.tables:  # another worker may have loaded or deleted rows that were prefetched
                self.client.versions[key] = self.client.versions.get(key, 0) + 1

    def __participants__(self) -> list[Participant]:
        return [ShardsParticipant(self)]

    @property
    def trainer_schedule(self) -> UpdateSchedule | None:
        """That of the first Trainer, which also updates the tables that have no other optimizer."""
        return self._trainer_schedule() if self._trainer_schedule else None

    @property
    def trainer_keys(self) -> range:
        """Empty while no Trainer keeps its parameters here."""
        return range(self._trainer_keys if 0 in self.client.placements else 0)

    def add_trainer(self, schedule: UpdateSchedule, key_count: int) -> int:
        """Gives its first key. Trainers number their parameters on from one another."""
        if self.trainer_schedule is None:
            self._trainer_schedule = weakref.ref(schedule)
        self._trainer_keys += key_count
        return self._trainer_keys - key_count

    def share_rule(self) -> None:
        if self.schedule and not (self.client.mode.synchronous or self.client.is_detached):
            self.client.ask_all("set_rule", self.schedule.rule())

    def schedules(self) -> dict[str, UpdateSchedule]:
        named = {schedule_name(key): schedule for key, schedule in self.own_schedules.items()}
        return named if self.schedule is None else {"main": self.schedule, **named}

    def _optimizer_states(self) -> tuple[dict[Key, Client], dict[str, UpdateSchedule]]:
        if not (schedules := self.schedules()):
            raise UsageError(
                "the store has no optimizer; call set_optimizer, or use the Trainer's own methods"
            )
        return dict.fromkeys(self.client.placements, self.client), schedules

    def _is_governed(self, key: Key) -> bool:
        """Whether the store's optimizer is the one that updates a key."""
        return key not in self.own_schedules and not (isinstance(key, int) and 0 <= key < self._trainer_keys)

    @staticmethod
    def _first_values(key: Keys, value: Values) -> dict[Key, Tensor]:
        grouped = tensors.by_key(key, value)
        for one, group in grouped.items():
            if len(group) > 1:
                raise UsageError(f"key {one!r} has {len(group)} initial values; give one")
        return {one: group[0] for one, group in grouped.items()}

    def init_keys(self, values: Mapping[Key, Tensor]) -> list[Key]:
        """Follow it with `client.join`."""
        specs = [tensors.spec_of(key, tensor) for key, tensor in values.items()]
        is_ignored = self.client.is_detached or self.rank  # in this order, or a spare would wait here
        arrays = [
            None if is_ignored else tensors.host_array(values[spec.key], tensors.stored_dtype(spec))
            for spec in specs
        ]
        self.client.init(specs, arrays)
        return list(values)

    def _checked_outs(self, key: Keys, out: Values) -> dict[Key, list[Tensor]]:
        outs = tensors.by_key(key, out)
        for one, group in outs.items():
            spec = self.client.placement(one).spec
            for tensor in group:
                tensors.require_shape(spec, tensor)
        return outs

    def _small(self, key: Any, value: Any) -> tuple[Key, Tensor, np.ndarray] | None:
        """A call's key, tensor and array, if it moves one small value between processes, and plainly fits.

        Such a call is all overhead, so it has a short way. Any other, and any wrong one, takes the long one.
        """
        if type(key) is list and type(value) is list and len(key) == len(value) == 1:
            key, value = key[0], value[0]
        placement = self.client.placements.get(key) if type(key) is int or type(key) is str else None
        if not (self._has_short_way and placement and placement.is_small and isinstance(value, Tensor)):
            return None
        if (
            not value.is_cpu
            or value.layout is not torch.strided
            or value.dtype is not tensors.stored_dtype(placement.spec)
        ):
            return None
        array = (value.detach() if value.requires_grad else value).numpy()
        fits = array.shape == placement.spec.shape and array.ndim and array.flags.c_contiguous
        return (key, value, array) if fits else None

    def _push_small(self, key: Any, value: Any) -> bool:
        small = self._small(key, value) if self.compressor.threshold is None else None
        if small is None or (self.schedule and small[2].dtype.kind != "f"):
            return False
        key, _, array = small
        self.client.push_small(key, array, self.schedule.rule([key]) if self.schedule else None)
        if self.schedule:
            self.schedule.advance([key])
        return True

    def _pull_small(self, key: Key, out: Tensor, array: np.ndarray) -> None:
        self.client.pull_small(key, array)
        torch.autograd.graph.increment_version(out)

    def pull_into(self, outs: Mapping[Key, Sequence[Tensor]]) -> None:
        placements = self.client.placements
        buffers = {key: tensors.PullBuffer(placements[key].spec, group) for key, group in outs.items()}
        self.client.pull({key: buffer.array for key, buffer in buffers.items()})
        for buffer in buffers.values():
            buffer.deliver()
        for key, group in outs.items() if not self.client.mode.synchronous else ():
            if params := [
                (id(out), torch_compat.version(out)) for out in group if isinstance(out, torch.nn.Parameter)
            ]:
                self.last_pulls[key] = params

    def _push(self, grouped: Mapping[Key, Sequence[Tensor]]) -> None:
        values = {key: self.encode(key, group) for key, group in grouped.items()}
        if self._updater is not None:
            self._call_updater(self._updater, values)
        elif self.schedule is None:
            self.send(values, None)
        else:
            self.send(values, self.schedule.rule(values))
            self.schedule.advance(values)

    def encode(self, key: Key, group: Sequence[Tensor]) -> Value:
        """Checks one key's tensors and makes them one value. Nothing changes until `send`."""
        placement = self.client.placement(key)
        for tensor in group:
            tensors.require_value(placement.spec, tensor)
        compresses = self.compressor.threshold is not None
        if compresses:
            self.compressor.discard(key)
        if not compresses or placement.dtype != np.float32 or any(tensor.is_sparse for tensor in group):
            return tensors.add_up(placement, group, self._sum_device)
        if self._distributed:
            total = np.asarray(tensors.add_up(placement, group, self._sum_device))
            return self.compressor.encode(key, [total])[0]
        arrays = [tensors.host_array(tensor, torch.float32) for tensor in group]
        return compression.decoded_sum(self.compressor.encode(key, arrays))

    def send(self, values: Mapping[Key, Value], rule: Rule | None) -> None:
        for key in values if rule is not None else ():
            if (dtype := self.client.placements[key].dtype).kind != "f":
                raise UsageError(
                    f"key {key!r} holds {dtype}, which no optimizer can update; use another store"
                )
        self.client.push(values, rule)
        self.compressor.commit(values)

    def _call_updater(self, updater: Updater, values: Mapping[Key, Value]) -> None:
        for key, value in values.items():
            table = self.client.local_tables[key]
            spec = table.placement.spec
            if isinstance(value, Rows):
                order = np.argsort(value.ids)
                summed = tensors.sparse_tensor(spec, value.ids[order], value.rows[order])
            else:
                summed = torch.tensor(value).reshape(spec.shape)  # a copy: updaters like to scale in place
            self.client.versions[key] += 1
            updater(key, summed, torch.from_numpy(table.weight).reshape(spec.shape))
            self.compressor.commit([key])

    def _row_requests(
        self, key: Keys, out: Values | None, row_ids: Any
    ) -> list[tuple[Key, Tensor | None, Tensor]]:
        """One key, output and id tensor for each result."""
        keys = tensors.checked_keys(key)
        targets: list[tuple[Key, Tensor | None]] = [(one, None) for one in keys]
        if out is not None:
            targets = [(one, t) for one, group in self._checked_outs(key, out).items() for t in group]
        for one, target in targets:
            spec = self.client.placement(one).spec
            if len(spec.shape) != 2 or spec.max_bytes:
                raise UsageError(f"key {one!r} is {spec.describe()}; only a fixed 2-D key is pulled by rows")
            if target is not None and not (target.is_sparse and target.sparse_dim() == 1):
                raise UsageError(f"key {one!r} needs a row-sparse `out`; leave it out to get a new tensor")
        is_list = isinstance(row_ids, list | tuple) and any(isinstance(ids, Tensor) for ids in row_ids)
        id_tensors = [_id_tensor(ids) for ids in row_ids] if is_list else [_id_tensor(row_ids)]
        if len(id_tensors) == 1:
            id_tensors *= len(targets)
        elif len(targets) == 1 and out is None:
            targets *= len(id_tensors)
        if len(id_tensors) != len(targets):
            raise UsageError(f"row_ids needs one tensor, or {len(targets)}: one for each output")
        return [(one, target, ids) for (one, target), ids in zip(targets, id_tensors, strict=True)]


def _id_tensor(ids: Any) -> Tensor:
    try:
        return torch.as_tensor(ids)
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"row_ids needs a tensor of ids, not {ids!r:.80}") from None


def _ascending_ids(placement: KeyPlacement, ids: Tensor) -> np.ndarray:
    if ids.dtype is torch.bool:
        raise UsageError(f"key {placement.spec.key!r} needs ids, not a mask; use `mask.nonzero()`")
    return row_kernels.ascending(tensors.id_array(placement, ids), placement.rows)
