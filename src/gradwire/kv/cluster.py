"""Connects a worker to its job's shards: those of the servers or, without any, one inside every worker."""

import atexit
import os
import sys
import threading
import weakref
from dataclasses import dataclass, field

from gradwire.job import Role
from gradwire.kv.client import Client
from gradwire.kv.links import Link, RemoteLink
from gradwire.kv.protocol import Mode
from gradwire.kv.service import Service, await_departure
from gradwire.membership import Member


@dataclass
class _Process:
    """Outlives `gw.shutdown()`, as the member does."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    stores: int = 0
    service: Service | None = None
    clients: weakref.WeakSet[Client] = field(default_factory=weakref.WeakSet)


_process = _Process()


def join_store(member: Member, mode: Mode) -> Client:
    """The n-th call on each worker joins the same store."""
    settings = member.settings
    if settings.workers == 1 and not settings.servers:
        return Client.in_process(mode, settings)
    with _process.lock:
        store, _process.stores = _process.stores, _process.stores + 1
        if store == 0:
            atexit.register(_finish, member, os.getpid())
        if not settings.servers and _process.service is None:
            _process.service = Service(member)
    role = Role.SERVER if settings.servers else Role.WORKER

    def open_links(is_main: bool) -> list[Link]:
        links: list[Link] = []
        try:
            for rank in range(settings.counts[role]):
                links.append(RemoteLink(member, role, rank, store, mode, is_main=is_main))
        except BaseException:
            for link in links:
                link.close()
            raise
        return links

    client = Client(open_links, settings.rank, mode)
    _process.clients.add(client)
    return client


def close_stores() -> None:
    for client in list(_process.clients):
        client.close()


def _finish(member: Member, pid: int) -> None:
    """A worker that holds shards outlasts its script, for as long as other workers use them."""
    if pid != os.getpid() or (hasattr(sys, "last_value") and _has_crashed(member)):
        return
    close_stores()
    if _process.service is not None:
        # Leaving first turns a collective that waits for this worker into an error, not a deadlock.
        member.leave()
        while _process.service.is_needed and not member.ended.wait(0.02):
            pass


def _has_crashed(member: Member) -> bool:
    return await_departure(member, Role.WORKER, member.settings.rank) not in (None, "exited")
