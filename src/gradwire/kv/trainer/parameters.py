"""The inside of a Trainer: one step, from the gradients to the new weights, and what a checkpoint keeps."""

import math
import numbers
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import compress
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from gradwire.collectives import api, world
from gradwire.errors import UsageError
from gradwire.kv.client.client import Client
from gradwire.kv.client.values import Absent, Value
from gradwire.kv.embedding.lookups import TableLookups, push_for_trainer
from gradwire.kv.optimizers import UpdateSchedule
from gradwire.kv.placement import Key
from gradwire.kv.rule import Rule
from gradwire.kv.store import tensors
from gradwire.kv.store.checkpoint import other_optimizer
from gradwire.kv.store.horovod import HorovodStore
from gradwire.kv.store.interface import BaseStore, StoreCall
from gradwire.kv.store.sharded import ShardedStore
from gradwire.kv.trainer.changed_rows import ChangedRows
from gradwire.kv.trainer.early_pushes import EarlyPushes
from gradwire.kv.trainer.gradient_watch import GradientWatch
from gradwire.kv.trainer.local_update import LocalUpdate
from gradwire.runtime import torch_compat
from gradwire.runtime.participant import STORE, Participant
from gradwire.trace.meter import optimizer_step


class _Version(NamedTuple):
    counted: int  # by torch, which misses writes through `.data`
    fingerprint: int | None


_UNKNOWN_VERSION = _Version(-1, None)


