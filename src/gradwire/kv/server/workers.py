"""The workers of one store as a shard sees them, and every wait for one of them.

No thread waits here. A request that cannot go on raises `MustWait` before it has changed anything, and is
carried out again from its start when the wait has ended.
"""

import threading
from collections.abc import Callable, Hashable

from gradwire.errors import Error, MismatchError, PeerError
from gradwire.job import Role, Settings
from gradwire.membership.records import list_ranks
from gradwire.runtime.stalls import Holdup
from gradwire.runtime.waiting import Wait

_BARRIER = "barrier"


class MustWait(Exception):
    def __init__(self, waiter: "Waiter") -> None:
        self.waiter = waiter


class StoreWorkers:
    """`lock` is the shard's one lock. All methods but `depart` expect it to be held."""

    def __init__(self, count: int, settings: Settings) -> None:
        self.count, self.settings = count, settings
        self.lock = threading.Lock()
        self.departures: dict[int, str] = {}
        self.casualty: int | None = None  # the first worker that did not leave in good order
        self.at_barrier: set[int] = set()
        self.waiters: dict[Hashable, dict[Waiter, None]] = {}  # by topic
        self.failures: dict[tuple[int, str], Error] = {}  # by worker and deed, for the repeated request
        self._barriers = 0
        self._entered: dict[int, int] = {}  # the number of the barrier that each waits at

    def depart(self, worker: int, how: str, *, orderly: bool) -> None:
        with self.lock:
            if worker not in self.departures:
                self.departures[worker] = how
                if not orderly and self.casualty is None:
                    self.casualty = worker
                for topic in list(self.waiters):
                    self.wake(topic)

    def is_running(self, worker: int) -> bool:
        return worker not in self.departures and worker not in self.at_barrier

    def require_no_casualty(self) -> None:
        if self.casualty is not None:
            raise PeerError(f"worker {self.casualty} {self.departures[self.casualty]}; its log has the cause")

    def wait(self, worker: int, missing: Callable[[], list[int]], deed: str, topic: Hashable) -> None:
        """Returns if `missing` names no worker that has yet to do `deed`, and raises if one never will.

        Otherwise raises `MustWait`. Whoever may end that wait must `wake` its topic.
        """
        if self.failures and (failure := self.failures.pop((worker, deed), None)):
            raise failure
        if self.awaited(worker, missing, deed):
            waiter = Waiter(self, worker, missing, deed, topic)
            self.waiters.setdefault(topic, {})[waiter] = None
            raise MustWait(waiter)

    def awaited(self, worker: int, missing: Callable[[], list[int]], deed: str) -> list[int]:
        ranks = missing()
        for rank in (*ranks, worker) if ranks and (self.departures or self.at_barrier) else ():
            if rank in self.departures:
                self.require_no_casualty()
                raise PeerError(
                    f"worker {rank} {self.departures[rank]} and did not {deed}; "
                    "give all workers the same number of steps, or use dist_async"
                )
            if rank != worker and rank in self.at_barrier:
                raise MismatchError(
                    f"worker {rank} waits at the barrier and did not {deed}; "
                    "all workers must make the same calls before a barrier"
                )
        return ranks

    def wake(self, topic: Hashable) -> None:
        for waiter in list(self.waiters.get(topic, ())):
            waiter.end_if_over()

    def barrier(self, worker: int, on_completion: Callable[[], None]) -> None:
        if worker not in self._entered:
            self._entered[worker] = self._barriers
            self.at_barrier.add(worker)
            if len(self.at_barrier) == self.count:
                on_completion()
                self.at_barrier.clear()
                self._barriers += 1
            for topic in list(self.waiters):
                if topic != _BARRIER or not self.at_barrier:
                    self.wake(topic)
        number = self._entered.pop(worker)

        def absent() -> list[int]:
            ranks = range(self.count if self._barriers == number else 0)
            return [rank for rank in ranks if rank not in self.at_barrier]

        try:
            self.wait(worker, absent, "reach the barrier", _BARRIER)
        except MustWait:
            self._entered[worker] = number
            raise
        except Error:
            self.at_barrier.discard(worker)
            raise


class Waiter:
    """One wait of a request. Only `end_if_over` expects the shard's lock to be held."""

    def __init__(
        self, workers: StoreWorkers, worker: int, missing: Callable[[], list[int]], deed: str, topic: Hashable
    ) -> None:
        self._workers, self._worker, self._missing = workers, worker, missing
        self._deed, self._topic = deed, topic
        self._wait = Wait.for_peers(workers.settings, label=f"{workers.settings.label}: worker {worker}")
        self._has_ended = self._has_failed = False
        self._resume: Callable[[], None] | None = None

    def on_end(self, resume: Callable[[], None]) -> None:
        with self._workers.lock:
            self._resume = resume
            if self._has_ended:
                resume()

    def end_if_over(self) -> list[int]:
        """Gives those for whom it still waits."""
        try:
            ranks = [] if self._has_ended else self._workers.awaited(self._worker, self._missing, self._deed)
        except Error:  # which the repeated request meets again
            ranks = []
        if not ranks:
            self._end()
        return ranks

    def check(self) -> str | None:
        """Warns or fails when it is time. Describes a wait that is slow enough to be part of a deadlock."""
        if not self._workers.lock.acquire(blocking=False):
            return None  # the shard is at work, perhaps for long
        try:
            ranks = self.end_if_over()
        finally:
            self._workers.lock.release()
        if not ranks:
            return None
        awaited = f"{list_ranks(Role.WORKER, ranks)} to {self._deed}"
        try:
            self._wait.check(lambda: awaited, Holdup.by_workers(ranks, waiter=self._worker))
        except Error as error:
            self.fail(error)
            return None
        return f"at the store, worker {self._worker} waits for {awaited}" if self._wait.is_slow else None

    def fail(self, error: Error) -> None:
        with self._workers.lock:
            if not self._has_ended:
                self._workers.failures[self._worker, self._deed], self._has_failed = error, True
                self._end()

    def forget(self) -> None:
        """After the repeat. If that had no need to wait, our failure must not meet a later request."""
        if self._has_failed:
            self._workers.failures.pop((self._worker, self._deed), None)

    def _end(self) -> None:
        if not self._has_ended:
            self._has_ended, waiters = True, self._workers.waiters
            del waiters[self._topic][self]
            if not waiters[self._topic]:
                del waiters[self._topic]
            if self._resume is not None:
                self._resume()
