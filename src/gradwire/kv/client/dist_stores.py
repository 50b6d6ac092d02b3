"""Connects a worker to its job's shards: those of the servers or, without any, one inside every worker."""

import sys
import threading
import weakref
from typing import Any

from gradwire.errors import PeerError, UsageError
from gradwire.job import Role
from gradwire.kv.client.client import Client, LinkMaker, Purpose
from gradwire.kv.client.connections import NoLink, RemoteLink, ShardLink
from gradwire.kv.client.sharing import SharedConnection
from gradwire.kv.peers import await_departure
from gradwire.kv.protocol import Mode, StoreId
from gradwire.kv.server.service import ShardService
from gradwire.membership import Member
from gradwire.membership.records import ORDERLY
from gradwire.runtime.context import Stage, context

_NOT_JOINED = (
    "this worker has just joined a running job, and until it reaches gw.elastic it can only set a store up; "
    "move this call into the elastic function"
)
_LEFT_BEHIND = (
    "the job has recovered or changed its size without this store, which is in no gw.State; "
    "add the store, or its Trainer or Embedding, to the State of the elastic function"
)


class DistStores:
    """This worker's dist stores, and the service of its own shards. It outlives `gw.shutdown()`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._next_id: StoreId = (0, 0)
        self._service: ShardService | None = None
        self._clients: weakref.WeakSet[Client] = weakref.WeakSet()
        self._sharers: weakref.WeakSet[Client] = weakref.WeakSet()
        self._shared: weakref.WeakValueDictionary[Any, SharedConnection] = weakref.WeakValueDictionary()
        self.shared_lock = threading.RLock()  # the lock of all stores that share connections

    def join(self, member: Member, mode: Mode, *, shares: bool = False) -> tuple[Client, StoreId | None]:
        """The n-th call of a generation on each worker joins the same store.

        A newcomer's is no store yet, and has no id. It becomes a survivor's through `rejoin`.
        A store that `shares` uses the connections of all others that do.
        """
        settings = member.settings
        if settings.replicas > 1 and not settings.elastic:
            raise UsageError(
                f"{settings.label}: GRADWIRE_REPLICAS is {settings.replicas}, but this job cannot recover "
                "from a loss, and so has no use for copies of its shards; unset it, or start the job with "
                "`gradwire run --max-restarts R`"
            )
        if settings.workers == 1 and not settings.servers and not settings.elastic:
            return Client.in_process(mode, settings), None
        store = None
        if member.is_newcomer:
            client = Client(lambda _: [NoLink(_NOT_JOINED)], settings.rank, mode)
        else:
            store = self._new_id(member)
            client = Client(self._link_maker(member, store, mode, shares), settings.rank, mode)
        self._clients.add(client)
        if shares:
            self._sharers.add(client)
        return client, store

    def suspend(self, client: Client) -> None:
        client.detach(_LEFT_BEHIND)
        if self._service is not None:
            self._service.retire()

    def rejoin(self, member: Member, client: Client, store: StoreId | None) -> StoreId:
        """If only newcomers are left, nobody knows the store's id. A checkpoint must then fill a new one."""
        store = store or self._new_id(member)
        client.attach(
            self._link_maker(member, store, client.mode, client in self._sharers), member.settings.rank
        )
        return store

    def close_stores(self) -> None:
        for client in list(self._clients):
            client.close()

    def _new_id(self, member: Member) -> StoreId:
        with self._lock:
            store = max(self._next_id, (member.generation, 0))
            self._next_id = store[0], store[1] + 1
        return store

    def _link_maker(self, member: Member, store: StoreId, mode: Mode, shares: bool) -> LinkMaker:
        """Starts this worker's service, if the job has no servers."""
        settings = member.settings
        role = Role.SERVER if settings.servers else Role.WORKER
        with self._lock:
            context.on_exit(Stage.STORES, self._finish)
            if role is Role.WORKER:
                self._service = self._service or ShardService(member)
                self._service.advance()

        def open_link(rank: int, purpose: Purpose) -> ShardLink:
            is_main = purpose == "main"
            if not shares:
                return RemoteLink(member, role, rank, store, mode, is_main=is_main)
            key = id(member), settings.generation, rank, mode, purpose
            connection = self._shared.get(key)
            while not (connection and (link := connection.open_link(store, mode, is_main=is_main))):
                carrier = RemoteLink(member, role, rank, None, mode, is_main=is_main)
                connection = self._shared[key] = SharedConnection(carrier)
            return link

        def open_links(purpose: Purpose) -> list[ShardLink]:
            if member.generation != settings.generation:
                raise PeerError(f"generation {settings.generation} of the job has ended")
            links: list[ShardLink] = []
            try:
                for rank in range(settings.counts[role]):
                    links.append(open_link(rank, purpose))
            except BaseException:
                for link in links:
                    link.close(regrouping=settings.elastic)
                raise
            return links

        return open_links

    def _finish(self) -> None:
        """A worker that holds shards outlasts its script, for as long as other workers use them."""
        member = context.member
        if member is None or (hasattr(sys, "last_value") and _has_crashed(member)):
            return
        self.close_stores()
        if self._service is not None:
            # Leaving first turns a collective that waits for this worker into an error, not a deadlock.
            member.leave()
            while self._service.is_needed and not member.ended.wait(0.02):
                pass


def _has_crashed(member: Member) -> bool:
    return await_departure(member, Role.WORKER, member.settings.rank) not in (None, ORDERLY)
