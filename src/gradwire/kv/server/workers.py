"""The workers of one store as a shard sees them, and every wait for one of them."""

import logging
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from gradwire.errors import DeadlineError, MismatchError, PeerError
from gradwire.job import Role, Settings
from gradwire.membership.records import list_ranks

_log = logging.getLogger("gradwire")


class Roster:
    """`changed` is the shard's one lock. All methods but `depart` expect it to be held."""

    def __init__(self, workers: int, settings: Settings) -> None:
        self.workers = workers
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
        started = time.monotonic()
        warn_at = started + self._settings.stall_warning_s
        limit_s = self._settings.stall_timeout_s
        while ranks := missing():
            for rank in (*ranks, worker):
                if rank in self.departures:
                    self._fail_for(rank, deed)
                if rank != worker and rank in self.at_barrier:
                    raise MismatchError(
                        f"worker {rank} waits at the barrier and did not {deed}; "
                        "all workers must make the same calls before a barrier"
                    )
            now = time.monotonic()
            story = f"waited {now - started:.0f} s for {list_ranks(Role.WORKER, ranks)} to {deed}"
            if limit_s is not None and now >= started + limit_s:
                raise DeadlineError(f"{story}; if that is normal, raise GRADWIRE_STALL_TIMEOUT_S")
            if now >= warn_at:
                _log.warning("%s: worker %d has %s", self._settings.label, worker, story)
                warn_at = now + self._settings.stall_warning_s
            self.changed.wait(min(warn_at, warn_at if limit_s is None else started + limit_s) - now)

    def barrier(self, worker: int, on_completion: Callable[[], None]) -> None:
        number = self._barriers
        self.at_barrier.add(worker)
        if len(self.at_barrier) == self.workers:
            on_completion()
            self.at_barrier.clear()
            self._barriers += 1
        self.changed.notify_all()

        def absent() -> list[int]:
            ranks = range(self.workers if self._barriers == number else 0)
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
