"""Serves shards to workers. Runs in a server, or inside a worker."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from gradwire.errors import Error, MismatchError, PeerError, ProtocolError
from gradwire.job import Role
from gradwire.kv import protocol
from gradwire.kv.peers import FEWER_STORES, address_key, await_departure, require_descriptors
from gradwire.kv.protocol import Mode, StoreId
from gradwire.kv.server.connection import WorkerConnection
from gradwire.kv.server.loop import ServingLoop
from gradwire.kv.server.replicas.copies import FormerShard
from gradwire.kv.server.replicas.deltas import Place
from gradwire.kv.server.replicas.keeper import Keeper
from gradwire.kv.server.replicas.links import KeeperLinks
from gradwire.kv.server.replicas.replicator import Replicator
from gradwire.kv.server.shard import Shard
from gradwire.kv.server.sharing import SharedLinks
from gradwire.kv.server.workers import MustWait
from gradwire.kv.shared_memory import SharedWeights
from gradwire.membership import Member, MemberRecord
from gradwire.membership.records import ORDERLY
from gradwire.runtime.blocked import Line
from gradwire.wire import Connection, Listener, SharedMemory

_HELLO_TIMEOUT_S = 60.0
_FAREWELLS = {True: "left the store", False: "left to recover from a loss"}  # by whether it is for good
_log = logging.getLogger("gradwire")


@dataclass
class _HostedStore:
    """This process's part in one store, for one generation."""

    id: StoreId
    shard: Shard
    weights: SharedWeights | None = None
    connected: set[int] = field(default_factory=set)  # the workers whose main link is open
    connections: list[Connection] = field(default_factory=list)  # that of each open link


@dataclass
class _Caller:
    """The worker at the other end of a connection."""

    connection: Connection
    worker: int
    generation: int
    links: dict[int, tuple[_HostedStore, bool]] = field(default_factory=dict)  # and whether each is main


@dataclass
class _Session:
    connection: Connection
    take_turn: Callable[["_Session"], bool]
    greeted: tuple[WorkerConnection, _Caller] | None = None

    def serve(self) -> bool:
        return self.take_turn(self)


