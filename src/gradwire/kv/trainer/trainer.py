"""Gluon's Trainer for torch parameters."""

import logging
import math
import numbers
import os
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gradwire.collectives import api, async_api, world
from gradwire.errors import UsageError
from gradwire.kv.client.client import Client
from gradwire.kv.client.values import Absent, Value
from gradwire.kv.optimizers import Optimizer, Schedule, require_optimizer
from gradwire.kv.placement import Key
from gradwire.kv.rule import Rule
from gradwire.kv.store import state_file, tensors
from gradwire.kv.store.factory import as_store
from gradwire.kv.store.horovod import HorovodStore
from gradwire.kv.store.interface import Call, KVStore, Path
from gradwire.kv.store.sharded import Follower, ShardedStore
from gradwire.kv.trainer.checkpoint import TrainerCheckpointer
from gradwire.kv.trainer.early_pushes import Stager
from gradwire.kv.trainer.gradients import GradientWatch
from gradwire.kv.trainer.local_update import Replica
from gradwire.storage.shards import StoreCheckpoint
from gradwire.trace.meter import meter, optimizer_step

Params = nn.Module | Mapping[str, Tensor] | Iterable[Tensor] | Iterable[tuple[str, Tensor]]
_log = logging.getLogger("gradwire")


class Trainer:
    """Updates `params` from their gradients, **summed** over workers and divided by the batch size.

    Every worker builds it alike, which copies rank 0's weights to all, and makes the same calls. As in
    Gluon, the first backward pass after a step overwrites `.grad`; later ones add to it. A parameter's
    `lr_mult` and `wd_mult` attributes, if it has them, scale its rate and weight decay.
    """

    def __init__(
        self,
        params: Params,
        optimizer: str | Optimizer,
        optimizer_params: Mapping[str, Any] | None = None,
        kvstore: KVStore | str | None = "device",
        compression_params: Mapping[str, Any] | None = None,
        update_on_kvstore: bool | None = None,
    ) -> None:
        if isinstance(optimizer, str):
            optimizer = Optimizer(optimizer, **optimizer_params or {})
        elif optimizer_params:
            raise UsageError("kv: with an optimizer object, give its options to gw.kv.optimizer instead")
        self._schedule = Schedule(require_optimizer(optimizer))
        named = _named(params)
        job = world.current()
        store = self._store = as_store("local" if kvstore is None else kvstore)
        self._on_store = _updates_on_store(kvstore, store, update_on_kvstore)
        if compression_params is not None:
            store.set_gradient_compression(compression_params)
        if isinstance(kvstore, str) and store.num_workers < job.settings.workers:
            _log.warning("a Trainer on a %s store trains each worker alone; dist_sync joins them", store.type)
        first = store._trainer_keys if isinstance(store, ShardedStore) else 0
        self._params = dict(enumerate(named.values(), first))
        self._names = dict(enumerate(named, first))
        self._name = f"kv trainer {job.next_serial('kv trainer')}" if store._distributed else ""
        self._watch = GradientWatch(self._params)
        may_have_peers = store.num_workers > 1 or (store._distributed and job.settings.elastic)
        self._uses_keys = self._on_store or may_have_peers or compression_params is not None
        self._is_set_up = False
        self._replica: Replica | None = None
        self._stager: Stager | None = None
        self._versions: dict[int, int] = {}  # of the parameters, when they last equalled the store's
        self._has_stepped = False
        # After `allreduce_grads`, the keys to whose sum this worker added.
        self._reduced: set[int] | None = None
        if isinstance(store, ShardedStore):
            store._trainer_keys += len(named)
            if not (store._trainer_schedule and store._trainer_schedule()):
                store._trainer_schedule = weakref.ref(self._schedule)
        on_gpu = any(param.is_cuda for param in named.values())
        meter.facts.update(
            api="kv", kvstore=store.type if store.type.startswith("dist") else None, gpu=on_gpu
        )
        if not job.is_newcomer:
            self._broadcast_weights()

    @property
    def optimizer(self) -> Optimizer:
        return self._schedule.optimizer

    @property
    def learning_rate(self) -> float:
        return float(self.optimizer.learning_rate)

    def set_learning_rate(self, lr: float) -> None:
        """The next step uses it, wherever the update runs. Call it on every worker."""
        self.optimizer.set_learning_rate(lr)

    def zero_grad(self) -> None:
        """Discards the gradients. Needed only to drop backward passes that no step is to use."""
        for param in self._params.values():
            param.grad = None
        self._reduced = None

    def step(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """Sums the gradients and updates. Where workers' batch sizes differ, their mean is the divisor.

        A parameter with no new gradient is an error or, with `ignore_stale_grad`, adds nothing to the sum.
        """
        self._step("step", batch_size, ignore_stale_grad)

    def allreduce_grads(self) -> None:
        """Leaves the unscaled sum in every `.grad`, for `update` to apply."""
        self._require_local_update("allreduce_grads")
        if self._holds_sum() and not self._fresh_keys():
            return
        staged = self._collect_staged()
        with Call(self._store, "Trainer.allreduce_grads"):
            self._set_up()
            fresh = self._fresh_keys()
            self._reduce(self._agree(0, fresh)[1], fresh, staged)
            self._watch.mark_used()  # a further backward pass must not add to the sum
            self._reduced = fresh

    def update(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """The second half of `step`, after `allreduce_grads`."""
        self._require_local_update("update")
        if not self._holds_sum() and self._store.num_workers > 1:
            raise UsageError(
                "kv: Trainer.update would apply this worker's gradient alone; call allreduce_grads"
            )
        self._step("update", batch_size, ignore_stale_grad)

    def save_states(self, fname: Path) -> None:
        """Writes optimizer state, step counts and options, but no weights. One worker may call it alone."""
        with Call(self._store, "Trainer.save_states"):
            state_file.save(os.fspath(fname), self._holders(), {"main": self._schedule}, options=True)

    def load_states(self, fname: Path) -> None:
        """Every worker calls it. The saved learning rate wins."""
        with Call(self._store, "Trainer.load_states"):
            state_file.load(os.fspath(fname), self._holders(), {"main": self._schedule})

    def _checkpoint_stores(self) -> list[StoreCheckpoint]:
        return [*self._store._checkpoint_stores(), TrainerCheckpointer(self)]

    @optimizer_step
    def _step(self, operation: str, batch_size: float, ignore_stale: bool) -> None:
        reduced = self._reduced if self._holds_sum() else None
        staged = self._collect_staged() if reduced is None else set()
        with Call(self._store, f"Trainer.{operation}"):
            size = batch_size.item() if isinstance(batch_size, Tensor) else batch_size
            if not isinstance(size, numbers.Real) or not 0 <= float(size) < math.inf:
                raise UsageError(f"batch_size must be a number from 0, not {batch_size!r}")
            fresh = self._fresh_keys() if reduced is None else reduced
            if not ignore_stale:
                self._require_no_stale(fresh)
            self._set_up()
            mean_size, keys, edited = self._agree(float(size), fresh)
            if not mean_size:
                raise UsageError("batch_size is 0 on every worker; skip the step")
            if self._replica is None:
                self._update_on_store(keys, fresh, staged, edited, mean_size)
            else:
                if not self._has_stepped:
                    self._broadcast_weights()  # rank 0 may have loaded others since the constructor
                if reduced is None:
                    self._reduce(keys, fresh, staged)
                for rule, group in self._rules(keys, mean_size):
                    self._replica.update(group, rule)
            followers = self._followers()
            for key, table in followers.items():
                table._push_gradient(self._scaled(self._schedule.rule([*keys, key]), mean_size))
            self._schedule.advance([*keys, *followers])
            self._reduced, self._has_stepped = None, True
            self._watch.mark_used()

    def _holds_sum(self) -> bool:
        return self._reduced is not None and not any(self._watch.passes.values())

    def _broadcast_weights(self) -> None:
        params = self._params.items() if self._store.num_workers > 1 else ()
        for future in [
            async_api.broadcast_async_(p.detach(), name=f"{self._name} {key}") for key, p in params
        ]:
            future.wait()

    def _collect_staged(self) -> set[int]:
        return self._stager.collect(self._watch.passes) if self._stager else set()

    def _set_up(self) -> None:
        """Put off until first use, so that weights may be loaded or moved after the Trainer is built."""
        if self._is_set_up:
            return
        store = self._store
        if isinstance(store, ShardedStore) and self._uses_keys:
            store._client.join(store._init(dict(self._params.items())))
            if store._client.local_shard is None:
                self._stager = Stager(store, self._params)
                self._watch.on_gradient = self._stager.on_gradient
        if not self._on_store:
            self._replica = Replica(self._params, store._settings)
        self._versions = {key: param._version for key, param in self._params.items()}
        self._is_set_up = True

    def _fresh_keys(self) -> set[int]:
        return {
            key for key, param in self._params.items() if param.requires_grad and self._watch.is_fresh(key)
        }

    def _require_no_stale(self, fresh: set[int]) -> None:
        for key, param in self._params.items():
            if param.requires_grad and key not in fresh:
                raise UsageError(
                    f"parameter {self._names[key]} has had no backward pass since the last step; "
                    "if the model may leave it out, pass ignore_stale_grad=True"
                )

    def _agree(self, batch_size: float, fresh: set[int]) -> tuple[float, list[int], list[int]]:
        """The mean batch size, the keys with a gradient on any worker, and those that rank 0 edited."""
        edited = self._edited_keys()
        facts = [
            batch_size,
            *(key in fresh for key in self._params),
            *(key in edited for key in self._params),
        ]
        if self._store.num_workers > 1 and self._store.type != "dist_async":
            facts = api.allreduce(
                torch.tensor(facts, dtype=torch.float64, device="cpu"), "sum", name=self._name
            ).tolist()
            facts[0] /= self._store.num_workers
        count = len(self._params)
        return (
            facts[0],
            [key for key, is_set in zip(self._params, facts[1 : 1 + count], strict=True) if is_set],
            [key for key, is_set in zip(self._params, facts[1 + count :], strict=True) if is_set],
        )

    def _touched_keys(self) -> list[int]:
        return [key for key, version in self._versions.items() if self._params[key]._version != version]

    def _edited_keys(self) -> set[int]:
        """Parameters that the script has changed since the store last wrote them."""
        store = self._store
        if not (self._on_store and isinstance(store, ShardedStore)):
            return set()
        touched = self._touched_keys()
        if store.type == "dist_async":
            for key in touched:
                if (id(self._params[key]), self._params[key]._version) not in store._last_pulls.get(key, ()):
                    raise UsageError(
                        f"parameter {self._names[key]} was changed in place, but under dist_async the "
                        "servers own the weights; set them before the Trainer's first use, or with gw.State"
                    )
            return set()
        if not touched or store.rank:
            return set()
        stored = {key: torch.empty_like(self._params[key]) for key in touched}
        store._pull({key: [tensor] for key, tensor in stored.items()})
        return {key for key in touched if not torch.equal(stored[key], self._params[key])}

    def _update_on_store(
        self, keys: list[int], fresh: set[int], staged: set[int], edited: list[int], batch_size: float
    ) -> None:
        store = self._sharded_store()
        if edited:
            placements = store._client.placements
            weights = {key: tensors.add_up(placements[key], [self._params[key]], "first") for key in edited}
            store._client.push({key: Absent.NOTHING if store.rank else weights[key] for key in edited}, None)
        if store.type == "dist_async":
            # Others may have updated any key, and staleness counts each one's pushes.
            keys = [key for key, param in self._params.items() if param.requires_grad]
        for rule, group in self._rules(keys, batch_size):
            store._send(self._gradients(group, fresh, staged), rule)
        # The first pull covers frozen parameters too: rank 0 may have loaded them after the broadcast.
        pulled = {*keys, *edited} if self._has_stepped else self._params
        store._pull({key: [param] for key, param in self._params.items() if key in pulled})
        self._versions = {key: param._version for key, param in self._params.items()}

    def _reduce(self, keys: list[int], fresh: set[int], staged: set[int]) -> None:
        if not self._uses_keys:
            return
        totals = {}
        for key in keys:
            param = self._params[key]
            gradient = param.grad if key in fresh else None
            if gradient is not None and gradient.is_sparse:
                if self._store.num_workers == 1:
                    continue
                raise UsageError(
                    f"parameter {self._names[key]} has sparse gradients, which need update_on_kvstore"
                )
            totals[key] = torch.zeros_like(param) if gradient is None else gradient
        if isinstance(self._store, HorovodStore):
            sums = self._store._sum({key: [total] for key, total in totals.items()})
            for key, total in totals.items():
                tensors.overwrite(total, sums[key])
        else:
            store = self._sharded_store()
            store._send(self._gradients(list(totals), fresh, staged), None)
            store._pull({key: [total] for key, total in totals.items()})
        for key, total in totals.items():
            self._params[key].grad = total

    def _gradients(self, keys: list[int], fresh: set[int], staged: set[int]) -> dict[Key, Value]:
        store = self._sharded_store()
        values: dict[Key, Value] = {}
        for key in keys:
            gradient = self._params[key].grad
            if gradient is None or key not in fresh:
                store._compressor.discard(key)
                values[key] = Absent.NOTHING
            else:
                values[key] = Absent.STAGED if key in staged else store._encode(key, [gradient])
        return values

    def _rules(self, keys: list[int], batch_size: float) -> Iterator[tuple[Rule, list[int]]]:
        groups = defaultdict(list)
        for key in keys:
            groups[getattr(self._params[key], "lr_mult", 1), getattr(self._params[key], "wd_mult", 1)].append(
                key
            )
        rule = self._scaled(self._schedule.rule(keys), batch_size)
        for (lr_mult, wd_mult), group in groups.items():
            yield (
                rule._replace(learning_rate=rule.learning_rate * float(lr_mult), wd=rule.wd * float(wd_mult)),
                group,
            )

    @staticmethod
    def _scaled(rule: Rule, batch_size: float) -> Rule:
        return rule._replace(rescale_grad=rule.rescale_grad / batch_size)

    def _followers(self) -> dict[Key, Follower]:
        """The store's Embeddings that have no other optimizer."""
        store = self._store
        if not (isinstance(store, ShardedStore) and store._trainer_schedule):
            return {}
        tables = {
            key: ref() for key, ref in store._tables.items() if store._trainer_schedule() is self._schedule
        }
        return {key: table for key, table in tables.items() if table is not None and table._follows_trainer}

    def _holders(self) -> dict[Key, Client]:
        """Who has each key's optimizer state."""
        self._set_up()
        own = self._replica.client if self._replica else self._sharded_store()._client
        holders: dict[Key, Client] = dict.fromkeys(self._params, own)
        return holders | {key: self._sharded_store()._client for key in self._followers()}

    def _sharded_store(self) -> ShardedStore:
        if not isinstance(self._store, ShardedStore):
            raise UsageError(f"a {self._store.type} store holds no keys")
        return self._store

    def _require_local_update(self, operation: str) -> None:
        if self._on_store:
            raise UsageError(f"kv: Trainer.{operation} needs update_on_kvstore=False; otherwise call step")


def _named(params: Params) -> dict[str, Tensor]:
    """Distinct floating-point parameters, in the order that gives them their keys."""
    items: Iterable[Any] = params.named_parameters() if isinstance(params, nn.Module) else params
    if isinstance(params, Mapping):
        items = sorted(params.items())
    if isinstance(params, Tensor) or not isinstance(items, Iterable):
        raise UsageError(
            f"kv: a Trainer needs a module, or a list or dict of parameters, not a {type(params).__name__}"
        )
    named: dict[int, tuple[str, Tensor]] = {}
    for position, item in enumerate(items):
        name, param = item if isinstance(item, tuple) else (position, item)
        if not (isinstance(param, Tensor) and param.is_leaf and param.layout is torch.strided):
            raise UsageError(f"kv: the Trainer's parameter {name!r} is no dense leaf tensor")
        if param.is_floating_point() or param.requires_grad:
            tensors.spec_of(position, param)
            named.setdefault(
                id(param), (f"{name!r} (number {position})" if name != position else str(name), param)
            )
    return dict(named.values())


def _updates_on_store(given: KVStore | str | None, store: KVStore, wanted: bool | None) -> bool:
    able = given is not None and store.is_capable("optimizer")
    if wanted and not able:
        raise UsageError(f"kv: update_on_kvstore=True needs a store that runs optimizers, not {given!r}")
    if wanted is False and store.type == "dist_async":
        raise UsageError("kv: dist_async has no sum to hand back, so it needs update_on_kvstore=True")
    return able and (store._distributed or not isinstance(given, str)) if wanted is None else wanted
