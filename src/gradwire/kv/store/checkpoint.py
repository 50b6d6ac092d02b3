"""A store's part in `gw.State`, on the workers' side. `storage.shards.StoreCheckpoint` is the contract."""

from collections import Counter
from collections.abc import Callable, Container
from typing import TYPE_CHECKING, Any

import numpy as np

from gradwire.collectives import world
from gradwire.errors import UsageError
from gradwire.kv.client import cluster
from gradwire.kv.placement import Key
from gradwire.kv.server.shard import Shard
from gradwire.kv.store.interface import Call
from gradwire.kv.table import contents
from gradwire.storage.shards import ShardFile

if TYPE_CHECKING:
    from gradwire.kv.store.sharded import ShardedStore


class StoreCheckpointer:
    """A dist store's shards write files. A one-process store belongs to its worker, as its residuals do."""

    def __init__(self, store: "ShardedStore") -> None:
        self._store = store

    def settle(self) -> None:
        with Call(self._store, "checkpoint"):
            self._store._client.settle()

    def commit(self, number: int) -> None:
        if self._store._id is not None:
            with Call(self._store, "commit"):
                self._store._client.commit(number)

    def suspend(self) -> Any:
        self._store._leave_generation()
        return self._store._id and list(self._store._id)

    def resume(self, facts: Any, number: int | None) -> bool:
        store, client = self._store, self._store._client
        store._enter_generation()
        if client.local_shard is not None:
            return True
        with Call(store, "recovery"):
            member = world.current().member
            # If only newcomers are left, nobody knows the store. A checkpoint must fill a new one.
            store._id = cluster.new_store_id(member) if facts is None else (facts[0], facts[1])
            cluster.rejoin_store(member, client, store._id)
            store._share_rule()
            return client.roll_back(number)

    def worker_state(self) -> Any:
        store, client = self._store, self._store._client
        shard = None if store._distributed else client.local_shard
        sent = {"sender": client.sender, "pushes": [*map(list, client.pushes.items())]}
        return {
            "optimizers": {name: schedule.state() for name, schedule in store._schedules().items()},
            "residuals": store._compressor.residuals,
            "contents": shard and dump(shard),
            "sent": None if client.mode.synchronous else sent,
        }

    def load_worker_state(self, state: Any, *, resized: bool) -> None:
        store, client = self._store, self._store._client
        with Call(store, "checkpoint"):
            if store._distributed == bool(state["contents"]):
                raise _other_kind(store.type)
            for name, schedule in store._schedules().items():
                if name in state["optimizers"]:
                    schedule.load(state["optimizers"][name])
            if state["contents"] and client.local_shard:
                restore(client.local_shard, state["contents"])
            # With other workers, some residuals would be lost and rank 0's would be sent several times.
            residuals = {} if resized and store._distributed else state["residuals"]
            store._compressor.residuals = {key: list(map(np.asarray, own)) for key, own in residuals.items()}
            # A replay repeats its pushes' numbers, so shards know them. An added worker has rank 0's state.
            sent = None if client.mode.synchronous else state.get("sent")
            if sent and (not resized or sent["sender"] == client.sender):
                client.sender, client.pushes = sent["sender"], Counter(dict(sent["pushes"]))
            for key in client.versions:
                client.versions[key] += 1

    def save_shards(self, prefix: str, *, background: bool) -> Callable[[], list[ShardFile]]:
        if not self._store._distributed:
            return list
        client = self._store._client
        with Call(self._store, "checkpoint"):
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
        client = self._store._client
        with Call(self._store, "checkpoint"):
            if self._store._distributed != bool(files):
                raise _other_kind(self._store.type)
            if files:
                entries = [entry for share in client.ask_all("verify", files) for entry in share]
                contents.require_same_keys(entries, {key: own.spec for key, own in client.placements.items()})
                client.ask_all("check_room", files)

    def load_shards(self, files: list[ShardFile]) -> None:
        if files:
            with Call(self._store, "checkpoint"):
                self._store._client.ask_all("load", files)


def _other_kind(name: str) -> UsageError:
    return UsageError(
        f"this store is {name}, but one-process and dist stores cannot load each other's checkpoints; "
        "use the kind that saved it (a dist store also runs in a lone process)"
    )


def dump(shard: Shard, without_weights: Container[Key] = ()) -> dict[str, Any]:
    """Views of all that a shard in this process holds."""
    entries, arrays = contents.export(shard.tables, without_weights)
    return {"entries": entries, "arrays": arrays}


def restore(shard: Shard, dumped: dict[str, Any]) -> None:
    entries = dumped["entries"]
    with shard.roster.changed:
        contents.require_same_keys(
            entries, {key: table.placement.spec for key, table in shard.tables.items()}
        )
        for entry in entries:
            contents.require_room(shard.tables[entry["key"]], entry, entry["rows"])
        contents.prepare(shard.tables, entries)
        arrays = sorted(dumped["arrays"].items(), key=lambda item: not item[0].endswith(".ids"))
        contents.absorb(shard.tables, entries, ((name, np.asarray(array)) for name, array in arrays))
