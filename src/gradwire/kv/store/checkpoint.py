"""A store's part in commits, recoveries and checkpoints, on the workers' side."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from gradwire.collectives import world
from gradwire.errors import UsageError
from gradwire.kv.client.dist_stores import DistStores
from gradwire.kv.optimizers import Optimizer
from gradwire.kv.placement import Key
from gradwire.kv.store.interface import StoreCall, StoreParticipant
from gradwire.kv.table import contents
from gradwire.runtime.context import context
from gradwire.runtime.participant import STORE, Participant
from gradwire.storage.shards import ShardFile

if TYPE_CHECKING:
    from gradwire.kv.store.sharded import ShardedStore

_log = logging.getLogger("gradwire")


@dataclass(frozen=True)
class ShardsParticipant(StoreParticipant):
    """A dist store's shards write files. A one-process store belongs to its worker, as its residuals do.

    An unnamed table's key says only when it was built. So a checkpoint notes its place in the State, and a
    load gives its rows to the table that is in that place now.
    """

    store: "ShardedStore"
    unnamed: Key | None = field(default=None, compare=False)  # the owner's key, if that is an unnamed table
    _places: dict[str, Key] = field(default_factory=dict, compare=False)
    _renames: dict[Key, Key] = field(default_factory=dict, compare=False)
    kind = STORE

    def add_owner(self, path: str, theirs: Participant) -> None:
        if isinstance(theirs, ShardsParticipant) and theirs.unnamed is not None:
            self._places[path] = theirs.unnamed

    def match_saved(self, state: Any) -> None:
        self._renames.clear()
        self._renames.update(_renames(state.get("places", {}), self._places))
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
                entries = contents.renamed(dumped["entries"], self._renames)
                with client.local_shard.workers.changed:  # a prefetch may be adding rows
                    contents.restore(client.local_tables, dumped | {"entries": entries})
            # With other workers, some residuals would be lost and rank 0's would be sent several times.
            residuals = {} if resized and store.is_distributed else state["residuals"]
            store.compressor.residuals = {key: list(map(np.asarray, own)) for key, own in residuals.items()}
            # A replay repeats its pushes' numbers, so shards know them. An added worker has rank 0's state.
            sent = None if client.mode.synchronous else state.get("sent")
            if sent and (not resized or sent["sender"] == client.sender):
                client.sender, client.pushes = sent["sender"], Counter(dict(sent["pushes"]))
            for key in client.versions:
                client.versions[key] += 1

    def save_shards(self, prefix: str, *, background: bool) -> Callable[[], list[ShardFile]]:
        if not self.store.is_distributed:
            return list
        client = self.store.client
        with StoreCall(self.store, "checkpoint"):
            client.ask_all("start_save", prefix, background)
            links = client.open_side_links()

        def finish() -> list[ShardFile]:
            try:
                return [ShardFile(*fields) for fields in client.ask_all("finish_save", prefix, links=links)]
            finally:
                for link in links:
                    link.close()

        return finish

    def check_shards(self, files: list[ShardFile]) -> None:
        client = self.store.client
        with StoreCall(self.store, "checkpoint"):
            if self.store.is_distributed != bool(files):
                raise _other_kind(self.store.type)
            if files:
                shares = client.ask_all("verify", files, self._renames)
                entries = [entry for share in shares for entry in share]
                contents.require_same_keys(entries, {key: own.spec for key, own in client.placements.items()})
                client.ask_all("check_room", files, self._renames)

    def load_shards(self, files: list[ShardFile]) -> None:
        if files:
            with StoreCall(self.store, "checkpoint"):
                self.store.client.ask_all("load", files, self._renames)

    def _load_schedules(self, state: Any, *, resized: bool) -> None:
        store, renames = self.store, self._renames
        schedules = {key: store.own_schedules.get(key, store.schedule) for key in store.tables}
        tables = {own.optimizer: key for key, own in schedules.items() if own is not None}
        scripts = {optimizer: optimizer.rescale_grad for optimizer in tables}
        saved_names = {schedule_name(present): schedule_name(saved) for saved, present in renames.items()}
        for name, schedule in store.schedules().items():
            if (saved := state["optimizers"].get(saved_names.get(name, name))) is not None:
                counts = [[renames.get(key, key), count] for key, count in saved["counts"]]
                schedule.load(saved | {"counts": counts})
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


def _renames(saved: Mapping[str, Key], present: Mapping[str, Key]) -> dict[Key, Key]:
    """From saved keys to present ones, given both by place. A permutation, so that no two keys collide."""
    moved: dict[Key, Key] = {}
    for place, key in saved.items():
        if place in present and key not in moved and present[place] not in moved.values():
            moved[key] = present[place]
    displaced = [key for key in moved.values() if key not in moved]
    vacated = [key for key in moved if key not in moved.values()]
    moved.update(zip(displaced, vacated, strict=True))
    return {before: now for before, now in moved.items() if before != now}


def _other_kind(name: str) -> UsageError:
    return UsageError(
        f"this store is {name}, but one-process and dist stores cannot load each other's checkpoints; "
        "use the kind that saved it (a dist store also runs in a lone process)"
    )
