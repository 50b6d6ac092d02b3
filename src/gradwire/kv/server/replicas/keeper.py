"""Keeps copies of other processes' shards, and hands them out in a recovery.

After a greeting, a request is `[operation, store, commit number, ...]` and has one reply:

    keep    place, the commit that the delta follows or None, outline; the arrays are the payloads
    offer   the reply lists the places that this keeper has as of that commit
    fetch   place; the reply is an outline, with the whole shard as its payloads
"""

import logging
import threading
from collections import defaultdict
from collections.abc import Container
from typing import Any

from gradwire.errors import PeerError, ProtocolError
from gradwire.job import Role
from gradwire.kv.peers import await_input, new_poller, tune
from gradwire.kv.protocol import StoreId
from gradwire.kv.server.replicas.copies import FormerShard, ShardCopy
from gradwire.kv.server.replicas.deltas import LIMITS, Delta, Outline, Place
from gradwire.membership import Member
from gradwire.runtime.blocked import Line
from gradwire.runtime.threads import Background
from gradwire.wire import Connection, Head, Listener

_HELLO_TIMEOUT_S = 60.0
_log = logging.getLogger("gradwire")


def keeper_address_key(role: Role, rank: int) -> str:
    return f"kv/keeper/{role}/{rank}"


class Keeper:
    """Thread-safe. A shard holds its lock while it waits for a keeper, so a keeper takes no shard's lock.

    Between recoveries, only the thread of its shard's connection changes a copy. A recovery's requests all
    precede the generation's first commit.
    """

    def __init__(self, member: Member) -> None:
        self._member = member
        self._changed = threading.Condition(threading.Lock())
        self._copies: dict[StoreId, dict[Place, ShardCopy]] = defaultdict(dict)
        self._connections: set[Connection] = set()
        settings = member.settings
        self._generation: int | None = settings.generation
        self._listener = Listener(
            settings.secret,
            address=settings.bind_address,
            generation=settings.generation,
            limits=LIMITS,
            on_connection=self._start_serving,
        )

    def announce(self) -> None:
        settings = self._member.settings
        self._member.put(keeper_address_key(settings.role, settings.rank), list(self._listener.endpoint))

    def close(self) -> None:
        self._listener.close()

    def retire(self) -> None:
        """Ends this generation's connections. On return, none of them can touch a copy any more."""
        with self._changed:
            self._generation = None
            for connection in self._connections:
                connection.close()
            self._changed.wait_for(lambda: not self._connections)

    def advance(self, generation: int) -> None:
        self._generation = self._listener.generation = generation

    def take_over(self, store: StoreId, place: Place, former: FormerShard) -> None:
        with self._changed:
            self._copies[store][place] = ShardCopy(place, former)

    def return_to(self, store: StoreId, number: int | None) -> list[Place]:
        """Takes a store's copies back to a commit, and gives those that have it. May be repeated."""
        with self._changed:
            copies, self._copies[store] = self._copies[store], {}
            self._copies[store] = {place: copy for place, copy in copies.items() if copy.return_to(number)}
            return list(self._copies[store])

    def drop_outdated(self, store: StoreId, confirmed: int) -> None:
        """Drops the copies that a confirmed commit did not reach: they have another keeper now."""
        with self._changed:
            copies = self._copies[store]
            for place in [place for place, copy in copies.items() if (copy.newest or 0) < confirmed]:
                del copies[place]

    def forget(self, store: StoreId) -> None:
        with self._changed:
            self._copies.pop(store, None)

    def keep_only(self, stores: Container[StoreId]) -> None:
        with self._changed:
            for store in [store for store in self._copies if store not in stores]:
                del self._copies[store]

    def _start_serving(self, connection: Connection) -> None:
        Background("kv-keeper", self._serve, connection)

    def _serve(self, connection: Connection) -> None:
        try:
            generation, connection.peer, key = connection.receive(_HELLO_TIMEOUT_S).header
            with self._changed:
                if generation != self._generation:
                    return
                self._connections.add(connection)
            self._answer(connection, Line(key))
        except Exception as error:
            if not isinstance(error, PeerError) and self._generation is not None:
                label = self._member.settings.label
                _log.warning("%s cannot keep a copy of the shard on %s: %r", label, connection.peer, error)
        finally:
            connection.close()
            with self._changed:
                self._connections.discard(connection)
                self._changed.notify_all()

    def _answer(self, connection: Connection, line: Line) -> None:
        connection.liveness_check = line.awaited
        tune(connection)
        poller = new_poller(connection)
        try:
            while True:
                await_input(connection, poller)
                self._answer_one(connection, connection.receive_head(), line)
        finally:
            line.close()

    def _answer_one(self, connection: Connection, head: Head, line: Line) -> None:
        def reply(header: Any, payloads: Any = ()) -> None:
            line.messages += 2
            connection.send(header, payloads)

        operation, (created_in, serial), number, *arguments = head.header
        store = created_in, serial
        if operation == "offer":
            reply(self.return_to(store, number))
        elif operation == "fetch":
            with self._changed:
                copy = self._copies[store][Place(*arguments[0])]
            outline, arrays = Delta.of(copy.tables, copy.applied, {})
            reply(outline, list(arrays.values()))
        elif operation == "keep":
            place, follows, outline = Place(*arguments[0]), arguments[1], Outline.parse(arguments[2])
            delta = Delta(outline, dict(outline.receive_arrays(connection, head.sizes)))
            copy = self._add(store, place, follows, number, delta)
            reply(None)
            self._catch_up(store, place, copy)  # after the reply, while the next step runs
        else:
            raise ProtocolError(f"a keeper has no operation {operation!r}")

    def _add(self, store: StoreId, place: Place, follows: int | None, number: int, delta: Delta) -> ShardCopy:
        with self._changed:
            copy = self._copies[store].get(place) or ShardCopy(place)
            if follows not in (None, copy.newest):
                raise ProtocolError(f"commit {number} follows {follows}, but the copy is at {copy.newest}")
            copy.add(number, delta)
            self._copies[store][place] = copy
            return copy

    def _catch_up(self, store: StoreId, place: Place, copy: ShardCopy) -> None:
        try:
            copy.catch_up()
        except BaseException:  # half a delta would spoil every later one
            with self._changed:
                self._copies[store].pop(place, None)
            raise
