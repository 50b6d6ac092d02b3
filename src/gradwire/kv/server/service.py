"""Serves shards to workers, one thread for each connection. Runs in a server, or inside a worker."""

import contextlib
import logging
import threading
import time
from dataclasses import dataclass, field

from gradwire.errors import Error, MismatchError, PeerError, ProtocolError
from gradwire.job import Role
from gradwire.kv import protocol
from gradwire.kv.protocol import Mode, StoreId
from gradwire.kv.server.connection import Session
from gradwire.kv.server.shard import Shard
from gradwire.kv.shared_weights import Gallery
from gradwire.membership import Member, MemberRecord
from gradwire.wire import Connection, Listener, SharedMemory

_HELLO_TIMEOUT_S = 60.0
_NEWS_TIMEOUT_S = 1.5
_log = logging.getLogger("gradwire")


def address_key(role: Role, rank: int) -> str:
    return f"kv/{role}/{rank}"


def await_departure(member: Member, role: Role, rank: int) -> str | None:
    """How a process ended. The news can trail the end of its connection."""
    deadline = time.monotonic() + _NEWS_TIMEOUT_S
    while not (how := member.departure(role, rank)) and time.monotonic() < deadline:
        if member.settings.elastic and member.disruption:
            break
        time.sleep(0.02)
    return how


@dataclass
class _Store:
    """This process's part in one store, for one generation."""

    id: StoreId
    shard: Shard
    gallery: Gallery | None = None
    connected: set[int] = field(default_factory=set)  # the workers whose main connection is open
    sessions: set[Connection] = field(default_factory=set)