class TrainedParameters(Participant):
    """As a participant it has no shards but its store's, whose calls come first."""

    kind = STORE

    def __init__(
        self,
        named: Mapping[str, Tensor],
        schedule: UpdateSchedule,
        store: BaseStore,
        *,
        on_store: bool,
        compresses: bool,
    ) -> None:
        job = world.current()
        self.schedule, self.on_store, self._store = schedule, on_store, store
        first = store.add_trainer(schedule, len(named)) if isinstance(store, ShardedStore) else 0
        self._params = dict(enumerate(named.values(), first))
        self._names = dict(enumerate(named, first))
        self._name = f"kv trainer {job.next_serial('kv trainer')}" if store.is_distributed else ""
        self._watch = GradientWatch(self._params)
        may_have_peers = store.num_workers > 1 or (store.is_distributed and job.settings.elastic)
        self._uses_keys = on_store or may_have_peers or compresses
        self._is_set_up = self._has_stepped = False
        self._local_update: LocalUpdate | None = None
        self._early_pushes: EarlyPushes | None = None
        self._changed_rows = ChangedRows()
        self._versions: dict[int, _Version] = {}  # of the parameters, when they last equalled the store's
        # After `allreduce_grads`, the keys to whose sum this worker added.
        self._reduced: set[int] | None = None
        if not job.is_newcomer:
            self._broadcast_weights()

    def zero_grad(self) -> None:
        for param in self._params.values():
            param.grad = None
        for table in self._followers().values():
            table.zero_grad(set_to_none=True)
        self._reduced = None

    def allreduce_grads(self) -> None:
        if self.holds_sum() and not self._fresh_keys():
            return
        staged = self._collect_staged()
        with StoreCall(self._store, "Trainer.allreduce_grads"):
            self._set_up()
            fresh = self._fresh_keys()
            self._reduce(self._agree(0, fresh)[1], fresh, staged)
            self._watch.mark_used()  # a further backward pass must not add to the sum
            self._reduced = fresh

    @optimizer_step
    def step(self, operation: str, batch_size: float, ignore_stale: bool) -> None:
        reduced = self._reduced if self.holds_sum() else None
        staged = self._collect_staged() if reduced is None else set()
        with StoreCall(self._store, f"Trainer.{operation}"):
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
            if self._local_update is None:
                self._update_on_store(keys, fresh, staged, edited, mean_size)
            else:
                if not self._has_stepped:
                    self._broadcast_weights()  # rank 0 may have loaded others since the constructor
                if reduced is None:
                    self._reduce(keys, fresh, staged)
                for rule, group in self._rules(keys, mean_size):
                    self._local_update.update(group, rule)
            followers = self._followers()
            push_for_trainer(
                (table, self._scaled(self.schedule.rule([*keys, key]), mean_size))
                for key, table in followers.items()
            )
            self.schedule.advance([*keys, *followers])
            self._reduced, self._has_stepped = None, True
            self._watch.mark_used()

    def holds_sum(self) -> bool:
        return self._reduced is not None and not any(self._watch.passes.values())

    def optimizer_states(self) -> tuple[dict[Key, Client], dict[str, UpdateSchedule]]:
        """Who has each key's state, and the schedules, as `state_file` takes them."""
        self._set_up()
        own = self._local_update.client if self._local_update else self._sharded.client
        holders: dict[Key, Client] = dict.fromkeys(self._params, own)
        for key in self._followers():
            holders[key] = self._sharded.client
        return holders, {"main": self.schedule}

    def settle(self) -> None:
        with StoreCall(self._store, "checkpoint"):
            self._set_up()

    def suspend(self) -> None:
        if self._early_pushes is not None:
            self._early_pushes.discard()
        self.zero_grad()
        self._watch.mark_used()
        self.settle()  # local by now, so a newcomer has the keys and the tables that the survivors have

    def roll_back(self, facts: Any, number: int | None) -> bool:
        if isinstance(self._store, ShardedStore) and self._uses_keys:
            # Keys that were made after the commit are gone.
            self._is_set_up &= self._params.keys() <= self._store.client.placements.keys()
        return True

    def worker_state(self) -> Any:
        tracks_edits = self.on_store and self._store.type != "dist_async"
        return {
            "optimizer": self.schedule.state(),
            "replica": self._local_update and self._local_update.dump(),
            "has_stepped": self._has_stepped,
            "touched": self._touched_keys(anywhere=True) if tracks_edits else [],
        }

    def salvage(self, state: Any, keys: Any) -> tuple[Any, list[str]]:
        """Without its state, a Trainer takes the loaded weights for an edit, and sends them to the store."""
        has_lost_keys = isinstance(self._store, ShardedStore) and self._store.restarts_trainers
        problem = other_optimizer(self.schedule, state["optimizer"])
        if bool(state["replica"]) == self.on_store:
            problem = f"it was saved with update_on_kvstore={not self.on_store}"
        elif has_lost_keys or (self._local_update and not self._local_update.fits(state["replica"])):
            problem = "it was saved for other parameters"
        if problem is not None and self.on_store and self._store.type == "dist_async":
            raise UsageError(
                f"the Trainer's state does not fit, since {problem}, and under dist_async it takes no other "
                "weights: load the model alone, before you build the Trainer"
            )
        return (state, []) if problem is None else (None, [f"the Trainer's optimizer state: {problem}"])

    def load_worker_state(self, state: Any, *, resized: bool) -> None:
        with StoreCall(self._store, "checkpoint"):
            if bool(state["replica"]) == self.on_store:
                raise UsageError(
                    f"the checkpoint's Trainer had update_on_kvstore={not state['replica']}; use that"
                )
            self.schedule.load(state["optimizer"])
            if self._local_update:
                self._local_update.restore(state["replica"])
            self._has_stepped = state["has_stepped"]
            self._changed_rows.forget(self._params)
            # Loading the model is no edit, but one that had yet to reach the store still is.
            self._versions = dict.fromkeys(state["touched"], _UNKNOWN_VERSION)

    def _broadcast_weights(self) -> None:
        params = self._params.items() if self._store.num_workers > 1 else ()
        futures = [api.broadcast_async_(p.detach(), name=f"{self._name} {key}") for key, p in params]
        for future in futures:
            future.wait()

    def _collect_staged(self) -> set[int]:
        return self._early_pushes.collect(self._watch.passes) if self._early_pushes else set()

    def _set_up(self) -> None:
        """Put off until first use, so that weights may be loaded or moved after the Trainer is built."""
        if self._is_set_up:
            return
        store = self._store
        if isinstance(store, ShardedStore) and self._uses_keys:
            store.client.join(store.init_keys(dict(self._params.items())))
            if store.client.local_shard is None:
                self._early_pushes = EarlyPushes(store, self._params)
                self._watch.on_gradient = self._early_pushes.on_gradient
        if not self.on_store:
            self._local_update = LocalUpdate(self._params, store.settings)
        self._versions = self._present_versions()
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
        facts = [batch_size, *(key in keys for keys in (fresh, edited) for key in self._params)]
        if self._store.num_workers > 1 and self._store.type != "dist_async":
            own = torch.tensor(facts, dtype=torch.float64, device="cpu")
            facts = api.allreduce(own, "sum", name=self._name).tolist()
            facts[0] /= self._store.num_workers
        keys, count = list(self._params), len(self._params)
        return facts[0], list(compress(keys, facts[1:])), list(compress(keys, facts[1 + count :]))

    def _touched_keys(self, *, anywhere: bool = False) -> list[int]:
        return [
            key
            for key, version in self._versions.items()
            if self._version(key) != version
            or self._changed_rows.was_edited(key, self._params[key], anywhere=anywhere)
        ]

    def _present_versions(self) -> dict[int, _Version]:
        return {key: self._version(key) for key in self._params if self.on_store}

    def _version(self, key: int) -> _Version:
        """`ChangedRows` has the fingerprints of the sparse parameters."""
        param = self._params[key]
        return _Version(
            torch_compat.version(param), None if key in self._changed_rows else tensors.fingerprint(param)
        )

    def _edited_keys(self) -> set[int]:
        """Parameters that the script has changed since the store last wrote them."""
        if not self.on_store:
            return set()
        store, touched = self._sharded, self._touched_keys()
        self._changed_rows.forget(touched)
        if store.type == "dist_async":
            for key in touched:
                param = self._params[key]
                counted = torch_compat.version(param)
                if counted == self._versions[key].counted:  # perhaps a pull into `.data`, which does no harm
                    warnings.warn(
                        f"gradwire: parameter {self._names[key]} was written through .data, but under "
                        "dist_async the servers own the weights, so the next step replaces it with theirs",
                        stacklevel=1,
                    )
                elif (id(param), counted) not in store.last_pulls.get(key, ()):
                    raise UsageError(
                        f"parameter {self._names[key]} was changed in place, but under dist_async the "
                        "servers own the weights; set them before the Trainer's first use, or with gw.State"
                    )
            return set()
        if not touched or store.rank:
            return set()
        stored = {key: torch.empty_like(self._params[key]) for key in touched}
        store.pull_into({key: [tensor] for key, tensor in stored.items()})
        return {key for key in touched if not torch.equal(stored[key], self._params[key])}

    def _update_on_store(
        self, keys: list[int], fresh: set[int], staged: set[int], edited: list[int], batch_size: float
    ) -> None:
        store = self._sharded
        if edited:
            placements = store.client.placements
            weights = {key: tensors.add_up(placements[key], [self._params[key]], "first") for key in edited}
            store.client.push({key: Absent.NOTHING if store.rank else weights[key] for key in edited}, None)
        if store.type == "dist_async":
            # Others may have updated any key, and staleness counts each one's pushes.
            keys = [key for key, param in self._params.items() if param.requires_grad]
        for rule, group in self._rules(keys, batch_size):
            store.send(self._gradients(group, fresh, staged), rule)
        # The first pull covers frozen parameters too: rank 0 may have loaded them after the broadcast.
        pulled = {*keys, *edited} if self._has_stepped else self._params
        lost = self._changed_rows.pull(store, {key: p for key, p in self._params.items() if key in pulled})
        self._versions = self._present_versions()
        for key in lost if store.rank == 0 else ():
            warnings.warn(
                f"gradwire: rows of parameter {self._names[key]} were written through .data, and an update "
                "from another worker has replaced them. Edit a sparse parameter under torch.no_grad()",
                stacklevel=1,
            )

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
        outs: dict[Key, list[Tensor]] = {key: [total] for key, total in totals.items()}
        if isinstance(self._store, HorovodStore):
            tensors.overwrite_all(outs, self._store.sum(outs))
        else:
            self._sharded.send(self._gradients(list(totals), fresh, staged), None)
            self._sharded.pull_into(outs)
        for key, total in totals.items():
            self._params[key].grad = total

    def _gradients(self, keys: list[int], fresh: set[int], staged: set[int]) -> dict[Key, Value]:
        store = self._sharded
        values: dict[Key, Value] = {}
        for key in keys:
            gradient = self._params[key].grad
            if gradient is None or key not in fresh:
                store.compressor.discard(key)
                values[key] = Absent.NOTHING
            else:
                values[key] = Absent.STAGED if key in staged else store.encode(key, [gradient])
        return values

    def _rules(self, keys: list[int], batch_size: float) -> Iterator[tuple[Rule, list[int]]]:
        groups = defaultdict(list)
        for key in keys:
            param = self._params[key]
            groups[getattr(param, "lr_mult", 1), getattr(param, "wd_mult", 1)].append(key)
        rule = self._scaled(self.schedule.rule(keys), batch_size)
        for (lr_mult, wd_mult), group in groups.items():
            rate, wd = rule.learning_rate * float(lr_mult), rule.wd * float(wd_mult)
            yield rule._replace(learning_rate=rate, wd=wd), group

    @staticmethod
    def _scaled(rule: Rule, batch_size: float) -> Rule:
        return rule._replace(rescale_grad=rule.rescale_grad / batch_size)

    def _followers(self) -> dict[Key, TableLookups]:
        """The store's tables that have no other optimizer, if this is the Trainer that updates them."""
        store = self._store
        if not (isinstance(store, ShardedStore) and store.trainer_schedule is self.schedule):
            return {}
        tables = [reference() for reference in store.tables.values()]
        return {own.key: own for own in tables if isinstance(own, TableLookups) and own.follows_trainer}

    @property
    def _sharded(self) -> ShardedStore:
        """For the paths that a horovod store never takes."""
        return cast(ShardedStore, self._store)
