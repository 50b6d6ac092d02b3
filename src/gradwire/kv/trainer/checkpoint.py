"""A Trainer's part in `gw.State`. `storage.shards.StoreCheckpoint` is the contract."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gradwire.errors import UsageError
from gradwire.kv.store.interface import Call
from gradwire.kv.store.sharded import ShardedStore
from gradwire.storage.shards import ShardFile

if TYPE_CHECKING:
    from gradwire.kv.trainer.trainer import Trainer

_UNKNOWN_VERSION = -1


class TrainerCheckpointer:
    """What a Trainer keeps on its worker. It has no shards but its store's, whose calls come first."""

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer

    def settle(self) -> None:
        with Call(self._trainer._store, "checkpoint"):
            self._trainer._set_up()

    def commit(self, number: int) -> None:
        pass

    def suspend(self) -> Any:
        trainer = self._trainer
        if trainer._stager is not None:
            trainer._stager.discard()
        trainer.zero_grad()
        trainer._watch.mark_used()
        self.settle()  # local by now, so a newcomer has the keys and the replica that the survivors have

    def resume(self, facts: Any, number: int | None) -> bool:
        trainer, store = self._trainer, self._trainer._store
        if isinstance(store, ShardedStore) and trainer._uses_keys:
            # Keys that were made after the commit are gone.
            trainer._is_set_up &= trainer._params.keys() <= store._client.placements.keys()
        return True

    def worker_state(self) -> Any:
        trainer = self._trainer
        tracks_edits = trainer._on_store and trainer._store.type != "dist_async"
        return {
            "optimizer": trainer._schedule.state(),
            "replica": trainer._replica and trainer._replica.dump(),
            "has_stepped": trainer._has_stepped,
            "touched": trainer._touched_keys() if tracks_edits else [],
        }

    def load_worker_state(self, state: Any, *, resized: bool) -> None:
        trainer = self._trainer
        with Call(trainer._store, "checkpoint"):
            if bool(state["replica"]) == trainer._on_store:
                raise UsageError(
                    f"the checkpoint's Trainer had update_on_kvstore={not state['replica']}; use that"
                )
            trainer._schedule.load(state["optimizer"])
            if trainer._replica:
                trainer._replica.restore(state["replica"])
            trainer._has_stepped = state["has_stepped"]
            # Loading the model is no edit, but one that had yet to reach the store still is.
            trainer._versions = dict.fromkeys(state["touched"], _UNKNOWN_VERSION)

    def save_shards(self, prefix: str, *, background: bool) -> Callable[[], list[ShardFile]]:
        return list

    def check_shards(self, files: list[ShardFile]) -> None:
        pass

    def load_shards(self, files: list[ShardFile]) -> None:
        pass