class Service:
    """Holds this process's shard of every store.

    A server's follows the job's generations by itself. A worker calls `retire` and `advance`.
    """

    def __init__(self, member: Member) -> None:
        self._member = member
        self._changed = threading.Condition(threading.Lock())
        self._stores: dict[StoreId, _Store] = {}
        self._retired: dict[StoreId, _Store] = {}  # those with a commit, until their workers are back
        settings = member.settings
        self._generation: int | None = settings.generation
        self._listener = Listener(
            settings.secret,
            address=settings.bind_address,
            generation=settings.generation,
            limits=protocol.LIMITS,
            on_connection=self._start_session,
        )
        self.endpoint = self._listener.endpoint
        self._subscriptions = [member.subscribe(self._on_news)]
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

    def retire(self) -> None:
        """Ends this generation's sessions. On return, none of them can touch a table any more."""
        with self._changed:
            stores, self._stores, self._generation = list(self._stores.values()), {}, None
            for store in stores:
                for connection in store.sessions:
                    connection.close()
                for worker in range(store.shard.roster.workers):
                    store.shard.roster.depart(worker, "is of a past generation", orderly=False)
            # With its connection closed and its waits failed, a session has only work of its own to finish.
            self._changed.wait_for(lambda: not any(store.sessions for store in stores))
            self._retired.update({store.id: store for store in stores if store.shard.has_commit})

    def advance(self) -> None:
        """Serves the member's present generation, and no other."""
        generation = self._member.generation
        if generation != self._generation:
            self.retire()
            self._generation = self._listener.generation = generation
            if self._member.settings.role is Role.WORKER:  # a server's key outlasts a generation
                self._announce()

    def _announce(self) -> None:
        settings = self._member.settings
        self._member.put(address_key(settings.role, settings.rank), list(self.endpoint))

    def _start_session(self, connection: Connection) -> None:
        threading.Thread(target=self._serve, args=(connection,), name="gradwire-kv", daemon=True).start()

    def _serve(self, connection: Connection) -> None:
        with connection:
            try:
                session, store, is_main = self._greet(connection)
            except Exception as error:
                with contextlib.suppress(Error):
                    connection.send([protocol.pack_error(error), None, [], {}])
                return
            how, orderly = self._run(session, store, connection)
            if not is_main:
                return
            if how is None:
                how = await_departure(self._member, Role.WORKER, session.worker) or "lost its connection"
                orderly = how == "exited"
            with self._changed:
                store.connected.discard(session.worker)
                self._depart(store, session.worker, how, orderly=orderly)

    def _run(self, session: Session, store: _Store, connection: Connection) -> tuple[str | None, bool]:
        """How the worker left, if it is known, and whether in good order."""
        try:
            return ("left the store", True) if session.run() else ("left to recover from a loss", False)
        except Exception as error:
            if isinstance(error, PeerError) or self._stores.get(store.id) is not store:
                return None, False
            how = f"sent a frame that was refused ({error})"
            _log.warning("%s: worker %d %s", self._member.settings.label, session.worker, how)
            return how, False
        finally:
            with self._changed:
                store.sessions.discard(connection)
                self._changed.notify_all()

    def _greet(self, connection: Connection) -> tuple[Session, _Store, bool]:
        """A worker has one main connection to a shard, whose end is its departure, and perhaps side ones."""
        hello = connection.receive_head(_HELLO_TIMEOUT_S)
        memories = [SharedMemory(descriptor) for descriptor in hello.descriptors]
        version, generation, (created_in, serial), worker, is_main, mode = hello.header
        settings, mode, store_id = self._member.settings, Mode(*mode), (created_in, serial)
        with self._changed:
            if generation != self._generation:
                raise PeerError(f"{settings.label} no longer serves generation {generation} of the job")
            if version != protocol.VERSION or hello.sizes or worker not in range(settings.workers):
                raise ProtocolError("the greeting is not that of a worker of this job and version")
            if store_id not in self._stores and not is_main:
                raise ProtocolError(f"store {serial} is closed")
            store = self._stores.get(store_id) or self._open(store_id, mode)
            if store.shard.mode != mode:
                raise MismatchError(
                    f"this store is {mode} here but {store.shard.mode} on another worker; "
                    "all workers must create the same stores in the same order"
                )
            if is_main:
                if how := store.shard.roster.departures.get(worker):
                    raise PeerError(f"worker {worker} {how}, and cannot come back to store {serial}")
                if worker in store.connected:
                    raise ProtocolError(f"worker {worker} has connected to store {serial} before")
                store.connected.add(worker)
            memory = memories[0] if memories else None
            if memory and mode.synchronous and store.gallery is None:
                with contextlib.suppress(OSError):
                    store.gallery = Gallery()
            store.sessions.add(connection)
            for rank in range(settings.workers):
                self._note_departure(rank)
        connection.peer = f"worker {worker}"
        gallery = store.gallery if memory and is_main else None
        return Session(connection, store.shard, worker, memory, gallery), store, is_main

    def _open(self, store_id: StoreId, mode: Mode) -> _Store:
        settings = self._member.settings
        shard = Shard(settings.rank, settings.counts[settings.role], settings.workers, mode, settings)
        store = self._stores[store_id] = _Store(store_id, shard)
        if store_id[0] == self._generation:
            self._retired.clear()  # workers resume old stores before they create any
        else:
            previous = self._retired.pop(store_id, None)
            shard.succeed(previous.shard if previous else None)
            store.gallery = previous.gallery if previous and shard.has_commit else None
        return store

    def _on_news(self, record: MemberRecord) -> None:
        if record.role is Role.WORKER:
            with self._changed:
                self._note_departure(record.rank)

    def _note_departure(self, worker: int) -> None:
        """Asks the member, because a record may be about a rank of another generation."""
        how = self._member.departure(Role.WORKER, worker)
        if how is None or self._member.generation != self._generation:
            return
        for store in list(self._stores.values()):
            # The news of an orderly exit can overtake the worker's last pushes. Its connection cannot.
            if not (how == "exited" and worker in store.connected):
                self._depart(store, worker, how, orderly=how == "exited")

    def _depart(self, store: _Store, worker: int, how: str, *, orderly: bool) -> None:
        roster = store.shard.roster
        roster.depart(worker, how, orderly=orderly)
        may_resume = roster.casualty is not None and store.shard.has_commit
        if (
            len(roster.departures) == roster.workers
            and not may_resume
            and self._stores.get(store.id) is store
        ):
            del self._stores[store.id]
