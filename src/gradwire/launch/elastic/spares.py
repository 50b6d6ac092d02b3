"""Keeps `--spares` workers waiting on each host, so that a replacement has already started."""

import time
from collections import Counter
from collections.abc import Callable, Mapping

from gradwire.job import Role, Slot
from gradwire.launch.agents import Agents
from gradwire.launch.processes import Process, ProcessTable
from gradwire.membership.coordinator.server import Coordinator
from gradwire.runtime.spare import ELASTIC_FUNCTION

_RESTART_DELAY_S = 1.0
# After so many have ended in a row before they were ready, no more are started in that generation.
_MAX_FAILED_STARTS = 2


class SparePool:
    """Belongs to the supervisor's thread. A spare's end costs no restart, and is never the job's."""

    def __init__(
        self,
        per_host: int,
        table: ProcessTable,
        agents: Agents,
        coordinator: Coordinator,
        note: Callable[[str], None],
    ) -> None:
        self._per_host, self._table, self._agents = per_host, table, agents
        self._coordinator, self._note = coordinator, note
        self._failed_starts: Counter[tuple[str, int]] = Counter()  # by host and generation
        self._next_start = 0.0
        self._has_advised = False

    def replenish(self, members: list[Process], slots: Mapping[str, int]) -> None:
        """While the job trains. `slots` has the hosts on which a replacement could start."""
        for spare in list(self._table.spares.values()):
            if not slots.get(spare.slot.host):
                self._discard(spare)
        present = Counter(spare.slot.host for spare in self._table.spares.values())
        generation, workers = self._coordinator.generation, len(members)
        added = [
            self._table.add_spare(_made_up_slot(host, workers, count), count)
            for host, count in slots.items()
            if count and self._may_start_on(host)
            for _ in range(self._per_host - present[host])
        ]
        self._publish()
        if added:
            self._table.start(added, self._agents, generation=generation, workers=workers)

    def take(self, slot: Slot) -> Process | None:
        """The readiest spare on the slot's host, as a newcomer in that slot."""
        spares = [spare for spare in self._table.spares.values() if spare.slot.host == slot.host]
        if not spares:
            return None
        spare = min(spares, key=lambda spare: (spare.waits_at is None, not spare.has_own_device))
        self._table.promote(spare, slot)
        self._publish()
        return spare

    def note_wait(self, spare: Process, needs: str, line: str | None) -> None:
        spare.waits_at = f"{needs} ({line})" if line else needs
        self._failed_starts.pop((spare.slot.host, self._coordinator.generation), None)
        self._publish()
        if needs != ELASTIC_FUNCTION and not self._has_advised:
            self._has_advised = True
            self._note(
                f"spares wait at {spare.waits_at}, which depends on the worker that they will replace. "
                "The rest of the script's start-up adds to each recovery"
            )

    def note_end(self, spare: Process) -> None:
        was_asked, key = spare.stopped, (spare.slot.host, self._coordinator.generation)
        self._discard(spare)
        if was_asked:
            return
        self._next_start = time.monotonic() + _RESTART_DELAY_S
        self._failed_starts[key] += spare.waits_at is None
        is_last = self._failed_starts[key] >= _MAX_FAILED_STARTS
        sequel = "spares fail to start there, so the job goes on without" if is_last else "starting another"
        self._note(f"a spare on {spare.slot.host} {spare.account}; {sequel}")

    def clear(self) -> None:
        for spare in list(self._table.spares.values()):
            self._discard(spare)

    def _may_start_on(self, host: str) -> bool:
        """Not before the host's fork server is ready, which a spare would only repeat."""
        has_failed = self._failed_starts[host, self._coordinator.generation] >= _MAX_FAILED_STARTS
        is_due = time.monotonic() >= self._next_start
        return is_due and not has_failed and not self._agents.by_host[host].is_preloading

    def _discard(self, spare: Process) -> None:
        spare.is_dismissed = True
        self._table.drop(spare)
        self._coordinator.dismiss(spare.id, "is no longer needed")
        self._publish()

    def _publish(self) -> None:
        self._coordinator.spares = {
            spare.id: {"host": spare.slot.host, "pid": spare.pid, "waits_at": spare.waits_at}
            for spare in self._table.spares.values()
        }


def _made_up_slot(host: str, workers: int, slots: int) -> Slot:
    """Never rank 0, which has the keyboard. The local size gives it a worker's share of an empty host."""
    on_host = min(slots, workers)
    return Slot(Role.WORKER, workers - 1, host, on_host - 1, on_host, 0, 1)