class ShardService:
    """Holds this process's shard of every store.

    A server's follows the job's generations by itself. A worker calls `retire` and `advance`.
    """

    def __init__(self, member: Member) -> None:
        self._member = member
        self._changed = threading.Condition(threading.Lock())
        self._stores: dict[StoreId, _HostedStore] = {}
        self._retired: dict[StoreId, _HostedStore] = {}  # those with a commit, until their workers are back
        settings = member.settings
        self._generation: int | None = settings.generation
        self._keeper = Keeper(member) if settings.replicas > 1 else None
        self._keeper_links = KeeperLinks(member)
        self._loop = ServingLoop()
        self._listener = Listener(
            settings.secret,
            address=settings.bind_address,
            generation=settings.generation,
            limits=protocol.LIMITS,
            on_connection=self._start_serving,
        )
        self.endpoint = self._listener.endpoint
        self._subscriptions = [member.subscribe(Role.WORKER, self._on_news)]
        if settings.role is Role.SERVER:
            self._subscriptions.append(member.on_generation(lambda _: self.advance()))
        self._announce()

    @property
    def is_needed(self) -> bool:
        """Whether some worker may still use a shard here."""
        return bool(self._stores)

    def close(self) -> None:
        for unsubscribe in self._subscriptions:
            unsubscribe()
        self._listener.close()
        self._loop.close()
        if self._keeper:
            self._keeper.close()

    def retire(self) -> None:
        """Ends this generation's connections. On return, none of them can touch a table any more."""
        self._keeper_links.close()  # a shard that waits on one holds its lock
        if self._keeper:
            self._keeper.retire()
        with self._changed:
            stores, self._stores, self._generation = list(self._stores.values()), {}, None
            for store in stores:
                for connection in store.connections:
                    connection.interrupt()
                for worker in range(store.shard.workers.count):
                    store.shard.workers.depart(worker, "is of a past generation", orderly=False)
            # With its connection ended and its waits failed, a session has only work of its own to finish.
            self._changed.wait_for(lambda: not any(store.connections for store in stores))
            self._retired.update({store.id: store for store in stores if store.shard.has_commit})

    def advance(self) -> None:
        """Serves the member's present generation, and no other."""
        generation = self._member.generation
        if generation != self._generation:
            self.retire()
            if self._keeper:
                self._keeper_links = KeeperLinks(self._member)
                self._hand_over_displaced(self._keeper)
                self._keeper.advance(generation)
            self._generation = self._listener.generation = generation
            if self._member.settings.role is Role.WORKER:  # a server's key outlasts a generation
                self._announce()

    @property
    def _place(self) -> Place:
        settings = self._member.settings
        return Place(settings.rank, settings.counts[settings.role])

    def _hand_over_displaced(self, keeper: Keeper) -> None:
        """The shards that this worker will not serve again may be the last copies of their rows.

        An asynchronous one cannot return to a commit, so it is no copy of any.
        """
        for store in list(self._retired.values()):
            shard = store.shard
            place = Place(shard.index, shard.shard_count)
            if place != self._place and shard.mode.synchronous:
                keeper.take_over(store.id, place, FormerShard(shard.tables, shard.journal))
                del self._retired[store.id]

    def _announce(self) -> None:
        settings = self._member.settings
        if self._keeper:
            self._keeper.announce()
        self._member.put(address_key(settings.role, settings.rank), list(self.endpoint))

    def _start_serving(self, connection: Connection) -> None:
        try:
            self._loop.add(_Session(connection, self._take_turn))
        except RuntimeError:
            label = self._member.settings.label
            refusal = Error(f"{label} cannot start another thread; raise `ulimit -u`, {FEWER_STORES}")
            with connection, contextlib.suppress(Error):
                for descriptor in connection.receive_head(1.0).descriptors:  # the greeting comes first
                    os.close(descriptor)
                connection.send([protocol.pack_error(refusal), None, [], {}])

    def _take_turn(self, session: _Session) -> bool:
        connection = session.connection
        is_new = session.greeted is None
        try:
            served, caller = session.greeted = session.greeted or self._greet(connection)
        except Exception as error:
            with connection, contextlib.suppress(Error):
                connection.send([protocol.pack_error(error), None, [], {}])
            return False
        how, orderly = None, False
        try:
            if is_new:
                served.welcome()
                if not connection.has_buffered:
                    return True
            if caller.generation == self._generation:
                if (is_for_good := served.serve()) is None:
                    return True
                how, orderly = _FAREWELLS[is_for_good], is_for_good
        except MustWait:
            raise
        except Exception as error:
            if not isinstance(error, PeerError) and caller.generation == self._generation:
                how = f"sent a frame that was refused ({error})"
                _log.warning("%s: worker %d %s", self._member.settings.label, served.worker, how)
        served.line.close()
        with connection:
            self._release(caller, list(caller.links), how, orderly=orderly)
        return False

    def _greet(self, connection: Connection) -> tuple[WorkerConnection, _Caller]:
        hello = connection.receive_head(_HELLO_TIMEOUT_S)
        memories = [SharedMemory(descriptor) for descriptor in hello.descriptors]
        version, generation, store_id, worker, is_main, mode, line = hello.header
        if version != protocol.VERSION or hello.sizes or not isinstance(worker, int):
            raise ProtocolError("the greeting is not that of a worker of this version")
        require_descriptors(self._member.settings.label)
        caller, memory = _Caller(connection, worker, generation), memories[0] if memories else None
        connection.peer = f"worker {worker}"
        if store_id is None:
            links = SharedLinks(
                lambda *link: self._admit(caller, *link).shard,
                lambda link, for_good: self._release(caller, [link], _FAREWELLS[for_good], orderly=for_good),
            )
            return WorkerConnection(connection, links, worker, memory, None, Line(line)), caller
        store = self._admit(caller, 0, store_id, mode, is_main)
        with self._changed:
            if memory and store.shard.mode.synchronous and store.weights is None:
                with contextlib.suppress(OSError):
                    store.weights = SharedWeights()
        weights = store.weights if memory and is_main else None
        return WorkerConnection(connection, store.shard, worker, memory, weights, Line(line)), caller

    def _admit(self, caller: _Caller, link: int, store_id: Any, mode: Any, is_main: bool) -> _HostedStore:
        """A worker has one main link to a shard, whose end is its departure, and perhaps side ones."""
        created_in, serial = store_id
        settings, mode, store_id = self._member.settings, Mode(*mode), (created_in, serial)
        worker = caller.worker
        with self._changed:
            if caller.generation != self._generation:
                raise PeerError(
                    f"{settings.label} no longer serves generation {caller.generation} of the job"
                )
            if worker not in range(settings.workers):
                raise ProtocolError("the greeting is not that of a worker of this job")
            if store_id not in self._stores and not is_main:
                raise ProtocolError(f"store {serial} is closed")
            store = self._stores.get(store_id) or self._open(store_id, mode)
            if store.shard.mode != mode:
                raise MismatchError(
                    f"this store is {mode} here but {store.shard.mode} on another worker; "
                    "all workers must create the same stores in the same order"
                )
            if is_main:
                if how := store.shard.workers.departures.get(worker):
                    raise PeerError(f"worker {worker} {how}, and cannot come back to store {serial}")
                if worker in store.connected:
                    raise ProtocolError(f"worker {worker} has connected to store {serial} before")
                store.connected.add(worker)
            store.connections.append(caller.connection)
            caller.links[link] = store, is_main
            for rank in range(settings.workers):
                self._note_departure(rank)
        return store

    def _release(self, caller: _Caller, links: Sequence[int], how: str | None, *, orderly: bool) -> None:
        ended = [caller.links.pop(link) for link in links]
        with self._changed:
            for store, _ in ended:
                store.connections.remove(caller.connection)
            self._changed.notify_all()
        left = [store for store, is_main in ended if is_main]
        if left and how is None:
            how = await_departure(self._member, Role.WORKER, caller.worker)
            orderly = how == ORDERLY
        with self._changed:
            for store in left:
                store.connected.discard(caller.worker)
                self._depart(store, caller.worker, how or "lost its connection", orderly=orderly)

    def _open(self, store_id: StoreId, mode: Mode) -> _HostedStore:
        settings = self._member.settings
        place, keeper = self._place, self._keeper
        replicator = Replicator(store_id, place, keeper, self._keeper_links) if keeper else None
        shard = Shard(place.shard, place.shards, settings.workers, mode, settings, replicator)
        store = self._stores[store_id] = _HostedStore(store_id, shard)
        if store_id[0] == self._generation:
            self._retired.clear()  # workers resume old stores before they create any
            if self._keeper:
                self._keeper.keep_only(self._stores)
        else:
            previous = self._retired.pop(store_id, None)
            shard.succeed(previous.shard if previous else None)
            store.weights = previous.weights if previous and shard.has_commit else None
        return store

    def _on_news(self, record: MemberRecord) -> None:
        with self._changed:
            self._note_departure(record.rank)

    def _note_departure(self, worker: int) -> None:
        """Asks the member, because a record may be about a rank of another generation."""
        how = self._member.departure(Role.WORKER, worker)
        if how is None or self._member.generation != self._generation:
            return
        for store in list(self._stores.values()):
            # The news of an orderly exit can overtake the worker's last pushes. Its connection cannot.
            if not (how == ORDERLY and worker in store.connected):
                self._depart(store, worker, how, orderly=how == ORDERLY)

    def _depart(self, store: _HostedStore, worker: int, how: str, *, orderly: bool) -> None:
        workers = store.shard.workers
        workers.depart(worker, how, orderly=orderly)
        may_resume = workers.casualty is not None and store.shard.has_commit
        is_deserted = len(workers.departures) == workers.count
        if is_deserted and not may_resume and self._stores.get(store.id) is store:
            del self._stores[store.id]
            if self._keeper and workers.casualty is None:
                self._keeper.forget(store.id)
