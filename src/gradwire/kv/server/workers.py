"""The workers of one store as a shard sees them, and every wait for one of them."""

import threading
from collections.abc import Callable
from typing import NoReturn

from gradwire.errors import MismatchError, PeerError
from gradwire.job import Role, Settings
from gradwire.membership.records import list_ranks
from gradwire.runtime.stalls import Holdup
from gradwire.runtime.waiting import Wait


class StoreWorkers:
    """`changed` is the shard's one lock. All methods but `depart` expect it to be held."""

    def __init__(self, count: int, settings: Settings) -> None:
        self.count = count
        self.changed = threading.Condition(threading.Lock())
        self.departures: dict[int, str] = {}
        self.casualty: int | None = None  # the first worker that did not leave in good order
        self.at_barrier: set[int] = set()
        self._barriers = 0
        self._settings = settings

    def depart(self, worker: int, how: str, *, orderly: bool) -> None:
        with self.changed:
            if worker not in self.departures:
                self.departures[worker] = how
                if not orderly and self.casualty is None:
                    self.casualty = worker
                self.changed.notify_all()

    def is_running(self, worker: int) -> bool:
        return worker not in self.departures and worker not in self.at_barrier

    def require_no_casualty(self) -> None:
        if self.casualty is not None:
            raise PeerError(f"worker {self.casualty} {self.departures[self.casualty]}; its log has the cause")

    def wait(self, worker: int, missing: Callable[[], list[int]], deed: str) -> None:
        """Returns once `missing` names no worker that has yet to do `deed`, or raises if one never will."""
        if not (ranks := missing()):
            return
        wait = Wait.for_peers(self._settings, label=f"{self._settings.label}: worker {worker}")

        def awaited() -> str:
            return f"{list_ranks(Role.WORKER, ranks)} to {deed}"

        while ranks:
            for rank in (*ranks, worker):
                if rank in self.departures:
                    self._fail_for(rank, deed)
                if rank != worker and rank in self.at_barrier:
                    raise MismatchError(
                        f"worker {rank} waits at the barrier and did not {deed}; "
                        "all workers must make the same calls before a barrier"
                    )
            wait.check(awaited, Holdup.by_workers(ranks, waiter=worker))
            if not self.changed.wait(wait.sleep_s):
                self.changed.release()  # in a deadlock, every waiter has to get here before any returns
                try:
                    wait.blocked(detail=f"at the store, worker {worker} waits for {awaited()}")
                finally:
                    self.changed.acquire()
            ranks = missing()

    def barrier(self, worker: int, on_completion: Callable[[], None]) -> None:
        number = self._barriers
        self.at_barrier.add(worker)
        if len(self.at_barrier) == self.count:
            on_completion()
            self.at_barrier.clear()
            self._barriers += 1
        self.changed.notify_all()

        def absent() -> list[int]:
            ranks = range(self.count if self._barriers == number else 0)
            return [rank for rank in ranks if rank not in self.at_barrier]

        try:
            self.wait(worker, absent, "reach the barrier")
        finally:
            self.at_barrier.discard(worker)

    def _fail_for(self, rank: int, deed: str) -> NoReturn:
        self.require_no_casualty()
        raise PeerError(
            f"worker {rank} {self.departures[rank]} and did not {deed}; "
            "give all workers the same number of steps, or use dist_async"
        )
