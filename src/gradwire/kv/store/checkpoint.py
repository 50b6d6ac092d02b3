"""A store's part in commits, recoveries and checkpoints, on the workers' side."""

from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from gradwire.collectives import world
from gradwire.errors import UsageError
from gradwire.kv.client.cluster import Cluster
from gradwire.kv.store.interface import StoreCall, StoreParticipant
from gradwire.kv.table import contents
from gradwire.runtime.context import context
from gradwire.runtime.participant import STORE
from gradwire.storage.shards import ShardFile

if TYPE_CHECKING:
    from gradwire.kv.store.sharded import ShardedStore


class ShardsParticipant(StoreParticipant):
    """A dist store's shards write files. A one-process store belongs to its worker, as its residuals do."""

    store: "ShardedStore"
    kind = STORE

    def leave_generation(self) -> None:
        store = self.store
        with StoreCall(store, "recovery"):
            for reference in store.tables.values():
                if table := reference():
                    table.leave_generation()
            store.compressor.discard_all()
            if store.client.local_shard is None:
                context.part(Cluster).suspend(store.client)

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
        if client.local_shard is not None:
            return True
        with StoreCall(store, "recovery"):
            store.id = context.part(Cluster).rejoin(world.current().member, client, facts and tuple(facts))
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
        }

    def load_worker_state(self, state: Any, *, resized: bool) -> None:
        store, client = self.store, self.store.client
        with StoreCall(store, "checkpoint"):
            if store.is_distributed == bool(state["contents"]):
                raise _other_kind(store.type)
            for name, schedule in store.schedules().items():
                if name in state["optimizers"]:
                    schedule.load(state["optimizers"][name])
            if state["contents"] and client.local_shard:
                with client.local_shard.workers.changed:  # a prefetch may be adding rows
                    contents.restore(client.local_tables, state["contents"])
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
                entries = [entry for share in client.ask_all("verify", files) for entry in share]
                contents.require_same_keys(entries, {key: own.spec for key, own in client.placements.items()})
                client.ask_all("check_room", files)

    def load_shards(self, files: list[ShardFile]) -> None:
        if files:
            with StoreCall(self.store, "checkpoint"):
                self.store.client.ask_all("load", files)


def _other_kind(name: str) -> UsageError:
    return UsageError(
        f"this store is {name}, but one-process and dist stores cannot load each other's checkpoints; "
        "use the kind that saved it (a dist store also runs in a lone process)"
    )
