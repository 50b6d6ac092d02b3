"""The coordinator's state: who is in the job. It does no I/O and takes no locks.

The launcher decides when one generation follows another, and who is in it.

    running --loss or error--> disrupted --all survivors regroup--> (launcher) --form--> running
    running --resize wanted, all regroup at a commit--------------> (launcher) --form--> running

Safety. One thread runs all of this, and each connection keeps its order, so a process sees every event of a
generation before the next one's start. A plan may name a process that has just died: the generation then
forms, and is disrupted at once. Workers leave the loop all together or not at all, so a loss finds either
everybody ready to recover or nobody.

Cost: a join, and a worker's breaking off, go only to those who subscribe to that role. So a job starts and
regroups with a few messages for each process. Departures go to everybody, in batches.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gradwire._version import __version__
from gradwire.errors import DeadlineError, Error, PeerError, ProtocolError, UsageError
from gradwire.job import Role, Slot, label, number
from gradwire.membership.coordinator.clients import LATER, ClientState
from gradwire.membership.coordinator.deadlocks import DeadlockDetector
from gradwire.membership.coordinator.store import JobStore
from gradwire.membership.protocol import Identity, Message
from gradwire.membership.records import ORDERLY, Crash, MemberRecord


@dataclass(frozen=True, kw_only=True)
class GenerationPlan:
    """The launcher's decision. Processes go by their ids, which outlast ranks."""

    workers: dict[int, Slot]  # in order of rank
    new_servers: Sequence[int] = ()
    retired: Sequence[int] = ()
    cause: str = ""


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
        self.members: dict[Role, dict[int, ClientState]] = {role: {} for role in Role}
        self.connected: set[ClientState] = set()
        self.by_process: dict[int, ClientState] = {}
        self._on_news = on_news
        self._dismissed: dict[int, str] = {}
        self._departed: dict[Role, dict[int, str]] = {role: {} for role in Role}
        self._unannounced: list[list[Any]] = []
        self._broken_off: list[list[Any]] = []  # likewise, but only for subscribers
        self._subscribers: dict[Role, set[ClientState]] = {role: set() for role in Role}
        self.store = JobStore(self._why_unanswerable)
        # Requests that wait, each filed under the one change that can answer it.
        self._quorums: dict[tuple[Role, int], dict[tuple[ClientState, int], str]] = defaultdict(dict)
        self._next_rank = dict.fromkeys(Role, 0)
        self._machines: dict[int, str] = {}  # by worker rank
        self._slots: list[Slot] = []
        self._outward_address = ""
        # Every process keeps a copy, so that it can look without asking.
        self._flags: Message = {
            "is_looping": False,
            "disruption": None,
            "resize_wanted": False,
            "stop_requested": False,
            "lost_feeders": [],
        }
        self._refusal: str | None = None
        self._leaving: dict[ClientState, int] = {}
        # The replies to `regroup` are held until every server has switched to the new generation.
        self._held: list[tuple[ClientState, int | None]] = []
        self._unswitched: set[ClientState] = set()
        self._deadlocks = DeadlockDetector(self._find_judgeable, self._count_running_workers, self._end_loop)

    def handle(self, client: ClientState, request: Message) -> None:
        client.last_heard = time.monotonic()
        try:
            operation = getattr(self, f"_do_{request['op']}", None)
            if operation is None:
                raise ProtocolError(f"the coordinator knows no request {request['op']!r}")
            if request["op"] != "join":
                self._check_standing(client, request)
                client.step = request.get("step", client.step)
            value = operation(client, request)
        except Error as error:
            client.refuse(request.get("id"), error)
        except (KeyError, TypeError, ValueError) as error:
            client.refuse(request.get("id"), ProtocolError(f"a malformed request: {error!r}"))
        else:
            if value is not LATER:
                client.answer(request.get("id"), value)

    def disconnect(self, client: ClientState) -> None:
        """Stop sending to a client. Its owner then says how the process ended, with `close`."""
        for subscribers in self._subscribers.values():
            subscribers.discard(client)
        self.connected.discard(client)
        self.store.forget_drafts(client)
        self._deadlocks.forget(client)
        self._note_switch(client)

    def close(self, client: ClientState, how: str) -> None:
        """Record that the process of a client has ended. The first account stands."""
        if client.is_member:
            self.depart(client.identity, how)
        elif client.record.departure is None:
            client.record = replace(client.record, departure=how)

    def vanish(self, client: ClientState, how: str) -> None:
        """`close`, for a connection that ended with no word from the process or its supervisor."""
        if client.record.departure is None:
            self._tell("vanished", client)
            self.close(client, how)

    def depart(self, identity: Identity, how: str) -> None:
        """Record that a member has ended, even one that never joined. The first account stands."""
        role, rank = identity
        if rank in self._departed[role]:
            return
        self._departed[role][rank] = how
        if client := self.members[role].get(rank):
            record = client.record = replace(client.record, departure=how)
        else:
            record = MemberRecord(role, rank, "", 0, departure=how)
            self._settle_quorums(role)
        self._unannounced.append(record.pack())
        if len(self._departed[Role.WORKER]) >= self.counts[Role.WORKER]:
            self.end()
        if role is not Role.FEEDER and how != ORDERLY:
            self.disrupt(f"{label(role, rank)} {how}")
        self._release_leavers()
        if client:
            self._deadlocks.forget(client)

    def dismiss(self, process_id: int, how: str) -> ClientState | None:
        """Refuse a process from now on. Returns its client, whose connection the caller closes."""
        self._dismissed[process_id] = how
        if client := self.by_process.pop(process_id, None):
            client.send({"event": "dismissed", "how": how})
            self.close(client, how)
        return client

    @property
    def has_news(self) -> bool:
        return bool(self._unannounced or self._broken_off)

    def announce(self) -> None:
        """Tell everybody of the departures since the last call, and fail the waits that they doom."""
        if self._unannounced:
            records, self._unannounced = self._unannounced, []
            self._broadcast({"event": "records", "records": records})
            self.store.fail_doomed_waits()
        records, self._broken_off = self._broken_off, []
        self._publish(Role.WORKER, records)

    def end(self) -> None:
        if not self.ended:
            self.ended = True
            self.announce()
            self._broadcast({"event": "ended"})

    def describe(self, spares: Container[int | None] = ()) -> list[Message]:
        """The members by role and rank, and then the newcomers that are not spares."""
        members = [self.members[role][rank] for role in Role for rank in sorted(self.members[role])]
        newcomers = [c for c in self.by_process.values() if not c.is_member and c.record.departure is None]
        return [client.describe() for client in (*members, *newcomers) if client.process_id not in spares]

    @property
    def is_looping(self) -> bool:
        return self._flags["is_looping"]

    def disrupt(self, cause: str) -> None:
        if self.is_looping and self._flags["disruption"] is None:
            self._set_flags(disruption=cause)
            self.announce()
            self.store.fail_doomed_waits()
            self._call_back_leavers(cause)

    def request_resize(self) -> None:
        self._set_flags(resize_wanted=True)

    def request_stop(self) -> None:
        self._set_flags(stop_requested=True)

    def abandon_feeder(self, rank: int) -> None:
        self._set_flags(lost_feeders=[*self._flags["lost_feeders"], rank])

    def refuse_recovery(self, reason: str) -> None:
        """Fail every `regroup`, now and later."""
        self._refusal = reason
        self.disrupt(reason)
        for client in list(self.connected):
            client.refuse(client.regroup_id, PeerError(reason))
            client.regroup_id = None

    def form(self, plan: GenerationPlan) -> None:
        self.announce()
        over = PeerError(f"generation {self.generation} has ended")
        self.store.fail_doomed_waits(lambda client, *_: over if _is_working(client) else None)
        workers = [self.by_process[process_id] for process_id in plan.workers]
        servers = [self.by_process[process_id] for process_id in plan.new_servers]
        peers = [[c.record.rank if c.is_member else None, c.report] for c in workers]
        self.generation += 1
        replaced = [server.record.rank for server in servers]
        packed = [self.generation, peers, self.counts[Role.WORKER], replaced, plan.cause]
        for process_id in plan.retired:
            retired = self.by_process.pop(process_id)
            retired.answer(retired.regroup_id, False)
            retired.regroup_id = None
        departures = self._renumber(workers, servers)
        self.store.start_generation()
        self._flags |= {"disruption": None, "resize_wanted": False}
        for worker, slot in zip(workers, plan.workers.values(), strict=True):
            worker.send({"event": "place", "place": {"rank": slot.rank, **_neighbourhood(slot)}})
        for server in servers:
            server.send({"event": "place", "place": {}})
        self._broadcast({"event": "generation", "generation": packed, "flags": self._flags})
        for role, clients in ((Role.WORKER, workers), (Role.SERVER, servers)):
            self._publish(role, [client.record.pack() for client in clients])
        self._unswitched = self.connected.intersection(self.members[Role.SERVER].values())
        for worker in workers:
            self._held.append((worker, worker.regroup_id))
            worker.regroup_id = worker.report = None
        for identity, how in departures:
            self.depart(identity, how)
        self._note_switch(None)

    def _renumber(self, workers: list[ClientState], servers: list[ClientState]) -> list[tuple[Identity, str]]:
        """Returns those in the new generation that have ended since the launcher last heard."""
        for client in self.members[Role.WORKER].values():
            client.is_member = False
        self.members[Role.WORKER] = dict(enumerate(workers))
        self.counts[Role.WORKER] = len(workers)
        for rank, worker in enumerate(workers):
            worker.record, worker.is_member = replace(worker.record, rank=rank), True
        for server in servers:
            rank = server.record.rank
            self.members[Role.SERVER].get(rank, server).is_member = False
            self.members[Role.SERVER][rank], server.is_member = server, True
            self._departed[Role.SERVER].pop(rank, None)
        departures = [((Role.SERVER, rank), how) for rank, how in self._departed[Role.SERVER].items()]
        departures += [(c.identity, how) for c in (*workers, *servers) if (how := c.record.departure)]
        self._departed[Role.WORKER], self._departed[Role.SERVER] = {}, {}
        return departures

    def _set_flags(self, **changes: Any) -> None:
        if any(self._flags[name] != value for name, value in changes.items()):
            self._flags |= changes
            self._broadcast({"event": "flags", "flags": self._flags})

    def _broadcast(self, event: Message) -> None:
        for client in list(self.connected):
            client.send(event)

    def _tell(self, kind: str, client: ClientState, **fields: Any) -> None:
        if self._on_news is not None and client.process_id is not None:
            self._on_news({"kind": kind, "id": client.process_id, "step": client.step, **fields})

    def _check_standing(self, client: ClientState, request: Message) -> None:
        if not client.has_joined:
            raise ProtocolError("a process must join the job before it asks anything else")
        # A worker's other threads may have asked just before the generation changed.
        is_stale = request.get("generation", self.generation) != self.generation
        if is_stale and client.is_member and client.record.role is Role.WORKER:
            raise PeerError(f"generation {request['generation']} has ended")

    def _why_unanswerable(self, client: ClientState, key: str, owner: Identity | None) -> Error | None:
        if owner is not None and owner[1] in self._departed[owner[0]]:
            return PeerError(
                f"{label(*owner)} {self._departed[owner[0]][owner[1]]} before it provided {key!r}"
            )
        if self._flags["disruption"] and _is_working(client):
            return PeerError(f"{self._flags['disruption']} during the wait for {key!r}")
        return None

    def _do_join(self, client: ClientState, request: Message) -> None:
        role, rank, host = Role(request["role"]), request["rank"], request["host"]
        who = f"{label(role, rank)} on {host}"
        self._check_credentials(who, request)
        is_newcomer = bool(request.get("is_newcomer"))
        if not is_newcomer:
            rank = self._claim(who, role, rank)
        client.record = MemberRecord(role, rank, host, request["pid"], request["info"])
        client.dialled, client.address = request["dialled"], request["address"]
        client.process_id = request.get("process_id")
        if client.process_id is not None:
            self.by_process[client.process_id] = client
        is_remote = client.dialled != client.address
        if is_remote:
            self._outward_address = self._outward_address or client.dialled
        if role is Role.WORKER and not is_newcomer:
            # Containers may share a name, or differ in name on one network stack. All of this must match.
            self._machines[rank] = f"{host}/{request['node']}/{client.address if is_remote else ''}"
        # A feeder holds no state, so its replacement needs no new generation.
        if not is_newcomer or role is Role.FEEDER:
            self._admit(client)
        self._tell("joined", client, pid=request["pid"])
        client.send({"event": "welcome", **self._welcome(client)})
        self.connected.add(client)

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

    def _admit(self, client: ClientState) -> None:
        role, rank = client.identity
        if predecessor := self.members[role].get(rank):
            predecessor.is_member = False
        self.members[role][rank], client.is_member = client, True
        if self._departed[role].pop(rank, None) is None:
            self._publish(client.record.role, [client.record.pack()])
        else:  # everybody has to take back the departure
            self.announce()
            self._broadcast({"event": "records", "records": [client.record.pack()]})
        self._settle_quorums(role)

    def _welcome(self, client: ClientState) -> Message:
        return {
            "rank": client.record.rank,
            "generation": self.generation,
            "counts": [self.counts[role] for role in Role],
            "departures": [[r.value, rank, how] for r in Role for rank, how in self._departed[r].items()],
            "is_member": client.is_member,
            "ended": self.ended,
            "flags": self._flags,
        }

    def _publish(self, role: Role, records: list[list[Any]]) -> None:
        event = {"event": "records", "records": records}
        for subscriber in list(self._subscribers[role]) if records else ():
            subscriber.send(event)

    def _do_describe(self, client: ClientState, request: Message) -> None:
        client.record = replace(client.record, info=request["info"])
        if client.is_member:
            self._publish(client.record.role, [client.record.pack()])

    def _do_heartbeat(self, client: ClientState, request: Message) -> None:
        """`handle` has noted the time and the step."""
        if request.get("was_terminated") and not self._flags["stop_requested"]:
            self._tell("stop", client)
            self.request_stop()

    def _do_leave(self, client: ClientState, request: Message) -> None:
        crash = Crash(*request["crash"]) if request["crash"] else None
        self._tell("leave", client, crash=crash)
        self.close(client, f"raised {crash.summary}" if crash else ORDERLY)

    def _do_report_exit(self, client: ClientState, request: Message) -> None:
        self.depart((Role(request["role"]), request["rank"]), request["how"])

    def _do_subscribe(self, client: ClientState, request: Message) -> None:
        self._subscribers[role := Role(request["role"])].add(client)
        client.send({"event": "records", "records": self._records(role)})

    def _do_members(self, client: ClientState, request: Message) -> list[Any]:
        return self._records(Role(request["role"]))

    def _records(self, role: Role) -> list[Any]:
        return [self.members[role][rank].record.pack() for rank in sorted(self.members[role])]

    def _do_put(self, client: ClientState, request: Message) -> None:
        self.store.put(client, request["key"], request["value"])

    def _do_add(self, client: ClientState, request: Message) -> int:
        return self.store.add(client, request["key"], request["amount"])

    def _do_delete(self, client: ClientState, request: Message) -> None:
        self.store.delete(client, request["key"])

    def _do_get(self, client: ClientState, request: Message) -> Any:
        owner = (Role(request["owner"][0]), request["owner"][1]) if request["owner"] else None
        return self.store.get(client, request["id"], request["key"], owner)

    def _do_cancel(self, client: ClientState, request: Message) -> None:
        """Answers a wait with a DeadlineError, unless its real answer is already on its way."""
        request_id = request["request"]
        if request["key"] is None:
            found = any(waiters.pop((client, request_id), None) for waiters in self._quorums.values())
        else:
            found = self.store.cancel(client, request_id, request["key"])
        if found:
            client.refuse(request_id, DeadlineError("cancelled"))

    def _do_wait_for(self, client: ClientState, request: Message) -> Any:
        role, count = Role(request["role"]), request["count"]
        if count > self.counts[role]:
            raise UsageError(f"cannot wait for {count} {role}s: the job has {self.counts[role]}")
        self._quorums[role, count][client, request["id"]] = request["answer"]
        self._settle_quorums(role)
        return LATER

    def _settle_quorums(self, role: Role) -> None:
        if not self._quorums:
            return
        absent = [rank for rank in self._departed[role] if rank not in self.members[role]]
        joined, possible = len(self.members[role]), self.counts[role] - len(absent)
        for quorum in [q for q in self._quorums if q[0] is role and not joined < q[1] <= possible]:
            members = None
            for (client, request_id), answer in self._quorums.pop(quorum).items():
                if joined < quorum[1]:
                    gone = f"{label(role, absent[0])} {self._departed[role][absent[0]]}"
                    client.refuse(request_id, PeerError(f"{gone} before it joined the job"))
                elif answer == "place":
                    client.answer(request_id, self._place(client))
                else:
                    members = members or self._records(role)
                    client.answer(request_id, members)

    def _place(self, client: ClientState) -> Message:
        """What a process cannot know until all workers are here: its neighbours, and its outward address."""
        if not self._slots:
            self._slots = number(Role.WORKER, [self._machines[rank] for rank in sorted(self._machines)])
        beside_us = client.address == client.dialled
        place: Message = {"bind_address": (beside_us and self._outward_address) or client.address}
        role, rank = client.identity
        return place | _neighbourhood(self._slots[rank]) if role is Role.WORKER else place

    def _do_enter(self, client: ClientState, request: Message) -> None:
        client.is_in_loop = True
        self._tell("entered", client, stops_at_commit=request["stops_at_commit"])
        if client.is_member:
            self._set_flags(is_looping=True)

    def _do_give_up(self, client: ClientState, request: Message) -> None:
        client.is_in_loop = False
        self._tell("finished", client, has_given_up=True)

    def _do_finish(self, client: ClientState, request: Message) -> Any:
        if self._flags["disruption"]:
            raise PeerError(self._flags["disruption"])
        if any(worker.regroup_id is not None for worker in self.members[Role.WORKER].values()):
            raise PeerError("the job is changing its size")
        self._leaving[client] = request["id"]
        self._release_leavers()
        return LATER

    def _release_leavers(self) -> None:
        if departed := next(iter(self._departed[Role.WORKER].items()), None):
            self._call_back_leavers(
                f"{label(Role.WORKER, departed[0])} {departed[1]} inside the elastic loop"
            )
        if len(self._leaving) < self.counts[Role.WORKER]:
            return
        leaving = self._leaving
        self._end_loop()
        for client, request_id in leaving.items():
            client.answer(request_id)

    def _end_loop(self) -> None:
        """From here on a worker's failure is the job's. Also after a deadlock, since no restart cures it."""
        self._leaving = {}
        for worker in self.members[Role.WORKER].values():
            if worker.is_in_loop:
                worker.is_in_loop = False
                self._tell("finished", worker)
        self._set_flags(is_looping=False, resize_wanted=False)

    def _call_back_leavers(self, cause: str) -> None:
        leaving, self._leaving = self._leaving, {}
        for client, request_id in leaving.items():
            client.refuse(request_id, PeerError(cause))

    def _do_regroup(self, client: ClientState, request: Message) -> Any:
        if self._refusal is not None:
            raise PeerError(self._refusal)
        crash = Crash(*request["crash"]) if request["crash"] else None
        client.regroup_id, client.report, client.is_in_loop = request["id"], request["report"], True
        if client.is_member and crash is not None:
            # Shards must stop waiting for this worker as if it had ended. For the rest, it is a disruption.
            self._broken_off.append(replace(client.record, departure="broke off to recover").pack())
            self.disrupt(f"{client.record.label} raised {crash.summary}")
        elif client.is_member:
            self.request_resize()
            self._call_back_leavers("the job is changing its size")
        self._tell("regrouping", client, crash=crash)
        return LATER

    def _do_suspect_deadlock(self, client: ClientState, request: Message) -> None:
        if _is_working(client) and client.record.departure is None:
            self._deadlocks.suspect(client)

    def _do_report_waits(self, client: ClientState, request: Message) -> None:
        self._deadlocks.take_report(client, request)

    def _do_accept_deadlock(self, client: ClientState, request: Message) -> Any:
        self._deadlocks.accept(client, request["id"])
        return LATER

    def _count_running_workers(self) -> int:
        return self.counts[Role.WORKER] - len(self._departed[Role.WORKER])

    def _find_judgeable(self) -> list[ClientState]:
        """Nobody during a loss or a regrouping, which will end every wait by itself."""
        processes = [*self.members[Role.WORKER].values(), *self.members[Role.SERVER].values()]
        is_settled = not self._flags["disruption"] and all(
            client.regroup_id is None
            and client.record.departure in ((None, ORDERLY) if client in self.connected else (ORDERLY,))
            for client in processes
        )
        return [client for client in processes if client in self.connected] if is_settled else []

    def _do_switched(self, client: ClientState, request: Message) -> None:
        if request["number"] == self.generation:
            self._note_switch(client)

    def _note_switch(self, server: ClientState | None) -> None:
        if server is not None:
            self._unswitched.discard(server)
        if not self._unswitched:
            held, self._held = self._held, []
            for worker, request_id in held:
                worker.answer(request_id, True)


def _is_working(client: ClientState) -> bool:
    return client.is_member and client.record.role is Role.WORKER


def _neighbourhood(slot: Slot) -> Message:
    return {name: getattr(slot, name) for name in ("local_rank", "local_size", "cross_rank", "cross_size")}


def _second_join(who: str, earlier: MemberRecord) -> UsageError:
    return UsageError(
        f"{who} cannot join twice: process {earlier.pid} on {earlier.host} took that place. "
        "A child process of a worker must not call gw.init()"
    )
