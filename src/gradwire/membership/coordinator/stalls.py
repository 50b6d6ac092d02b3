"""Traces a stall to the process that causes it. It does no I/O and takes no locks.

The one who notices a stall is the one who is healthy, and whoever it waits for may only be waiting in turn.
So on a complaint every worker and server surveys its own waits, and the coordinator follows them from the
complainant to the processes that wait for nobody. Complaints that come meanwhile share the next survey.

A warning only shows where those processes are. Past the stall timeout, the launcher evicts them if the job
can recover from that. Nothing else here evicts, so by default a busy worker may take as long as it likes.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

from gradwire.job import Role
from gradwire.membership.coordinator.clients import ClientState
from gradwire.membership.coordinator.registry import Registry
from gradwire.membership.protocol import Identity, Message
from gradwire.runtime.clock import Deadline
from gradwire.runtime.stalls import ELSEWHERE, SURVEY_S, Findings, Holdup, Survey

_ANSWER_S = SURVEY_S + 2.0
_STACKS_SHOWN = 3


class _Complaint(NamedTuple):
    client: ClientState
    request_id: int
    waiter: Identity
    waited_s: float
    limit_s: float | None


class StallInvestigator:
    """Call `advance` often while `is_busy`. `on_news` is the registry's, and None where nobody can evict."""

    def __init__(self, registry: Registry, on_news: Callable[[Message], None] | None) -> None:
        self._registry, self._on_news = registry, on_news
        self._queued: list[_Complaint] = []
        self._evicted: set[ClientState] = set()
        # Of the present survey.
        self._complaints: list[_Complaint] = []
        self._number = self._generation = 0
        self._deadline = Deadline(0)
        self._processes: dict[Identity, ClientState] = {}
        self._surveys: dict[Identity, Survey] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._complaints or self._queued)

    def complain(self, client: ClientState, request: Message) -> None:
        waiter = client.identity if request["waiter"] is None else (Role.WORKER, request["waiter"])
        self._queued.append(
            _Complaint(client, request["id"], waiter, request["waited_s"], request["limit_s"])
        )

    def take_survey(self, client: ClientState, request: Message) -> None:
        if request["number"] == self._number and self._processes.get(client.identity) is client:
            self._surveys[client.identity] = Survey.unpack(request["survey"])

    def advance(self) -> None:
        if self._complaints and (len(self._surveys) == len(self._processes) or self._deadline.has_passed):
            complaints, self._complaints = self._complaints, []
            graph = WaitGraph(self._surveys, [who for who in self._processes if who[0] is Role.WORKER])
            for complaint in complaints:
                self._judge(complaint, graph)
        if self._queued and not self._complaints:
            self._complaints, self._queued = self._queued, []
            self._begin_survey()

    def _begin_survey(self) -> None:
        self._number, self._generation = self._number + 1, self._registry.generation
        self._deadline, self._surveys = Deadline(_ANSWER_S), {}
        self._processes = {c.identity: c for c in self._members() if c in self._registry.connected}
        self._evicted.intersection_update(self._members())
        event = {"event": "survey", "number": self._number}
        for client in self._processes.values():
            client.send(event)

    def _members(self) -> list[ClientState]:
        return [
            client for role in (Role.WORKER, Role.SERVER) for client in self._registry.members[role].values()
        ]

    def _judge(self, complaint: _Complaint, graph: "WaitGraph") -> None:
        client, limit_s = complaint.client, complaint.limit_s
        can_recover = limit_s is not None and self._on_news is not None and self._registry.is_looping
        survey = self._surveys.get(client.identity)
        # Its wait has ended since, or else its host is too busy for a survey to mean anything.
        if (
            self._generation != self._registry.generation
            or not survey
            or survey.longest_s < complaint.waited_s
        ):
            client.answer(complaint.request_id, Findings("", "ask again" if can_recover else "raise"))
            return
        found, are_excused = graph.trace(complaint.waiter)
        causes = [self._processes[who] for who in found if who in self._processes]
        causes = [cause for cause in causes if cause.record.departure is None and cause.regroup_id is None]
        findings, victims = Findings(self._describe(causes, are_excused)), []
        is_evictable = all(cause.is_in_loop or cause.record.role is Role.SERVER for cause in causes)
        if can_recover and client.regroup_id is None and any(map(self._breaks_generation, self._members())):
            findings = Findings("", "await recovery")  # which ends waits, so those who had one look stuck
        elif can_recover and are_excused:
            findings = findings._replace(advice="ask again")
        elif can_recover and causes and is_evictable:
            findings, victims = findings._replace(advice="await recovery"), causes
        client.answer(complaint.request_id, findings)
        for victim in victims:
            if self._on_news is not None and victim not in self._evicted:
                self._evicted.add(victim)
                how = f"was evicted: it kept the others waiting for {limit_s:g} s (--stall-timeout)"
                self._on_news({"kind": "stuck", "id": victim.process_id, "step": victim.step, "how": how})

    def _breaks_generation(self, member: ClientState) -> bool:
        return member in self._evicted or member.regroup_id is not None or member.record.departure is not None

    def _describe(self, causes: list[ClientState], are_excused: bool) -> str:
        lines = []
        for cause in causes[:_STACKS_SHOWN]:
            record, survey = cause.record, self._surveys.get(cause.identity)
            who = f"{record.label} (process {record.pid} on {record.host})"
            if survey is None:
                lines.append(
                    f"{who} is silent: frozen, cut off, or in a call that holds Python's global lock"
                )
            elif record.role is Role.SERVER:
                lines.append(f"{who} runs, and waits for no worker")
            else:
                lines.append(f"{who} {'waits in turn' if are_excused else 'is'} at:\n{survey.stack}")
        if rest := causes[_STACKS_SHOWN:]:
            lines.append(f"{rest[0].record.label} and {len(rest) - 1} more hold up the job too")
        return "".join(f"\n{line}" for line in lines)


