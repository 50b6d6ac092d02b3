"""Connects a worker to its job's shards: those of the servers or, without any, one inside every worker."""

import sys
import threading
import weakref
from dataclasses import dataclass, field

from gradwire.errors import PeerError
from gradwire.job import Role
from gradwire.kv.client.client import Client, LinkMaker
from gradwire.kv.client.connections import Link, NoLink, RemoteLink
from gradwire.kv.protocol import Mode, StoreId
from gradwire.kv.server.service import Service, await_departure
from gradwire.membership import Member
from gradwire.runtime.context import Stage, context

_NOT_JOINED = (
    "this worker has just joined a running job, and until it reaches gw.elastic it can only set a store up; "
    "move this call into the elastic function"
)
_LEFT_BEHIND = (
    "the job has recovered or changed its size without this store, which is in no gw.State; "
    "add the store, or its Trainer or Embedding, to the State of the elastic function"
)


@dataclass
class _Process:
    """Outlives `gw.shutdown()`, as the member does."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    next_id: StoreId = (0, 0)
    service: Service | None = None
    clients: weakref.WeakSet[Client] = field(default_factory=weakref.WeakSet)


_process = _Process()


def join_store(member: Member, mode: Mode) -> tuple[Client, StoreId | None]:
    """The n-th call of a generation on each worker joins the same store.

    A newcomer's is no store yet, and has no id. It becomes a survivor's through `rejoin_store`.
    """
    settings = member.settings
    if settings.workers == 1 and not settings.servers and not settings.elastic:
        return Client.in_process(mode, settings), None
    store = None
    if member.is_newcomer:
        client = Client(lambda _: [NoLink(_NOT_JOINED)], settings.rank, mode)
    else:
        store = new_store_id(member)
        client = Client(_link_maker(member, store, mode), settings.rank, mode)
    _process.clients.add(client)
    return client, store


def new_store_id(member: Member) -> StoreId:
    with _process.lock:
        store = max(_process.next_id, (member.generation, 0))
        _process.next_id = store[0], store[1] + 1
    return store


def suspend_store(client: Client) -> None:
    client.detach(_LEFT_BEHIND)
    if _process.service is not None:
        _process.service.retire()


def rejoin_store(member: Member, client: Client, store: StoreId) -> None:
    client.attach(_link_maker(member, store, client.mode), member.settings.rank)


def _link_maker(member: Member, store: StoreId, mode: Mode) -> LinkMaker:
    """Starts this worker's service, if the job has no servers."""
    settings = member.settings
    role = Role.SERVER if settings.servers else Role.WORKER
    with _process.lock:
        context.on_exit(Stage.STORES, _finish)
        if role is Role.WORKER:
            _process.service = _process.service or Service(member)
            _process.service.advance()

    def open_links(is_main: bool) -> list[Link]:
        if member.generation != settings.generation:
            raise PeerError(f"generation {settings.generation} of the job has ended")
        links: list[Link] = []
        try:
            for rank in range(settings.counts[role]):
                links.append(RemoteLink(member, role, rank, store, mode, is_main=is_main))
        except BaseException:
            for link in links:
                link.close(regrouping=settings.elastic)
            raise
        return links

    return open_links


def close_stores() -> None:
    for client in list(_process.clients):
        client.close()


def _finish() -> None:
    """A worker that holds shards outlasts its script, for as long as other workers use them."""
    member = context.member
    if member is None or (hasattr(sys, "last_value") and _has_crashed(member)):
        return
    close_stores()
    if _process.service is not None:
        # Leaving first turns a collective that waits for this worker into an error, not a deadlock.
        member.leave()
        while _process.service.is_needed and not member.ended.wait(0.02):
            pass


def _has_crashed(member: Member) -> bool:
    return await_departure(member, Role.WORKER, member.settings.rank) not in (None, "exited")
