"""Finds that every worker is blocked on a call that no other can make. It does no I/O and takes no locks.

A worker whose call has become slow says so once. When all have, the coordinator probes the workers and the
servers, which answer with a `Report`, or with None if any of their threads may be running. The next probe
follows once every worker has said again that it is blocked. A job in which one worker is merely slow is thus
never probed, and one whose calls are quick sends nothing at all.

Safety. A verdict needs a run of probes that all give the same reports, in which no ledger can move.

1. Nothing is on its way. Counts only grow, so each held its value from a process's first report to its last,
   and all held together at the moment between the first two probes. At that moment both ends of each line had
   counted the same messages. All ranks of a group had finished the same operations, and no name was
   outstanding on all of them. An operation whose data is moving is outstanding on all, or finished on some.
   A reply or news from the coordinator reaches a process before any later probe does.
2. No thread is about to act. An idle thread can be woken only by another, and its mark shows that it was not.
   A blocked thread has found its wait unfinished during the run, so it has dealt with all that had arrived.
   In doing so it may have ended another's wait, so each must find that a second time, after all have once.
3. So whatever happened next would have to be caused by something that had happened before it, and nothing can
   be first. Time plays no part in this: a slow machine only delays the verdict.

A loss does come from outside, and there is no verdict while one is being dealt with. What the argument cannot
see is a script that a signal handler, or a callback from a thread outside Python, would have moved on.

Each blocked thread accepts the verdict, and raises only when all have. Otherwise the first to raise could
end, or make the missing call, and the others would see that in the verdict's place.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

from gradwire.job import Role
from gradwire.membership.coordinator.clients import ClientState
from gradwire.membership.protocol import Message
from gradwire.membership.records import list_ranks
from gradwire.runtime.blocked import Ledger, Report

_CONFIRMATIONS = 2
_CALLS_IN_A_VERDICT = 12


class DeadlockDetector:
    """`find_processes` gives the connected workers and servers, or none while the job must not be judged.

    `count_workers` gives the number of workers that have not ended.
    """

    def __init__(
        self,
        find_processes: Callable[[], Collection[ClientState]],
        count_workers: Callable[[], int],
        on_verdict: Callable[[], None],
    ) -> None:
        self._find_processes, self._count_workers = find_processes, count_workers
        self._on_verdict = on_verdict
        self._suspects: set[ClientState] = set()
        self._probe = 0
        self._unanswered: set[ClientState] = set()
        self._reports: dict[ClientState, Report | None] = {}
        # The run of equal reports: what they say, the probe to confirm next, and how many have been.
        self._standstill: dict[ClientState, Report] = {}
        self._to_confirm = self._confirmations = 0
        self._raisers = 0
        self._accepted: list[tuple[ClientState, int]] = []

    def suspect(self, worker: ClientState) -> None:
        self._suspects.add(worker)
        self._probe_if_due()

    def take_report(self, client: ClientState, request: Message) -> None:
        if request["number"] == self._probe and client in self._unanswered:
            self._unanswered.remove(client)
            self._reports[client] = request["report"] and Report.unpack(request["report"])
            if not self._unanswered:
                self._judge()
                self._probe_if_due()

    def forget(self, client: ClientState) -> None:
        """For a process that has left the job or the coordinator."""
        self._suspects.discard(client)
        self._unanswered.discard(client)
        self._probe_if_due()

    def accept(self, client: ClientState, request_id: int) -> None:
        self._accepted.append((client, request_id))
        if len(self._accepted) >= self._raisers:
            accepted, self._accepted, self._raisers = self._accepted, [], 0
            for each, its_request in accepted:
                each.answer(its_request)

    def _probe_if_due(self) -> None:
        if self._unanswered or not self._suspects or len(self._suspects) < self._count_workers():
            return
        if processes := self._find_processes():
            self._probe += 1
            self._unanswered, self._reports = set(processes), {}
            self._suspects.clear()
            for client in processes:
                client.send({"event": "probe", "number": self._probe})

    def _judge(self) -> None:
        reports = {client: report for client, report in self._reports.items() if report is not None}
        if reports.keys() != set(self._find_processes()) or not _is_stuck(reports):
            self._standstill = {}
            return
        standstill = {client: report._replace(confirmed=0) for client, report in reports.items()}
        if standstill != self._standstill:
            self._standstill, self._to_confirm, self._confirmations = standstill, self._probe, 0
        elif all(report.confirmed >= self._to_confirm for report in reports.values()):
            self._to_confirm, self._confirmations = self._probe, self._confirmations + 1
        if self._confirmations == _CONFIRMATIONS:
            self._standstill, self._accepted = {}, []
            self._raisers = sum(report.raisers for report in reports.values())
            self._on_verdict()
            event = {"event": "deadlock", "verdict": _describe(reports)}
            for client in reports:
                client.send(event)


def _is_stuck(reports: Mapping[ClientState, Report]) -> bool:
    running = [c for c in reports if c.record.role is Role.WORKER and c.record.departure is None]
    if not running or not all(reports[worker].calls for worker in running):
        return False
    by_key = defaultdict(list)
    for report in reports.values():
        for ledger in report.ledgers:
            by_key[ledger.key].append(ledger)
    return not any(map(_can_move, by_key.values()))


def _can_move(ledgers: list[Ledger]) -> bool:
    """A party that gave no ledger has yet to make the group, and so has done nothing, or has closed it."""
    if not any(ledger.is_needed for ledger in ledgers):
        return False
    if len(ledgers) < ledgers[0].parties:
        return any(ledger.done for ledger in ledgers)
    if any(ledger.done != ledgers[0].done for ledger in ledgers):
        return True
    calls = [set(ledger.calls) for ledger in ledgers if not ledger.stands_in]
    return not calls or bool(set.intersection(*calls))


def _describe(reports: Mapping[ClientState, Report]) -> str:
    ranks_by_place = defaultdict(list)
    for client in sorted(reports, key=lambda client: client.record.rank):
        if client.record.role is Role.WORKER:
            calls = " and in ".join(dict.fromkeys(reports[client].calls))
            ranks_by_place[f"in {calls}" if calls else "at the end of the script"].append(client.record.rank)
    places = [
        f"{list_ranks(Role.WORKER, ranks)} {'is' if len(ranks) == 1 else 'are'} {place}"
        for place, ranks in ranks_by_place.items()
    ]
    details = sorted({detail for report in reports.values() for detail in report.details})
    return (
        f"every worker waits for a call that no other can make: {_some([*places, *details])}. "
        "Make every worker reach the same calls: look for a branch on the rank, an early return, "
        "or unequal numbers of batches"
    )


def _some(clauses: list[str]) -> str:
    more = len(clauses) - _CALLS_IN_A_VERDICT
    return "; ".join(clauses[:_CALLS_IN_A_VERDICT]) + (f"; and {more} more" if more > 0 else "")
