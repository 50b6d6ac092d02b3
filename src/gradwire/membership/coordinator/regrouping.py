"""How the registry goes from one generation to the next. The launcher decides when, and who is in it.

    running --loss or error--> disrupted --all survivors regroup--> (launcher) --form--> running
    running --resize wanted, all regroup at a commit--------------> (launcher) --form--> running

Safety. One thread runs all of this, and each connection keeps its order, so a process sees every event of a
generation before the next one's start. A plan may name a process that has just died: the generation then
forms, and is disrupted at once. Workers leave the loop all together or not at all, so a loss finds either
everybody ready to recover or nobody.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from gradwire.errors import Error, PeerError
from gradwire.job import Role, label
from gradwire.membership.coordinator.clients import LATER, Identity, Message, Session
from gradwire.membership.coordinator.registry import ORDERLY, Registry, neighbourhood
from gradwire.membership.protocol import Plan
from gradwire.membership.records import Crash


class ElasticRegistry(Registry):
    def __init__(
        self,
        counts: Mapping[Role, int],
        generation: int = 0,
        on_news: Callable[[Message], None] | None = None,
    ) -> None:
        super().__init__(counts, generation, on_news)
        # Every process keeps a copy, so that it can look without asking.
        self._flags: Message = {
            "is_looping": False,
            "disruption": None,
            "resize_wanted": False,
            "stop_requested": False,
            "lost_feeders": [],
        }
        self._refusal: str | None = None
        self._leaving: dict[Session, int] = {}
        # The replies to `regroup` are held until every server has switched to the new generation.
        self._held: list[tuple[Session, int | None]] = []
        self._unswitched: set[Session] = set()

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
        for session in list(self.connected):
            session.refuse(session.regroup_id, PeerError(reason))
            session.regroup_id = None

    def form(self, plan: Plan) -> None:
        self.announce()
        over = PeerError(f"generation {self.generation} has ended")
        self.store.fail_doomed_waits(lambda session, *_: over if _is_working(session) else None)
        workers = [self.by_process[process_id] for process_id in plan.workers]
        servers = [self.by_process[process_id] for process_id in plan.new_servers]
        peers = [[s.record.rank if s.is_member else None, s.report] for s in workers]
        self.generation += 1
        replaced = [server.record.rank for server in servers]
        packed = [self.generation, peers, self.counts[Role.WORKER], replaced, plan.cause]
        for process_id in plan.retired:
            retired = self.by_process.pop(process_id)
            retired.answer(retired.regroup_id, False)
            retired.regroup_id = None
        departures = self._reseat(workers, servers)
        self.store.start_generation()
        self._flags |= {"disruption": None, "resize_wanted": False}
        places = {
            process_id: {"rank": slot.rank, **neighbourhood(slot)}
            for process_id, slot in plan.workers.items()
        }
        places |= {process_id: {} for process_id in plan.new_servers}
        self._broadcast({"event": "generation", "generation": packed, "places": places, "flags": self._flags})
        for session in (*workers, *servers):
            self._publish(session.record)
        self._unswitched = self.connected.intersection(self.members[Role.SERVER].values())
        for worker in workers:
            self._held.append((worker, worker.regroup_id))
            worker.regroup_id = worker.report = None
        for identity, how in departures:
            self.depart(identity, how)
        self._note_switch(None)

    def _reseat(self, workers: list[Session], servers: list[Session]) -> list[tuple[Identity, str]]:
        """Returns those in the new generation that have ended since the launcher last heard."""
        for session in self.members[Role.WORKER].values():
            session.is_member = False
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
        departures += [(s.identity, how) for s in (*workers, *servers) if (how := s.record.departure)]
        self._departed[Role.WORKER], self._departed[Role.SERVER] = {}, {}
        return departures

    def disconnect(self, session: Session) -> None:
        super().disconnect(session)
        self._note_switch(session)

    def depart(self, identity: Identity, how: str) -> None:
        is_news = identity[1] not in self._departed[identity[0]]
        super().depart(identity, how)
        if is_news and identity[0] is not Role.FEEDER and how != ORDERLY:
            self.disrupt(f"{label(*identity)} {how}")
        self._release_leavers()

    def _set_flags(self, **changes: Any) -> None:
        if any(self._flags[name] != value for name, value in changes.items()):
            self._flags |= changes
            self._broadcast({"event": "flags", "flags": self._flags})

    def _welcome(self, session: Session) -> Message:
        return {**super()._welcome(session), "flags": self._flags}

    def _doom(self, session: Session, key: str, owner: Identity | None) -> Error | None:
        error = super()._doom(session, key, owner)
        if error is None and self._flags["disruption"] and _is_working(session):
            return PeerError(f"{self._flags['disruption']} during the wait for {key!r}")
        return error

    def _do_heartbeat(self, session: Session, request: Message) -> None:
        if request.get("was_terminated") and not self._flags["stop_requested"]:
            self._tell("stop", session)
            self.request_stop()

    def _do_enter(self, session: Session, request: Message) -> None:
        session.is_in_loop = True
        self._tell("entered", session, stops_at_commit=request["stops_at_commit"])
        if session.is_member:
            self._set_flags(is_looping=True)

    def _do_give_up(self, session: Session, request: Message) -> None:
        session.is_in_loop = False
        self._tell("finished", session)

    def _do_finish(self, session: Session, request: Message) -> Any:
        if self._flags["disruption"]:
            raise PeerError(self._flags["disruption"])
        if any(worker.regroup_id is not None for worker in self.members[Role.WORKER].values()):
            raise PeerError("the job is changing its size")
        self._leaving[session] = request["id"]
        self._release_leavers()
        return LATER

    def _release_leavers(self) -> None:
        if departed := next(iter(self._departed[Role.WORKER].items()), None):
            self._call_back_leavers(
                f"{label(Role.WORKER, departed[0])} {departed[1]} inside the elastic loop"
            )
        if len(self._leaving) < self.counts[Role.WORKER]:
            return
        leaving, self._leaving = self._leaving, {}
        for session in leaving:
            self._do_give_up(session, {})
        self._set_flags(is_looping=False, resize_wanted=False)
        for session, request_id in leaving.items():
            session.answer(request_id)

    def _call_back_leavers(self, cause: str) -> None:
        leaving, self._leaving = self._leaving, {}
        for session, request_id in leaving.items():
            session.refuse(request_id, PeerError(cause))

    def _do_regroup(self, session: Session, request: Message) -> Any:
        if self._refusal is not None:
            raise PeerError(self._refusal)
        crash = Crash(*request["crash"]) if request["crash"] else None
        session.regroup_id, session.report, session.is_in_loop = request["id"], request["report"], True
        if session.is_member and crash is not None:
            # The others, servers included, must stop waiting for this worker as if it had ended.
            self._unannounced.append(replace(session.record, departure="broke off to recover").pack())
            self.disrupt(f"{session.record.label} raised {crash.summary}")
        elif session.is_member:
            self.request_resize()
            self._call_back_leavers("the job is changing its size")
        self._tell("regrouping", session, crash=crash)
        return LATER

    def _do_switched(self, session: Session, request: Message) -> None:
        if request["number"] == self.generation:
            self._note_switch(session)

    def _note_switch(self, server: Session | None) -> None:
        if server is not None:
            self._unswitched.discard(server)
        if not self._unswitched:
            held, self._held = self._held, []
            for worker, request_id in held:
                worker.answer(request_id, True)


def _is_working(session: Session) -> bool:
    return session.is_member and session.record.role is Role.WORKER
