"""The coordinator's state for one generation. It does no I/O and takes no locks.

A request is `{"op", "id", ...}`. Its one reply, which may come much later, is `{"id", "value"}` or
`{"id", "error": [class name, message]}`. A request without an id gets no reply. Events have no id.

Cost: a join is sent to subscribers only, so a job starts in time linear in its size. Departures go to
everybody, in batches.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from gradwire._version import __version__
from gradwire.errors import Error, PeerError, ProtocolError, UsageError
from gradwire.job import Role, label
from gradwire.job.hosts import Slot, number
from gradwire.membership.records import Crash, MemberRecord

Identity = tuple[Role, int]
Message = dict[str, Any]
_LATER = object()


@dataclass(eq=False)
class Session:
    """One connection, as the registry sees it."""

    send: Callable[[Message], None]
    identity: Identity | None = None
    # Our address as the member dialled it, and the member's own.
    dialled: str = ""
    address: str = ""
    last_heard: float = field(default_factory=time.monotonic)


class Registry:
    """`on_leave(identity, crash)` hears of each member that says that it is leaving."""

    def __init__(
        self,
        counts: Mapping[Role, int],
        generation: int = 0,
        on_leave: Callable[[Identity, Crash | None], None] | None = None,
    ) -> None:
        self.counts = dict(counts)
        self.generation = generation
        self.ended = False
        self.sessions: dict[Identity, Session] = {}
        self.records: dict[Role, dict[int, MemberRecord]] = {role: {} for role in Role}
        self._on_leave = on_leave
        self._departed: dict[Role, dict[int, str]] = {role: {} for role in Role}
        self._never_joined = dict.fromkeys(Role, 0)
        self._unannounced: list[list[Any]] = []
        self._subscribers: set[Session] = set()
        self._store: dict[str, Any] = {}
        # Requests that wait, each filed under the one change that can answer it.
        self._getters: dict[str, dict[tuple[Session, int], Identity | None]] = defaultdict(dict)
        self._quorums: dict[tuple[Role, int], dict[tuple[Session, int], str]] = defaultdict(dict)
        self._next_rank = dict.fromkeys(Role, 0)
        self._machines: dict[int, str] = {}  # by worker rank
        self._slots: list[Slot] = []
        self._outward_address = ""

    def handle(self, session: Session, request: Message) -> None:
        session.last_heard = time.monotonic()
        try:
            operation = getattr(self, f"_do_{request['op']}", None)
            if operation is None:
                raise ProtocolError(f"the coordinator knows no request {request['op']!r}")
            if request["op"] != "join" and session.identity is None:
                raise ProtocolError("a process must join the job before it asks anything else")
            value = operation(session, request)
        except Error as error:
            self._refuse(session, request.get("id"), error)
        except (KeyError, TypeError, ValueError) as error:
            self._refuse(session, request.get("id"), ProtocolError(f"a malformed request: {error!r}"))
        else:
            if value is not _LATER and "id" in request:
                session.send({"id": request["id"], "value": value})

    def disconnect(self, session: Session) -> None:
        """Stop sending to a session. Its owner then says how the member ended, with `depart`."""
        self._subscribers.discard(session)
        if session.identity is not None:
            self.sessions.pop(session.identity, None)

    def depart(self, identity: Identity, how: str) -> None:
        """Record that a process has ended, even one that never joined. The first account stands."""
        role, rank = identity
        if rank in self._departed[role]:
            return
        self._departed[role][rank] = how
        record = self.records[role].get(rank)
        if record is None:
            self._never_joined[role] += 1
            record = MemberRecord(role, rank, "", 0, departure=how)
            self._settle_quorums(role)
        else:
            record = self.records[role][rank] = replace(record, departure=how)
        self._unannounced.append(record.pack())
        if len(self._departed[Role.WORKER]) >= self.counts[Role.WORKER]:
            self.end()

    @property
    def has_news(self) -> bool:
        return bool(self._unannounced)

    def announce(self) -> None:
        """Tell everybody of the departures since the last call, and fail the waits that they doom."""
        if not self._unannounced:
            return
        event = {"event": "departed", "records": self._unannounced}
        self._unannounced = []
        for session in list(self.sessions.values()):
            session.send(event)
        for key, getters in list(self._getters.items()):
            for waiter, owner in list(getters.items()):
                if error := self._orphaned(key, owner):
                    del getters[waiter]
                    self._refuse(*waiter, error)
            if not getters:
                del self._getters[key]

    def end(self) -> None:
        if not self.ended:
            self.ended = True
            self.announce()
            for session in list(self.sessions.values()):
                session.send({"event": "ended"})

    def _refuse(self, session: Session, request_id: int | None, error: Error) -> None:
        if request_id is not None:
            session.send({"id": request_id, "error": [type(error).__name__, str(error)]})

    def _do_join(self, session: Session, request: Message) -> Message:
        role, rank, host = Role(request["role"]), request["rank"], request["host"]
        who = f"{label(role, rank)} on {host}"
        if request["version"] != __version__:
            raise ProtocolError(
                f"{who} has gradwire {request['version']}, but the coordinator has {__version__}: "
                "install the same version on every host"
            )
        if request["generation"] != self.generation:
            raise ProtocolError(
                f"{who} belongs to generation {request['generation']}, "
                f"but the job is in generation {self.generation}"
            )
        if request["workers"] != self.counts[Role.WORKER]:
            raise UsageError(
                f"{who} expects {request['workers']} workers, but the job has {self.counts[Role.WORKER]}: "
                "give every host the same settings"
            )
        if rank < 0:
            while self._next_rank[role] in self.records[role]:
                self._next_rank[role] += 1
            rank = self._next_rank[role]
        if rank >= self.counts[role]:
            raise UsageError(f"{who} is one too many: the job has {self.counts[role]} {role}s")
        if earlier := self.records[role].get(rank):
            raise UsageError(
                f"{who} cannot join twice: process {earlier.pid} on {earlier.host} took that place. "
                "A child process of a worker must not call gw.init()"
            )
        if rank in self._departed[role]:
            raise UsageError(f"{who} cannot join: the process started for it {self._departed[role][rank]}")
        record = self.records[role][rank] = MemberRecord(role, rank, host, request["pid"], request["info"])
        session.identity = (role, rank)
        session.dialled, session.address = request["dialled"], request["address"]
        is_remote = session.dialled != session.address
        if is_remote:
            self._outward_address = self._outward_address or session.dialled
        if role is Role.WORKER:
            # Containers may share a name, or differ in name on one network stack. All of this must match.
            self._machines[rank] = f"{host}/{request['node']}/{session.address if is_remote else ''}"
        self.sessions[session.identity] = session
        self._publish(record)
        self._settle_quorums(role)
        departures = [[r.value, n, how] for r in Role for n, how in self._departed[r].items()]
        counts = [self.counts[r] for r in Role]
        return {"rank": rank, "counts": counts, "departures": departures, "ended": self.ended}

    def _publish(self, record: MemberRecord) -> None:
        event = {"event": "joined", "records": [record.pack()]}
        for subscriber in list(self._subscribers):
            subscriber.send(event)

    def _do_describe(self, session: Session, request: Message) -> None:
        role, rank = _identity_of(session)
        self.records[role][rank] = replace(self.records[role][rank], info=request["info"])
        self._publish(self.records[role][rank])

    def _do_heartbeat(self, session: Session, request: Message) -> None:
        """`handle` has noted the time, which is all there is to do."""

    def _do_leave(self, session: Session, request: Message) -> None:
        identity = _identity_of(session)
        crash = Crash(*request["crash"]) if request["crash"] else None
        if self._on_leave is not None:
            self._on_leave(identity, crash)
        self.depart(identity, f"raised {crash.summary}" if crash else "exited")

    def _do_report_exit(self, session: Session, request: Message) -> None:
        self.depart((Role(request["role"]), request["rank"]), request["how"])

    def _do_subscribe(self, session: Session, request: Message) -> None:
        self._subscribers.add(session)
        known = [record.pack() for role in Role for record in self.records[role].values()]
        session.send({"event": "joined", "records": known})

    def _do_members(self, session: Session, request: Message) -> list[Any]:
        records = self.records[Role(request["role"])]
        return [records[rank].pack() for rank in sorted(records)]

    def _do_put(self, session: Session, request: Message) -> None:
        self._set(request["key"], request["value"])

    def _do_add(self, session: Session, request: Message) -> int:
        key, current = request["key"], self._store.get(request["key"], 0)
        if not isinstance(current, int) or not -(2**63) <= current + request["amount"] < 2**63:
            raise UsageError(f"cannot add {request['amount']} to {key!r}, which holds {current!r:.80}")
        self._set(key, current + request["amount"])
        return self._store[key]

    def _set(self, key: str, value: Any) -> None:
        self._store[key] = value
        for session, request_id in self._getters.pop(key, ()):
            session.send({"id": request_id, "value": value})

    def _do_delete(self, session: Session, request: Message) -> None:
        self._store.pop(request["key"], None)

    def _do_get(self, session: Session, request: Message) -> Any:
        key = request["key"]
        if key in self._store:
            return self._store[key]
        owner = (Role(request["owner"][0]), request["owner"][1]) if request["owner"] else None
        if error := self._orphaned(key, owner):
            raise error
        self._getters[key][session, request["id"]] = owner
        return _LATER

    def _orphaned(self, key: str, owner: Identity | None) -> PeerError | None:
        if owner is None or owner[1] not in self._departed[owner[0]]:
            return None
        return PeerError(f"{label(*owner)} {self._departed[owner[0]][owner[1]]} before it provided {key!r}")

    def _do_cancel(self, session: Session, request: Message) -> None:
        """Answers a wait with a DeadlineError, unless its real answer is already on its way."""
        waiter = (session, request["request"])
        waiting: Any = self._quorums if request["key"] is None else self._getters
        for filed_under in list(waiting) if request["key"] is None else [request["key"]]:
            if waiter in waiting.get(filed_under, ()):
                del waiting[filed_under][waiter]
                if not waiting[filed_under]:
                    del waiting[filed_under]
                session.send({"id": request["request"], "error": ["DeadlineError", "cancelled"]})

    def _do_wait_for(self, session: Session, request: Message) -> Any:
        role, count = Role(request["role"]), request["count"]
        if count > self.counts[role]:
            raise UsageError(f"cannot wait for {count} {role}s: the job has {self.counts[role]}")
        self._quorums[role, count][session, request["id"]] = request["answer"]
        self._settle_quorums(role)
        return _LATER

    def _settle_quorums(self, role: Role) -> None:
        joined, possible = len(self.records[role]), self.counts[role] - self._never_joined[role]
        for quorum in [q for q in self._quorums if q[0] is role and not joined < q[1] <= possible]:
            waiters = self._quorums.pop(quorum)
            if joined < quorum[1]:
                rank = next(rank for rank in self._departed[role] if rank not in self.records[role])
                error = PeerError(
                    f"{label(role, rank)} {self._departed[role][rank]} before it joined the job"
                )
                for waiter in waiters:
                    self._refuse(*waiter, error)
                continue
            members = None
            for (session, request_id), answer in waiters.items():
                if answer == "place":
                    session.send({"id": request_id, "value": self._place(session)})
                else:
                    members = members or self._do_members(session, {"role": role})
                    session.send({"id": request_id, "value": members})

    def _place(self, session: Session) -> Message:
        """What a process cannot know until all workers are here: its neighbours, and its outward address."""
        if not self._slots:
            self._slots = number(Role.WORKER, [self._machines[rank] for rank in sorted(self._machines)])
        beside_us = session.address == session.dialled
        place: Message = {"bind_address": (beside_us and self._outward_address) or session.address}
        role, rank = _identity_of(session)
        if role is Role.WORKER:
            slot = self._slots[rank]
            place |= {n: getattr(slot, n) for n in ("local_rank", "local_size", "cross_rank", "cross_size")}
        return place


def _identity_of(session: Session) -> Identity:
    assert session.identity is not None, "handle() lets only members through"
    return session.identity