class WaitGraph:
    """Who waits for whom. A process that gave no survey waits for nobody."""

    def __init__(self, surveys: Mapping[Identity, Survey], workers: list[Identity]) -> None:
        self._surveys, self._workers = surveys, workers
        self._holdups: dict[Identity, list[Holdup]] = defaultdict(list)
        # A worker that waits for a shard's answer really waits for whomever that shard does on its behalf.
        self._relayed: set[tuple[Identity, Identity]] = set()
        for process, survey in surveys.items():
            for holdup in survey.holdups:
                waiter = process if holdup.waiter is None else (Role.WORKER, holdup.waiter)
                self._holdups[waiter].append(holdup)
                if holdup.waiter is not None:
                    self._relayed.add((waiter, process))

    def trace(self, waiter: Identity) -> tuple[list[Identity], bool]:
        """The causes of its wait, and whether they only wait for something outside the graph."""
        reached = sorted(self._reach(waiter))
        if ends := [who for who in reached if who not in self._holdups]:
            return ends, False
        not_in_a_call = [
            who for who in reached if who in self._surveys and self._surveys[who].stack is not None
        ]
        if excused := [who for who in not_in_a_call if ELSEWHERE in self._holdups[who]]:
            return excused, True
        # A circle. A worker whose main thread is stuck may be in it through a call in the background.
        return not_in_a_call if len(not_in_a_call) < len(reached) else [], False

    def _reach(self, waiter: Identity) -> set[Identity]:
        reached: set[Identity] = set()
        unvisited, has_all_workers = [waiter], False
        while unvisited:
            who = unvisited.pop()
            for holdup in self._holdups.get(who, ()):
                if holdup.absent is None:
                    absent = [] if has_all_workers else [other for other in self._workers if other != who]
                    has_all_workers = True
                else:
                    is_own = holdup.waiter is None
                    absent = [
                        other for other in holdup.absent if not (is_own and (who, other) in self._relayed)
                    ]
                unvisited += set(absent) - reached
                reached.update(absent)
        return reached
