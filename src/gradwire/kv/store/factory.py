"""Makes a store from its name."""

from typing import cast

from gradwire.collectives import world
from gradwire.errors import UsageError
from gradwire.kv.client.client import Client
from gradwire.kv.client.dist_stores import DistStores
from gradwire.kv.protocol import Mode
from gradwire.kv.store.horovod import HorovodStore
from gradwire.kv.store.interface import BaseStore, KVStore
from gradwire.kv.store.sharded import ShardedStore
from gradwire.runtime.context import context

ONE_PROCESS_NAMES = ("local", "device", "local_allreduce_cpu", "local_allreduce_device", "nccl")
NAMES = (
    *ONE_PROCESS_NAMES,
    "dist",
    "dist_sync",
    "dist_device_sync",
    "dist_sync_device",
    "dist_async",
    "horovod",
)


def create(name: str = "local", *, staleness: int | None = None) -> KVStore:
    """A new, empty store. All workers must create their dist stores in the same order.

    With `staleness=k`, no worker of a `dist_async` store gets more than k steps ahead of the slowest.
    """
    return _create(name, staleness, shares=False)


def _create(name: str, staleness: int | None, *, shares: bool) -> BaseStore:
    if not isinstance(name, str) or name.lower() not in NAMES:
        raise UsageError(f"kv: there is no store {name!r}; choose from {', '.join(NAMES)}")
    name = name.lower()
    if staleness is not None and name != "dist_async":
        raise UsageError(f"kv: staleness is an option of dist_async, not of {name}")
    if staleness is not None and (type(staleness) is not int or not 0 <= staleness < 2**63):
        raise UsageError(f"kv: staleness must be a whole number from 0, not {staleness!r}")
    job = world.current()
    store: BaseStore
    if name == "horovod":
        store = HorovodStore(job.settings)
    elif name in ONE_PROCESS_NAMES:
        store = ShardedStore(name, job.settings, Client.in_process(Mode(), job.settings))
    else:
        stores = context.part(DistStores)
        client, store_id = stores.join(job.member, Mode(name != "dist_async", staleness), shares=shares)
        store = ShardedStore(name, job.settings, client, store_id)
        if shares and client.local_shard is None:
            store.lock = stores.shared_lock
        job.on_shutdown(stores.close_stores)
    job.follow(store)
    return store


def as_store(store: KVStore | str, *, shares: bool = False) -> BaseStore:
    """With `shares`, a new dist store uses the connections of all others that were made so."""
    return cast(BaseStore, store) if isinstance(store, KVStore) else _create(store, None, shares=shares)
