"""Says whom a group's slow operations wait for, and ends them at a deadlock or a limit."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from gradwire.collectives.header import JOIN
from gradwire.collectives.mesh.links import PeerLinks
from gradwire.collectives.negotiation.matching import name_ranks
from gradwire.job import Settings
from gradwire.runtime.clock import POLL_S
from gradwire.runtime.context import context
from gradwire.runtime.stalls import Holdup, Stalls
from gradwire.runtime.waiting import Wait

if TYPE_CHECKING:
    from gradwire.collectives.operation import Operation

_NAMES_IN_A_REPORT = 5
_TIMEOUT_REMEDY = "if that is normal, raise the timeout of the call or its process group"


class StallWatch:
    """`unpaired` gives the positions that have yet to announce an operation which this rank has."""

    def __init__(
        self, settings: Settings, links: PeerLinks, unpaired: Callable[[Operation], Sequence[int]]
    ) -> None:
        self._settings, self._links, self._unpaired = settings, links, unpaired
        self._stall, self._reported_at = Wait(settings.label), 0.0
        self._limit = self._stall
        self._holdup, self._held_up_at = self._held_up_by(()), 0.0

    def as_leader(
        self, outstanding: list[Operation], awaited: Operation | None, silent: Sequence[int]
    ) -> None:
        """For the thread that leads the engine. `silent` ranks are not in this round."""
        settings = self._settings
        if not (awaited and awaited.finished):
            Wait(settings.label, started=outstanding[0].submitted_at).blocked(
                self._describe(awaited) if awaited else None
            )
        oldest = [each for each in outstanding[:_NAMES_IN_A_REPORT] if each.signature["kind"] != JOIN]
        self._holdup = holdup = self._held_up_by(silent or (self._unpaired(oldest[0]) if oldest else ()))
        self._held_up_at = time.monotonic()
        if not oldest:
            context.part(Stalls).note(holdup)
            return
        started = oldest[0].submitted_at

        def report(waiting: Sequence[Operation] = oldest) -> str:
            self._reported_at = time.monotonic()
            calls = "; ".join(f"{each} waits for {self._name_missing(each, silent)}" for each in waiting)
            return f"its peers: {calls}. Check that every rank makes the same calls"

        # Each operation has its own limit. Warnings share a clock, or many late futures would flood the log.
        if self._limit.started != started:
            self._limit = Wait.for_peers(settings, started=started, warns=False)
        self._limit.check(report, holdup)
        if timed := [operation for operation in outstanding if operation.timeout_s]:
            due = min(timed, key=lambda operation: operation.submitted_at + (operation.timeout_s or 0))
            wait = Wait(
                settings.label, timeout_s=due.timeout_s, remedy=_TIMEOUT_REMEDY, started=due.submitted_at
            )
            wait.check(lambda: report([due]))
        if started > self._reported_at:
            self._stall = Wait(settings.label, warning_s=settings.stall_warning_s, started=started)
        self._stall.check(report, holdup)

    def as_follower(self, operation: Operation) -> None:
        """For a thread that waits while another leads. Only the leader raises, for the whole group."""
        if time.monotonic() - self._held_up_at < POLL_S:  # or else the leader itself may be stuck
            context.part(Stalls).note(self._holdup)
        Wait(self._settings.label, started=operation.submitted_at).blocked(
            self._describe(operation), raises=False
        )

    def _describe(self, operation: Operation) -> str:
        """Two groups may have the same ranks, and their calls would otherwise look as if they paired."""
        serial, ranks = self._links.key.partition(".")[2], self._links.ranks
        if len(ranks) == self._settings.workers and serial in ("", "1"):
            return str(operation)
        return f"{operation} on group {serial} of {name_ranks(ranks)}"

    def _name_missing(self, operation: Operation, silent: Sequence[int]) -> str:
        missing = silent or self._unpaired(operation)
        return name_ranks([self._links.ranks[at] for at in missing]) if missing else "its data"

    def _held_up_by(self, missing: Sequence[int]) -> Holdup:
        """Gloo and NCCL do not say whose data is missing, so then it may be any peer's."""
        ranks, own = self._links.ranks, self._links.position
        return Holdup.by_workers(ranks[at] for at in missing or range(len(ranks)) if at != own)
