"""A store's part in commits, recoveries and checkpoints, on the workers' side."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from gradwire.collectives import world
from gradwire.errors import UsageError
from gradwire.kv.client.dist_stores import DistStores
from gradwire.kv.optimizers import Optimizer, UpdateSchedule
from gradwire.kv.placement import Key, KeySpec
from gradwire.kv.store import warm_start
from gradwire.kv.store.interface import StoreCall, StoreParticipant
from gradwire.kv.table import contents
from gradwire.kv.table.files import Renames, shard_suffix
from gradwire.runtime.context import context
from gradwire.runtime.participant import STORE, Participant
from gradwire.storage.shards import ShardFile

if TYPE_CHECKING:
    from gradwire.kv.store.sharded import ShardedStore

_log = logging.getLogger("gradwire")


@dataclass
class _Match:
    """How the keys of the checkpoint that is being loaded pair with the store's."""

    renames: Renames = field(default_factory=dict)
    is_warm: bool = False  # and so the files are verified, and need not have every key


@dataclass(frozen=True)
class ShardsParticipant(StoreParticipant):
    """A dist store's shards write files. A one-process store belongs to its worker, as its residuals do.

    An unnamed table's key says only when it was built. So a checkpoint notes its place in the State, and a
    load gives its rows to the table that is in that place now.
    """

    store: "ShardedStore"
    unnamed: Key | None = field(default=None, compare=False)  # the owner's key, if that is an unnamed table
    _places: dict[str, Key] = field(default_factory=dict, compare=False)
    _match: _Match = field(default_factory=_Match, compare=False)
    kind = STORE

    def add_owner(self, path: str, theirs: Participant) -> None:
        if isinstance(theirs, ShardsParticipant) and theirs.unnamed is not None:
            self._places[path] = theirs.unnamed

    def match_saved(self, state: Any) -> None:
        self._match.renames = _renames(state.get("places", {}), self._places)
        saved = self._saved_schedules(state)
        for name, schedule in self.store.schedules().items():
            if name in saved:
                schedule.check(saved[name])
        self._warn_if_without_places(state)

    def salvage(self, state: Any, keys: Any) -> tuple[Any, list[str]]:
        store = self.store
        if store.is_distributed == bool(state["contents"]):
            raise _other_kind(store.type)
        self._warn_if_without_places(state)
        entries = keys if store.is_distributed else state["contents"]["entries"]
        pairing = warm_start.Pairing(
            entries, self._specs(), state.get("places", {}), self._places, store.trainer_keys
        )
        targets = pairing.targets
        self._match.renames = {saved: present for saved, present in targets.items() if saved != present}
        self._match.is_warm, store.restarts_trainers = True, pairing.restarts_trainers
        # A table drops the state of another kernel by itself, at its next update.
        labels = {
            schedule_name(key): f" of {warm_start.label(key, self._places)}" for key in store.own_schedules
        }
        saved, omissions = self._saved_schedules(state), pairing.omissions
        for name, schedule in store.schedules().items():
            if name in saved and (change := other_optimizer(schedule, saved[name])):
                omissions.append(f"the optimizer state{labels.get(name, ' of the store')}: {change}")
                state["optimizers"] = {
                    n: own for n, own in state["optimizers"].items() if self._present_name(n) != name
                }
        residuals = {
            key: own
            for key, own in state["residuals"].items()
            if targets.get(key) == key and key not in pairing.changed
        }
        return state | {"residuals": residuals}, omissions

    def _warn_if_without_places(self, state: Any) -> None:
        if "places" not in state and len(set(self._places.values())) > 1 and self.store.rank == 0:
            _log.warning(
                "gradwire: this checkpoint is too old to say which unnamed table was where, so the tables "
                "%s get their rows in the order in which they were built. Build them in the same order.",
                ", ".join(self._places),
            )

    def leave_generation(self) -> None:
        store = self.store
        with StoreCall(store, "recovery"):
            for reference in store.tables.values():
                if table := reference():
                    table.leave_generation()
            store.compressor.discard_all()
            if store.client.local_shard is None:
                context.part(DistStores).suspend(store.client)

    def settle(self) -> None:
        with StoreCall(self.store, "checkpoint"):
            self.store.client.settle()

    def commit(self, number: int) -> None:
        if self.store.id is not None:
            with StoreCall(self.store, "commit"):
                self.store.client.commit(number)

    def suspend(self) -> Any:
        self.leave_generation()
        return self.store.id and list(self.store.id)

    def roll_back(self, facts: Any, number: int | None) -> bool:
        store, client = self.store, self.store.client
        self.enter_generation()
        store.has_recovered = True
        if client.local_shard is not None:
            return True
        with StoreCall(store, "recovery"):
            store.id = context.part(DistStores).rejoin(world.current().member, client, facts and tuple(facts))
            store.share_rule()
            return client.roll_back(number)

    def worker_state(self) -> Any:
        store, client = self.store, self.store.client
        sent = {"sender": client.sender, "pushes": [*map(list, client.pushes.items())]}
        return {
            "optimizers": {name: schedule.state() for name, schedule in store.schedules().items()},
            "residuals": store.compressor.residuals,
            "contents": None if store.is_distributed else contents.dump(client.local_tables),
            "sent": None if client.mode.synchronous else sent,
            "places": self._places,
            "workers": store.num_workers,
            "means": sorted(store.mean_keys, key=repr),
        }

    def load_worker_state(self, state: Any, *, resized: bool) -> None:
        store, client = self.store, self.store.client
        with StoreCall(store, "checkpoint"):
            if store.is_distributed == bool(state["contents"]):
                raise _other_kind(store.type)
            self._load_schedules(state, resized=resized)
            if (dumped := state["contents"]) and client.local_shard:
                entries, tables = (
                    contents.renamed(dumped["entries"], self._match.renames),
                    client.local_tables,
                )
                with client.local_shard.workers.lock:  # a prefetch may be adding rows
                    contents.restore(tables, dumped | {"entries": entries}, strict=not self._match.is_warm)
            # With other workers, some residuals would be lost and rank 0's would be sent several times.
            residuals = {} if resized and store.is_distributed else state["residuals"]
            store.compressor.residuals = {key: list(map(np.asarray, own)) for key, own in residuals.items()}
            # A replay repeats its pushes' numbers, so shards know them. An added worker has rank 0's state.
            sent = None if client.mode.synchronous else state.get("sent")
            if sent and (not resized or sent["sender"] == client.sender):
                client.sender, client.pushes = sent["sender"], Counter(dict(sent["pushes"]))
            for key in client.versions:
                client.versions[key] += 1

    def save_shards(
        self, prefix: str, *, background: bool, base: Sequence[ShardFile] = ()
    ) -> Callable[[], list[ShardFile]]:
        if not self.store.is_distributed:
            return list
        client = self.store.client
        with StoreCall(self.store, "checkpoint"):
            are_deltas = client.ask_all("start_save", prefix, background, [file.url for file in base])
            links = client.open_side_links()
        suffixes = tuple(shard_suffix(index) for index, is_delta in enumerate(are_deltas) if is_delta)

        def finish() -> list[ShardFile]:
            try:
                files = [ShardFile(*fields) for fields in client.ask_all("finish_save", prefix, links=links)]
            finally:
                for link in links:
                    link.close()
            return files + [file for file in base if file.url.endswith(suffixes)]

        return finish

    def verify_shards(self, files: list[ShardFile]) -> list[contents.Entry]:
        with StoreCall(self.store, "checkpoint"):
            if self.store.is_distributed != bool(files):
                raise _other_kind(self.store.type)
            shares = self.store.client.ask_all("verify", files) if files else []
        return list({entry["key"]: entry for share in shares for entry in share}.values())

    def check_shards(self, files: list[ShardFile]) -> None:
        entries = None if self._match.is_warm else self.verify_shards(files)
        with StoreCall(self.store, "checkpoint"):
            if files and entries is not None:
                contents.require_same_keys(contents.renamed(entries, self._match.renames), self._specs())
            if files:
                self.store.client.ask_all("check_room", files, self._match.renames)

    def load_shards(self, files: list[ShardFile]) -> None:
        if files:
            with StoreCall(self.store, "checkpoint"):
                self.store.client.ask_all("load", files, self._match.renames)

    def _specs(self) -> dict[Key, KeySpec]:
        return {key: placement.spec for key, placement in self.store.client.placements.items()}

    def _present_name(self, saved_name: str) -> str | None:
        """Of a saved optimizer. None if its table is not loaded."""
        for saved, present in self._match.renames.items():
            if schedule_name(saved) == saved_name:
                return None if present is None else schedule_name(present)
        return saved_name

    def _saved_schedules(self, state: Any) -> dict[str | None, Any]:
        return {self._present_name(name): saved for name, saved in state["optimizers"].items()}

    def _load_schedules(self, state: Any, *, resized: bool) -> None:
        store, renames = self.store, self._match.renames
        saved = self._saved_schedules(state)
        loaded = {schedule: saved[name] for name, schedule in store.schedules().items() if name in saved}
        schedules = {key: store.own_schedules.get(key, store.schedule) for key in store.tables}
        tables = {own.optimizer: key for key, own in schedules.items() if own is not None and own in loaded}
        scripts = {optimizer: optimizer.rescale_grad for optimizer in tables}
        for schedule, own in loaded.items():
            counts = [[renames.get(key, key), count] for key, count in own["counts"]]
            schedule.load(own | {"counts": [pair for pair in counts if pair[0] is not None]})
        saved_means = {renames.get(key, key) for key in state.get("means", ())}
        for optimizer, key in tables.items():
            if (key in saved_means) != (
                key in store.mean_keys
            ):  # the saved factor went with the other reduce
                optimizer.rescale_grad = scripts[optimizer]
            elif resized and store.is_distributed and key not in saved_means:
                self._follow_size(optimizer, scripts[optimizer], state.get("workers"))

    def _follow_size(self, optimizer: Optimizer, scripts: float, workers_before: int | None) -> None:
        """Keeps `rescale_grad=1 / gw.size()` true. `scripts` is the value that the load has just replaced.

        All workers must decide alike. A saved 1.0 may or may not be 1 / 1, and what the script gave settles
        that only before any recovery: afterwards, old and new workers have run it at different sizes.
        """
        store, saved = self.store, optimizer.rescale_grad
        workers = store.num_workers
        if workers_before is None or workers_before == 1:  # older checkpoints do not say how many there were
            was_a_mean = saved > 0 and math.isclose(saved * (workers_before or round(1 / saved)), 1)
            is_a_mean = was_a_mean and not store.has_recovered and math.isclose(scripts * workers, 1)
        else:
            is_a_mean = math.isclose(saved * workers_before, 1)
        if is_a_mean:
            optimizer.rescale_grad = 1 / workers
        elif saved != 1 or scripts != 1:
            _log.warning(
                "gradwire: %s: the job now has %d workers, and a table's rescale_grad stays at %g. If it was "
                'computed from the size, leave the size out of it and give the table reduce="mean".',
                store.settings.label,
                workers,
                saved,
            )


def schedule_name(key: Key) -> str:
    """What the optimizer of one table is saved as."""
    return f"key {key!r}"


def other_optimizer(schedule: UpdateSchedule, saved: Any) -> str | None:
    """Says so if the saved state of a schedule is that of another update rule."""
    before = UpdateSchedule(Optimizer(saved["name"], **saved["options"])).kernel
    if (saved["name"], before) == (schedule.optimizer.name, schedule.kernel):
        return None
    return f"it was saved for {before}, not {schedule.kernel}"


def _renames(saved: Mapping[str, Key], present: Mapping[str, Key]) -> dict[Key, Key]:
    """From saved keys to present ones, given both by place. A permutation, so that no two keys collide."""
    moved = warm_start.moved_keys(saved, present)
    displaced = [key for key in moved.values() if key not in moved]
    vacated = [key for key in moved if key not in moved.values()]
    moved.update(zip(displaced, vacated, strict=True))
    return {before: now for before, now in moved.items() if before != now}


def _other_kind(name: str) -> UsageError:
    return UsageError(
        f"this store is {name}, but one-process and dist stores cannot load each other's checkpoints; "
        "use the kind that saved it (a dist store also runs in a lone process)"
    )
