"""Serves shards to workers, one thread for each connection. Runs in a server, or inside a worker."""

import contextlib
import logging
import mmap
import os
import threading
import time
import weakref
from collections import deque
from typing import Any

import numpy as np

from gradwire.errors import Error, MismatchError, PeerError, ProtocolError
from gradwire.job import Role
from gradwire.kv import protocol
from gradwire.kv.arena import ARENA_BYTES, Arena
from gradwire.kv.gallery import Gallery
from gradwire.kv.protocol import Mode, Request
from gradwire.kv.shard import Shard
from gradwire.kv.sockets import await_input, new_poller, tune
from gradwire.kv.table import Table
from gradwire.membership import Member, MemberRecord
from gradwire.wire import Connection, Head, Listener, SharedMemory

_HELLO_TIMEOUT_S = 60.0
_NEWS_TIMEOUT_S = 1.5
_POOLED_BYTES = 64 << 10
_log = logging.getLogger("gradwire")


def address_key(role: Role, rank: int) -> str:
    return f"kv/{role}/{rank}"


def await_departure(member: Member, role: Role, rank: int) -> str | None:
    """How a process ended. The news can trail the end of its connection."""
    deadline = time.monotonic() + _NEWS_TIMEOUT_S
    while not (how := member.departure(role, rank)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return how


class Service:
    """Holds this process's shard of every store. Stores are numbered in the order of their creation."""

    def __init__(self, member: Member) -> None:
        self._member = member
        self._lock = threading.Lock()
        self._shards: dict[int, Shard] = {}
        self._galleries: dict[int, Gallery] = {}
        self._connected: set[tuple[int, int]] = set()  # store and worker
        settings = member.settings
        self._listener = Listener(
            settings.secret,
            address=settings.bind_address,
            generation=member.generation,
            limits=protocol.LIMITS,
            on_connection=self._start_session,
        )
        self.endpoint = self._listener.endpoint
        self._unsubscribe = member.subscribe(self._on_news)
        member.put(address_key(settings.role, settings.rank), list(self.endpoint))

    @property
    def is_needed(self) -> bool:
        """Whether some worker may still use a shard here."""
        return bool(self._shards)

    def close(self) -> None:
        self._unsubscribe()
        self._listener.close()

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
            how, orderly = "left the store", True
            try:
                session.run()
            except PeerError:
                how = await_departure(self._member, Role.WORKER, session.worker) or "lost its connection"
                orderly = how == "exited"
            except Exception as error:
                how, orderly = f"sent a frame that was refused ({error})", False
                _log.warning("%s: worker %d %s", self._member.settings.label, session.worker, how)
            if is_main:
                with self._lock:
                    self._connected.discard((store, session.worker))
                    self._depart(store, session.worker, how, orderly=orderly)

    def _greet(self, connection: Connection) -> "tuple[_Session, int, bool]":
        """A worker has one main connection to a shard, whose end is its departure, and perhaps side ones."""
        hello = connection.receive_head(_HELLO_TIMEOUT_S)
        memories = [SharedMemory(descriptor) for descriptor in hello.descriptors]
        version, store, worker, is_main, mode = hello.header
        settings, mode = self._member.settings, Mode(*mode)
        if version != protocol.VERSION or hello.sizes or worker not in range(settings.workers):
            raise ProtocolError("the greeting is not that of a worker of this job and version")
        with self._lock:
            if store not in self._shards:
                if not is_main:
                    raise ProtocolError(f"store {store} is closed")
                count = settings.counts[settings.role]
                self._shards[store] = Shard(settings.rank, count, settings.workers, mode, settings)
            shard = self._shards[store]
            if shard.mode != mode:
                raise MismatchError(
                    f"this store is {mode} here but {shard.mode} on another worker; "
                    "all workers must create the same stores in the same order"
                )
            if is_main:
                if (store, worker) in self._connected or worker in shard.roster.departures:
                    raise ProtocolError(f"worker {worker} has connected to store {store} before")
                self._connected.add((store, worker))
            memory = memories[0] if memories else None
            if memory and mode.synchronous and store not in self._galleries:
                with contextlib.suppress(OSError):
                    self._galleries[store] = Gallery()
            gallery = self._galleries.get(store) if memory and is_main else None
        for rank in range(settings.workers):
            if how := self._member.departure(Role.WORKER, rank):
                self._on_news(MemberRecord(Role.WORKER, rank, "", 0, departure=how))
        connection.peer = f"worker {worker}"
        return _Session(connection, shard, worker, memory, gallery), store, is_main

    def _on_news(self, record: MemberRecord) -> None:
        if record.role is not Role.WORKER or record.departure is None:
            return
        orderly = record.departure == "exited"
        with self._lock:
            for store in list(self._shards):
                # The news of an orderly exit can overtake the worker's last pushes. Its connection cannot.
                if not (orderly and (store, record.rank) in self._connected):
                    self._depart(store, record.rank, record.departure, orderly=orderly)

    def _depart(self, store: int, worker: int, how: str, *, orderly: bool) -> None:
        if shard := self._shards.get(store):
            shard.roster.depart(worker, how, orderly=orderly)
            if len(shard.roster.departures) == shard.roster.workers:
                del self._shards[store]
                self._galleries.pop(store, None)


class _Session:
    """One connection's requests, in order.

    A request's arrays are views of one block, in the worker's shared memory or in our own pool. The shard
    may keep them until a round completes, and the block is given back when the last view dies.
    """

    def __init__(
        self,
        connection: Connection,
        shard: Shard,
        worker: int,
        memory: SharedMemory | None,
        gallery: Gallery | None,
    ) -> None:
        self.worker = worker
        self._connection = connection
        self._shard = shard
        self._shared = memory
        self._gallery = gallery
        self._freed_shared: deque[int] = deque()
        self._pool: mmap.mmap | None = None
        self._arena = Arena(ARENA_BYTES)
        self._freed_pooled: deque[int] = deque()
        self._error: list[str] | None = None

    def run(self) -> None:
        """Returns when the worker says goodbye."""
        gallery = [self._gallery.memory.descriptor] if self._gallery else []
        self._connection.send([None, None, [], {}], descriptors=gallery)
        tune(self._connection)
        poller = new_poller(self._connection)
        while True:
            await_input(self._connection, poller)
            if (head := self._connection.receive_head()).header is None:
                return
            shown: dict[int, int] = {}
            wants_reply, result, payloads = self._carry_out(head, shown)
            if wants_reply:
                error, self._error = self._error, None
                freed = [self._freed_shared.popleft() for _ in range(len(self._freed_shared))]
                self._connection.send([error, result, freed, shown], () if error else payloads)
            del payloads

    def _carry_out(self, head: Head, shown: dict[int, int]) -> tuple[bool, Any, list[np.ndarray]]:
        for descriptor in head.descriptors:
            os.close(descriptor)
        operation, arguments, input_sizes, output_sizes, offset, wants_reply = head.header
        sizes = [*input_sizes, *output_sizes]
        if (
            min(sizes, default=0) < 0
            or len(sizes) > 2 * protocol.LIMITS.payload_count
            or max(sum(input_sizes), sum(output_sizes)) > protocol.LIMITS.payload_bytes
            or list(head.sizes) != (input_sizes if offset is None else [])
        ):
            raise ProtocolError("a request's sizes are over the limit, or are not those of its payloads")
        nbytes = protocol.extent(sizes)
        block = (
            self._private_block(operation, nbytes) if offset is None else self._shared_block(offset, nbytes)
        )
        arrays = protocol.carve(block, sizes)
        inputs, outputs = arrays[: len(input_sizes)], arrays[len(input_sizes) :]
        if offset is None:
            for array in inputs:
                self._connection.receive_into(array)

        def show(position: int, table: Table) -> bool:
            if offset is None:
                outputs[position] = table.weight
            elif self._gallery and (place := self._gallery.offset_of(table)) is not None:
                shown[position] = place
            return offset is None or position in shown

        result = None
        if not (wants_reply and self._error):
            try:
                result = self._shard.handle(operation, Request(self.worker, inputs, outputs, show), arguments)
            except Exception as error:
                self._error = self._error or protocol.pack_error(error)
        return wants_reply, result, outputs if offset is None else []

    def _shared_block(self, offset: int, nbytes: int) -> np.ndarray:
        if self._shared is None or not 0 <= offset <= self._shared.nbytes - nbytes:
            raise ProtocolError("a request points outside the connection's shared memory")
        return _lease(self._shared.view, offset, nbytes, self._freed_shared)

    def _private_block(self, operation: str, nbytes: int) -> np.ndarray:
        if nbytes < _POOLED_BYTES or operation not in protocol.FREQUENT_OPERATIONS:
            return np.empty(nbytes, np.uint8)
        if self._pool is None:
            with contextlib.suppress(OSError):
                self._pool = mmap.mmap(-1, ARENA_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
                self._pool.madvise(mmap.MADV_HUGEPAGE)
        while self._freed_pooled:
            self._arena.free(self._freed_pooled.popleft())
        offset = None if self._pool is None else self._arena.allocate(nbytes)
        if offset is None:
            return np.empty(nbytes, np.uint8)
        return _lease(self._pool, offset, nbytes, self._freed_pooled)


def _lease(memory: Any, offset: int, nbytes: int, freed: deque[int]) -> np.ndarray:
    block = np.frombuffer(memory, np.uint8, nbytes, offset)
    weakref.finalize(block, freed.append, offset).atexit = False
    return block
