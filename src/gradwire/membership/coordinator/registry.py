"""The coordinator's state: who is in the job. It does no I/O and takes no locks.

A request is `{"op", "id", ...}`. Its one reply, which may come much later, is `{"id", "value"}` or
`{"id", "error": [class name, message]}`. A request without an id gets no reply. Events have no id.

Cost: a join is sent to subscribers only, so a job starts in time linear in its size. Departures go to
everybody, in batches.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from gradwire._version import __version__
from gradwire.errors import DeadlineError, Error, PeerError, ProtocolError, UsageError
from gradwire.job import Role, label
from gradwire.job.hosts import Slot, number
from gradwire.membership.coordinator.clients import LATER, Identity, Message, Session
from gradwire.membership.coordinator.store import Store
from gradwire.membership.records import Crash, MemberRecord

ORDERLY = "exited"


class Registry:
    """`on_news` hears what a launcher needs to know, as `{"kind", "id", "step", ...}`.

    It hears each thing before the member gets its reply, and so before any later exit of that process.
    """

    def __init__(
        self,
        counts: Mapping[Role, int],
        generation: int = 0,
        on_news: Callable[[Message], None] | None = None,
    ) -> None:
        self.counts = dict(counts)
        self.generation = self._first_generation = generation
        self.ended = False
        # Members of this generation, even those that have ended.
        self.members: dict[Role, dict[int, Session]] = {role: {} for role in Role}
        self.connected: set[Session] = set()
        self.by_process: dict[int, Session] = {}
        self._on_news = on_news
        self._dismissed: dict[int, str] = {}
        self._departed: dict[Role, dict[int, str]] = {role: {} for role in Role}
        self._unannounced: list[list[Any]] = []
        self._subscribers: set[Session] = set()
        self.store = Store(self._doom)
        # Requests that wait, each filed under the one change that can answer it.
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
            if request["op"] != "join":
                self._check_standing(session, request)
                session.step = request.get("step", session.step)
            value = operation(session, request)
        except Error as error:
            session.refuse(request.get("id"), error)
        except (KeyError, TypeError, ValueError) as error:
            session.refuse(request.get("id"), ProtocolError(f"a malformed request: {error!r}"))
        else:
            if value is not LATER:
                session.answer(request.get("id"), value)

    def disconnect(self, session: Session) -> None:
        """Stop sending to a session. Its owner then says how the process ended, with `close`."""
        self._subscribers.discard(session)
        self.connected.discard(session)
        self.store.forget_drafts(session)

    def close(self, session: Session, how: str) -> None:
        """Record that the process of a session has ended. The first account stands."""
        if session.is_member:
            self.depart(session.identity, how)
        elif session.record.departure is None:
            session.record = replace(session.record, departure=how)

    def vanish(self, session: Session, how: str) -> None:
        """`close`, for a connection that ended with no word from the process or its supervisor."""
        if session.record.departure is None:
            self._tell("vanished", session)
            self.close(session, how)

    def depart(self, identity: Identity, how: str) -> None:
        """Record that a member has ended, even one that never joined. The first account stands."""
        role, rank = identity
        if rank in self._departed[role]:
            return
        self._departed[role][rank] = how
        if session := self.members[role].get(rank):
            record = session.record = replace(session.record, departure=how)
        else:
            record = MemberRecord(role, rank, "", 0, departure=how)
            self._settle_quorums(role)
        self._unannounced.append(record.pack())
        if len(self._departed[Role.WORKER]) >= self.counts[Role.WORKER]:
            self.end()

    def dismiss(self, process_id: int, how: str) -> Session | None:
        """Refuse a process from now on. Returns its session, whose connection the caller closes."""
        self._dismissed[process_id] = how
        if session := self.by_process.pop(process_id, None):
            session.send({"event": "dismissed", "how": how})
            self.close(session, how)
        return session

    @property
    def has_news(self) -> bool:
        return bool(self._unannounced)

    def announce(self) -> None:
        """Tell everybody of the departures since the last call, and fail the waits that they doom."""
        if self._unannounced:
            records, self._unannounced = self._unannounced, []
            self._broadcast({"event": "records", "records": records})
            self.store.fail_doomed_waits()

    def end(self) -> None:
        if not self.ended:
            self.ended = True
            self.announce()
            self._broadcast({"event": "ended"})

    def describe(self) -> list[Message]:
        """The members by role and rank, and then the newcomers."""
        members = [self.members[role][rank] for role in Role for rank in sorted(self.members[role])]
        newcomers = [s for s in self.by_process.values() if not s.is_member and s.record.departure is None]
        return [session.describe() for session in (*members, *newcomers)]

    def _broadcast(self, event: Message) -> None:
        for session in list(self.connected):
            session.send(event)

    def _tell(self, kind: str, session: Session, **fields: Any) -> None:
        if self._on_news is not None and session.process_id is not None:
            self._on_news({"kind": kind, "id": session.process_id, "step": session.step, **fields})

    def _check_standing(self, session: Session, request: Message) -> None:
        if not session.has_joined:
            raise ProtocolError("a process must join the job before it asks anything else")
        # A worker's other threads may have asked just before the generation changed.
        is_stale = request.get("generation", self.generation) != self.generation
        if is_stale and session.is_member and session.record.role is Role.WORKER:
            raise PeerError(f"generation {request['generation']} has ended")

    def _doom(self, session: Session, key: str, owner: Identity | None) -> Error | None:
        if owner is None or owner[1] not in self._departed[owner[0]]:
            return None
        return PeerError(f"{label(*owner)} {self._departed[owner[0]][owner[1]]} before it provided {key!r}")

    def _do_join(self, session: Session, request: Message) -> None:
        role, rank, host = Role(request["role"]), request["rank"], request["host"]
        who = f"{label(role, rank)} on {host}"
        self._check_credentials(who, request)
        is_newcomer = bool(request.get("is_newcomer"))
        if not is_newcomer:
            rank = self._claim(who, role, rank)
        session.record = MemberRecord(role, rank, host, request["pid"], request["info"])
        session.dialled, session.address = request["dialled"], request["address"]
        session.process_id = request.get("process_id")
        if session.process_id is not None:
            self.by_process[session.process_id] = session
        is_remote = session.dialled != session.address
        if is_remote:
            self._outward_address = self._outward_address or session.dialled
        if role is Role.WORKER and not is_newcomer:
            # Containers may share a name, or differ in name on one network stack. All of this must match.
            self._machines[rank] = f"{host}/{request['node']}/{session.address if is_remote else ''}"
        # A feeder holds no state, so its replacement needs no new generation.
        if not is_newcomer or role is Role.FEEDER:
            self._admit(session)
        self._tell("joined", session, pid=request["pid"])
        session.send({"event": "welcome", **self._welcome(session)})
        self.connected.add(session)

    def _check_credentials(self, who: str, request: Message) -> None:
        process_id = request.get("process_id")
        if request["version"] != __version__:
            raise ProtocolError(
                f"{who} has gradwire {request['version']}, but the coordinator has {__version__}: "
                "install the same version on every host"
            )
        if process_id in self._dismissed:
            raise ProtocolError(f"{who} {self._dismissed[process_id]}, and the job has gone on without it")
        if earlier := self.by_process.get(-1 if process_id is None else process_id):
            raise _second_join(who, earlier.record)
        # A process that the launcher still wants may have been slow to start, and catches up.
        if process_id is not None and request["generation"] >= self._first_generation:
            return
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

    def _claim(self, who: str, role: Role, rank: int) -> int:
        if rank < 0:
            while self._next_rank[role] in self.members[role]:
                self._next_rank[role] += 1
            rank = self._next_rank[role]
        if rank >= self.counts[role]:
            raise UsageError(f"{who} is one too many: the job has {self.counts[role]} {role}s")
        if earlier := self.members[role].get(rank):
            raise _second_join(who, earlier.record)
        if rank in self._departed[role]:
            raise UsageError(f"{who} cannot join: the process started for it {self._departed[role][rank]}")
        return rank

    def _admit(self, session: Session) -> None:
        role, rank = session.identity
        if predecessor := self.members[role].get(rank):
            predecessor.is_member = False
        self.members[role][rank], session.is_member = session, True
        if self._departed[role].pop(rank, None) is None:
            self._publish(session.record)
        else:  # everybody has to take back the departure
            self.announce()
            self._broadcast({"event": "records", "records": [session.record.pack()]})
        self._settle_quorums(role)

    def _welcome(self, session: Session) -> Message:
        return {
            "rank": session.record.rank,
            "generation": self.generation,
            "counts": [self.counts[role] for role in Role],
            "departures": [[r.value, rank, how] for r in Role for rank, how in self._departed[r].items()],
            "is_member": session.is_member,
            "ended": self.ended,
        }

    def _publish(self, record: MemberRecord) -> None:
        event = {"event": "records", "records": [record.pack()]}
        for subscriber in list(self._subscribers):
            subscriber.send(event)

    def _do_describe(self, session: Session, request: Message) -> None:
        session.record = replace(session.record, info=request["info"])
        if session.is_member:
            self._publish(session.record)

    def _do_heartbeat(self, session: Session, request: Message) -> None:
        """`handle` has noted the time and the step, which is all there is to do."""

    def _do_leave(self, session: Session, request: Message) -> None:
        crash = Crash(*request["crash"]) if request["crash"] else None
        self._tell("leave", session, crash=crash)
        self.close(session, f"raised {crash.summary}" if crash else ORDERLY)

    def _do_report_exit(self, session: Session, request: Message) -> None:
        self.depart((Role(request["role"]), request["rank"]), request["how"])

    def _do_subscribe(self, session: Session, request: Message) -> None:
        self._subscribers.add(session)
        session.send({"event": "records", "records": [r for role in Role for r in self._records(role)]})

    def _do_members(self, session: Session, request: Message) -> list[Any]:
        return self._records(Role(request["role"]))

    def _records(self, role: Role) -> list[Any]:
        return [self.members[role][rank].record.pack() for rank in sorted(self.members[role])]

    def _do_put(self, session: Session, request: Message) -> None:
        self.store.put(session, request["key"], request["value"])

    def _do_add(self, session: Session, request: Message) -> int:
        return self.store.add(session, request["key"], request["amount"])

    def _do_delete(self, session: Session, request: Message) -> None:
        self.store.delete(session, request["key"])

    def _do_get(self, session: Session, request: Message) -> Any:
        owner = (Role(request["owner"][0]), request["owner"][1]) if request["owner"] else None
        return self.store.get(session, request["id"], request["key"], owner)

    def _do_cancel(self, session: Session, request: Message) -> None:
        """Answers a wait with a DeadlineError, unless its real answer is already on its way."""
        request_id = request["request"]
        if request["key"] is None:
            found = any(waiters.pop((session, request_id), None) for waiters in self._quorums.values())
        else:
            found = self.store.cancel(session, request_id, request["key"])
        if found:
            session.refuse(request_id, DeadlineError("cancelled"))

    def _do_wait_for(self, session: Session, request: Message) -> Any:
        role, count = Role(request["role"]), request["count"]
        if count > self.counts[role]:
            raise UsageError(f"cannot wait for {count} {role}s: the job has {self.counts[role]}")
        self._quorums[role, count][session, request["id"]] = request["answer"]
        self._settle_quorums(role)
        return LATER

    def _settle_quorums(self, role: Role) -> None:
        if not self._quorums:
            return
        absent = [rank for rank in self._departed[role] if rank not in self.members[role]]
        joined, possible = len(self.members[role]), self.counts[role] - len(absent)
        for quorum in [q for q in self._quorums if q[0] is role and not joined < q[1] <= possible]:
            members = None
            for (session, request_id), answer in self._quorums.pop(quorum).items():
                if joined < quorum[1]:
                    gone = f"{label(role, absent[0])} {self._departed[role][absent[0]]}"
                    session.refuse(request_id, PeerError(f"{gone} before it joined the job"))
                elif answer == "place":
                    session.answer(request_id, self._place(session))
                else:
                    members = members or self._records(role)
                    session.answer(request_id, members)

    def _place(self, session: Session) -> Message:
        """What a process cannot know until all workers are here: its neighbours, and its outward address."""
        if not self._slots:
            self._slots = number(Role.WORKER, [self._machines[rank] for rank in sorted(self._machines)])
        beside_us = session.address == session.dialled
        place: Message = {"bind_address": (beside_us and self._outward_address) or session.address}
        role, rank = session.identity
        return place | neighbourhood(self._slots[rank]) if role is Role.WORKER else place


def neighbourhood(slot: Slot) -> Message:
    return {name: getattr(slot, name) for name in ("local_rank", "local_size", "cross_rank", "cross_size")}


def _second_join(who: str, earlier: MemberRecord) -> UsageError:
    return UsageError(
        f"{who} cannot join twice: process {earlier.pid} on {earlier.host} took that place. "
        "A child process of a worker must not call gw.init()"
    )
