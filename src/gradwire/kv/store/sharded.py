"""The stores that have shards: one in this process, or many in servers or workers."""

import logging
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from gradwire.errors import UsageError
from gradwire.job import Settings
from gradwire.kv.client import cluster, compression
from gradwire.kv.client.client import Client, RowQuery
from gradwire.kv.client.values import Rows, Value
from gradwire.kv.kernels import rows as row_kernels
from gradwire.kv.optimizers import Optimizer, Schedule, require_optimizer
from gradwire.kv.placement import Key, Placement
from gradwire.kv.protocol import StoreId
from gradwire.kv.rule import Rule
from gradwire.kv.store import state_file, tensors
from gradwire.kv.store.checkpoint import StoreCheckpointer
from gradwire.kv.store.interface import Call, Keys, KVStore, Path, Tensor, Updater, Values
from gradwire.storage.shards import StoreCheckpoint

_log = logging.getLogger("gradwire")


class Follower(Protocol):
    """What a Trainer and a store need of an Embedding."""

    @property
    def _follows_trainer(self) -> bool: ...

    def _push_gradient(self, rule: Rule) -> None: ...

    def _drop_step(self) -> None: ...


class ShardedStore(KVStore):
    """Trainer and Embedding use the underscored members, inside a `Call`."""

    def __init__(
        self, name: str, settings: Settings, client: Client, store_id: StoreId | None = None
    ) -> None:
        super().__init__(name, settings, distributed=name.startswith("dist"))
        self._client = client
        self._id = store_id
        self._has_short_way = client.mode.synchronous and client.local_shard is None
        self._sum_device = "nccl" if name == "nccl" else "first" if "device" in name else "cpu"
        self._compressor = compression.Compressor()
        self._updater: Updater | None = None
        self._schedule: Schedule | None = None
        # Of the Embeddings that have an optimizer of their own.
        self._own_schedules: dict[Key, Schedule] = {}
        self._tables: dict[Key, weakref.ref[Follower]] = {}
        # Trainers number their parameters on from one another. The first one also updates Embeddings.
        self._trainer_keys = 0
        self._trainer_schedule: weakref.ref[Schedule] | None = None
        # Under dist_async, the identity and version of the parameters last pulled into. A pull is no edit.
        self._last_pulls: dict[Key, list[tuple[int, int]]] = {}
        self._checkpointer: weakref.ref[StoreCheckpointer] | None = None  # a cycle would delay the goodbye
        # Telling the shards lets them fail a wait for this worker, and free the store after the last one.
        weakref.finalize(self, client.close).atexit = False

    def init(self, key: Keys, value: Values) -> None:
        with Call(self, "init"):
            self._client.join(self._init(self._first_values(key, value)))

    def push(self, key: Keys, value: Values, priority: int = 0) -> None:
        with Call(self, "push"):
            if not self._push_small(key, value):
                self._push(tensors.by_key(key, value))

    def pull(
        self, key: Keys, out: Values | None = None, priority: int = 0, ignore_sparse: bool = True
    ) -> Any:
        with Call(self, "pull"):
            if out is None:
                keys = tensors.checked_keys(key)
                specs = [self._client.placement(one).spec for one in keys]
                made = [torch.empty(spec.shape, dtype=getattr(torch, spec.dtype)) for spec in specs]
                self._pull(self._checked_outs(keys, made))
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
            self._pull(outs)
            return None

    def pushpull(self, key: Keys, value: Values, out: Values | None = None, priority: int = 0) -> None:
        with Call(self, "pushpull"):
            out = value if out is None else out
            if (small := self._small(key, out)) and self._push_small(key, value):
                self._pull_small(*small)
                return
            outs = self._checked_outs(key, out)
            self._push(tensors.by_key(key, value))
            self._pull(outs)

    def broadcast(self, key: Keys, value: Values, out: Values, priority: int = 0) -> None:
        with Call(self, "broadcast"):
            values, outs = self._first_values(key, value), tensors.by_key(key, out)
            for one, group in outs.items():
                for tensor in group:
                    tensors.require_shape(tensors.spec_of(one, values[one]), tensor)
            keys = self._init(values)
            if self._client.is_detached:
                for one, group in outs.items():
                    for tensor in group:
                        tensors.overwrite(tensor, values[one])
            else:
                self._pull(outs)
            self._client.join(keys)

    def row_sparse_pull(
        self, key: Keys, out: Values | None = None, priority: int = 0, row_ids: Any = None
    ) -> Any:
        with Call(self, "row_sparse_pull"):
            wanted = self._row_requests(key, out, row_ids)
            queries: dict[tuple[Key, int], RowQuery] = {}
            for one, _, ids in wanted:
                if (one, id(ids)) not in queries:
                    queries[one, id(ids)] = RowQuery(one, _ascending_ids(self._client.placement(one), ids))
            pulled = dict(zip(queries, self._client.pull_rows(list(queries.values())), strict=True))
            results = []
            for one, target, ids in wanted:
                spec, where = self._client.placement(one).spec, (one, id(ids))
                result = tensors.sparse_tensor(spec, queries[where].ids, pulled[where])
                if target is not None:
                    tensors.overwrite(target, result)
                results.append(result.to(ids.device) if target is None else target)
            return results if tensors.is_many(key) or len(results) > 1 else results[0]

    def set_optimizer(self, optimizer: Optimizer) -> None:
        schedule = Schedule(require_optimizer(optimizer))
        with Call(self, "set_optimizer"):
            if self._schedule is not None and not self._client.is_detached:
                keys = [key for key in self._client.placements if self._is_governed(key)]
                self._client.reset_states((key, None, 0) for key in keys)
            self._schedule, self._updater = schedule, None
            self._share_rule()

    def set_updater(self, updater: Updater) -> None:
        with Call(self, "set_updater"):
            if self._distributed:
                raise UsageError(
                    f"servers run no code of yours, so {self._name} has no updater; use set_optimizer"
                )
            if not callable(updater):
                raise UsageError(f"an updater is a function of (key, value, stored), not {updater!r}")
            self._schedule, self._updater = None, updater

    def set_gradient_compression(self, compression_params: Mapping[str, Any]) -> None:
        with Call(self, "set_gradient_compression"):
            if not self._distributed and "device" not in self._name:
                raise UsageError(f"a {self._name} store does not compress; use a device or dist store")
            self._compressor.threshold = compression.threshold_of(compression_params)

    def save_optimizer_states(self, fname: Path, dump_optimizer: bool = False) -> None:
        with Call(self, "save_optimizer_states"):
            schedules = self._required_schedules()
            holders = dict.fromkeys(self._client.placements, self._client)
            state_file.save(os.fspath(fname), holders, schedules, options=dump_optimizer)

    def load_optimizer_states(self, fname: Path) -> None:
        with Call(self, "load_optimizer_states"):
            schedules = self._required_schedules()
            state_file.load(os.fspath(fname), dict.fromkeys(self._client.placements, self._client), schedules)

    def barrier(self) -> None:
        with Call(self, "barrier"):
            self._client.ask_all("barrier")

    def _checkpoint_stores(self) -> list[StoreCheckpoint]:
        checkpointer = (self._checkpointer() if self._checkpointer else None) or StoreCheckpointer(self)
        self._checkpointer = weakref.ref(checkpointer)
        return [checkpointer]

    def _leave_generation(self) -> None:
        with Call(self, "recovery"):
            for reference in self._tables.values():
                if (table := reference()) is not None:
                    table._drop_step()
            self._compressor.discard_all()
            if self._client.local_shard is None:
                cluster.suspend_store(self._client)

    def _share_rule(self) -> None:
        if self._schedule and not (self._client.mode.synchronous or self._client.is_detached):
            self._client.ask_all("set_rule", self._schedule.rule())

    def _schedules(self) -> dict[str, Schedule]:
        named = {f"key {key!r}": schedule for key, schedule in self._own_schedules.items()}
        return named if self._schedule is None else {"main": self._schedule, **named}

    def _required_schedules(self) -> dict[str, Schedule]:
        if not (schedules := self._schedules()):
            raise UsageError(
                "the store has no optimizer; call set_optimizer, or use the Trainer's own methods"
            )
        return schedules

    def _is_governed(self, key: Key) -> bool:
        """Whether the store's optimizer is the one that updates a key."""
        return key not in self._own_schedules and not (isinstance(key, int) and 0 <= key < self._trainer_keys)

    @staticmethod
    def _first_values(key: Keys, value: Values) -> dict[Key, Tensor]:
        grouped = tensors.by_key(key, value)
        for one, group in grouped.items():
            if len(group) > 1:
                raise UsageError(f"key {one!r} has {len(group)} initial values; give one")
        return {one: group[0] for one, group in grouped.items()}

    def _init(self, values: Mapping[Key, Tensor]) -> list[Key]:
        return init_keys(self._client, values, sends=self.rank == 0)

    def _checked_outs(self, key: Keys, out: Values) -> dict[Key, list[Tensor]]:
        outs = tensors.by_key(key, out)
        for one, group in outs.items():
            spec = self._client.placement(one).spec
            for tensor in group:
                tensors.require_shape(spec, tensor)
        return outs

    def _small(self, key: Any, value: Any) -> tuple[Key, Tensor, np.ndarray] | None:
        """A call's key, tensor and array, if it moves one small value between processes, and plainly fits.

        Such a call is all overhead, so it has a short way. Any other, and any wrong one, takes the long one.
        """
        if type(key) is list and type(value) is list and len(key) == len(value) == 1:
            key, value = key[0], value[0]
        placement = self._client.placements.get(key) if type(key) is int or type(key) is str else None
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
        small = self._small(key, value) if self._compressor.threshold is None else None
        if small is None or (self._schedule and small[2].dtype.kind != "f"):
            return False
        key, _, array = small
        self._client.push_small(key, array, self._schedule.rule([key]) if self._schedule else None)
        if self._schedule:
            self._schedule.advance([key])
        return True

    def _pull_small(self, key: Key, out: Tensor, array: np.ndarray) -> None:
        self._client.pull_small(key, array)
        torch.autograd.graph.increment_version(out)

    def _pull(self, outs: Mapping[Key, Sequence[Tensor]]) -> None:
        placements = self._client.placements
        landings = {key: tensors.Landing(placements[key].spec, group) for key, group in outs.items()}
        self._client.pull({key: landing.array for key, landing in landings.items()})
        for landing in landings.values():
            landing.deliver()
        for key, group in outs.items() if not self._client.mode.synchronous else ():
            if params := [(id(out), out._version) for out in group if isinstance(out, torch.nn.Parameter)]:
                self._last_pulls[key] = params

    def _push(self, grouped: Mapping[Key, Sequence[Tensor]]) -> None:
        values = {key: self._encode(key, group) for key, group in grouped.items()}
        if self._updater is not None:
            self._call_updater(self._updater, values)
        elif self._schedule is None:
            self._send(values, None)
        else:
            self._send(values, self._schedule.rule(values))
            self._schedule.advance(values)

    def _encode(self, key: Key, group: Sequence[Tensor]) -> Value:
        """Checks one key's tensors and makes them one value. Nothing changes until `_send`."""
        placement = self._client.placement(key)
        for tensor in group:
            tensors.require_value(placement.spec, tensor)
        if self._compressor.threshold is None:
            return tensors.add_up(placement, group, self._sum_device)
        self._compressor.discard(key)
        if placement.dtype != np.float32 or any(tensor.is_sparse for tensor in group):
            return tensors.add_up(placement, group, self._sum_device)
        if self._distributed:
            return self._compressor.encode(
                key, [np.asarray(tensors.add_up(placement, group, self._sum_device))]
            )[0]
        arrays = [tensors.host_array(tensor, torch.float32) for tensor in group]
        return compression.decoded_sum(self._compressor.encode(key, arrays))

    def _send(self, values: Mapping[Key, Value], rule: Rule | None) -> None:
        for key in values if rule is not None else ():
            if (dtype := self._client.placements[key].dtype).kind != "f":
                raise UsageError(
                    f"key {key!r} holds {dtype}, which no optimizer can update; use another store"
                )
        self._client.push(values, rule)
        self._compressor.commit(values)

    def _call_updater(self, updater: Updater, values: Mapping[Key, Value]) -> None:
        for key, value in values.items():
            table = self._client.local_table(key)
            spec = table.placement.spec
            if isinstance(value, Rows):
                order = np.argsort(value.ids)
                summed = tensors.sparse_tensor(spec, value.ids[order], value.rows[order])
            else:
                summed = torch.tensor(value).reshape(spec.shape)  # a copy: updaters like to scale in place
            self._client.versions[key] += 1
            updater(key, summed, torch.from_numpy(table.weight).reshape(spec.shape))
            self._compressor.commit([key])

    def _row_requests(
        self, key: Keys, out: Values | None, row_ids: Any
    ) -> list[tuple[Key, Tensor | None, Tensor]]:
        """One key, output and id tensor for each result."""
        keys = tensors.checked_keys(key)
        targets: list[tuple[Key, Tensor | None]] = [(one, None) for one in keys]
        if out is not None:
            targets = [(one, t) for one, group in self._checked_outs(key, out).items() for t in group]
        for one, target in targets:
            spec = self._client.placement(one).spec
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


def init_keys(client: Client, values: Mapping[Key, Tensor], *, sends: bool = True) -> list[Key]:
    specs = [tensors.spec_of(key, tensor) for key, tensor in values.items()]
    arrays = [tensors.host_array(values[s.key], tensors.stored_dtype(s)) if sends else None for s in specs]
    client.init(specs, arrays)
    return list(values)


def _id_tensor(ids: Any) -> Tensor:
    try:
        return torch.as_tensor(ids)
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"row_ids needs a tensor of ids, not {ids!r:.80}") from None


def _ascending_ids(placement: Placement, ids: Tensor) -> np.ndarray:
    if ids.dtype is torch.bool:
        raise UsageError(f"key {placement.spec.key!r} needs ids, not a mask; use `mask.nonzero()`")
    return row_kernels.ascending(tensors.id_array(placement, ids), placement.rows)
