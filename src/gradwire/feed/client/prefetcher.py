"""Gets a sequence of batches from a changing set of feeders, in order and ahead of need."""

import logging
import os
import secrets
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from gradwire.errors import Error, MismatchError, PeerError, UsageError
from gradwire.feed.batch.current_sample import NO_SAMPLE, OPENING
from gradwire.feed.batch.segments import Loans
from gradwire.feed.client.connection import FeederConnection, Reply
from gradwire.feed.client.directory import FeederDirectory
from gradwire.feed.client.schedule import FeederState, PrefetchSchedule
from gradwire.feed.client.worker import FeedWorker
from gradwire.feed.errors import DatasetError
from gradwire.feed.protocol.messages import FeederCrash, FeederInfo
from gradwire.feed.sampling.plan import Task
from gradwire.runtime.context import Stage, context
from gradwire.runtime.threads import Background
from gradwire.runtime.waiting import Wait

MAX_CRASHES = 3
_CHECK_INTERVAL_S = 0.05
_SPARE_SEGMENTS = 16

_log = logging.getLogger("gradwire.feed")


class FeedersGoneError(PeerError):
    """No feeder is left to ask."""


class Prefetcher:
    """One thread at a time calls `size`, `restart`, `extend` and `take`. Its connections call the `on_`s.

    Give `size` and `fingerprint` if they are known already. A feeder whose copy differs is then an error.
    `worker` is None in a service, which reads from its own feeders.
    """

    def __init__(
        self,
        directories: Sequence[FeederDirectory],
        prefetch_bytes: int,
        *,
        warning_s: float,
        timeout_s: float | None,
        worker: FeedWorker | None = None,
        prepare: Callable[[Any], Any] = lambda batch: batch,
        size: int | None = None,
        fingerprint: int = 0,
        sends_indices: bool = False,
    ) -> None:
        self.fingerprint = fingerprint  # of the source, once its size is known
        self.sends_indices = sends_indices
        self.identity = 1 + secrets.randbits(62)
        self.loans = Loans()
        self._directories = directories
        self._warning_s, self._timeout_s = warning_s, timeout_s
        self._worker = worker
        self._prepare = prepare
        self._pid = os.getpid()
        self._changed = threading.Condition()  # guards all that follows
        self._schedule = PrefetchSchedule(prefetch_bytes)
        self._connections: dict[str, FeederConnection | None] = {}
        self._feeders: dict[FeederConnection, FeederState] = {}
        self._delivered: Counter[str] = Counter()
        self._crashes: defaultdict[int, dict[tuple[str, int], FeederCrash]] = defaultdict(dict)
        self._size = size
        self._sized_by = self._label
        self._failure: Error | None = None
        self._closed = False
        context.on_exit(Stage.FEEDS, self.close)
        for directory in directories:
            directory.watch(partial(self._notice, directory))

    def size(self) -> int:
        """The source's length. Waits until one feeder has built it."""
        with self._changed:
            self._wait(lambda: self._size is not None, "the source to be built")
            return self._size or 0

    def restart(self, tasks: Iterator[Task]) -> None:
        with self._changed:
            self._schedule.restart(tasks)
            self._dispatch()

    def extend(self, tasks: Iterator[Task]) -> None:
        """Tasks to follow those given before."""
        with self._changed:
            self._schedule.extend(tasks)
            self._dispatch()

    def take(self) -> Any:
        """The batch of the next task. The caller knows how many there are."""
        with self._changed:
            ticket = self._schedule.window[0]
            self._wait(lambda: ticket.done, "a batch")
            self._schedule.window.popleft()
            # A stalled feeder may hold on to the ticket for long.
            outcome, ticket.outcome = ticket.outcome, None
            self._dispatch()
        if isinstance(outcome, DatasetError):
            raise outcome
        return outcome

    def status(self) -> dict[str, Any]:
        with self._changed:
            feeders = {
                name: {"state": self._state(connection), "batches": self._delivered[name]}
                for name, connection in sorted(self._connections.items())
            }
            return {"prefetched_bytes": sum(t.nbytes for t in self._schedule.window), "feeders": feeders}

    def close(self) -> None:
        if self._pid == os.getpid():
            context.cancel_on_exit(self.close)
            self._closed = True
            for directory in self._directories:
                directory.close()
            with self._changed:
                self._schedule.restart(iter(()))
                connections = [
                    connection for connection in self._connections.values() if connection is not None
                ]
                self._changed.notify_all()
            for connection in connections:
                connection.close()
            for connection in connections:
                connection.join()

    def close_soon(self) -> None:
        """For finalizers, which may interrupt a thread that holds any lock."""
        if self._pid == os.getpid() and not self._closed:
            Background("feed-close", self.close, outlasts_script=True)

    def on_open(self, connection: FeederConnection, size: int, fingerprint: int) -> None:
        with self._changed:
            if self._size is None:
                self._size, self.fingerprint, self._sized_by = size, fingerprint, connection.name
            elif self._size != size:
                raise MismatchError(
                    f"the source has {size} samples in {connection.name}, but {self._size} in "
                    f"{self._sized_by}; every feeder needs the same data"
                )
            elif self.fingerprint != fingerprint:
                raise MismatchError(
                    f"the source's files hold other data in {connection.name} than in {self._sized_by}; "
                    "every feeder needs the same files, and they must not change during a job"
                )
            self._feeders[connection] = self._schedule.add_feeder(time.monotonic())
            self._dispatch()
            self._changed.notify_all()

    def on_replies(self, connection: FeederConnection, replies: list[Reply]) -> None:
        try:
            outcomes = [got if isinstance(got, DatasetError) else self._prepare(got) for _, got, _ in replies]
        except Exception as error:
            raise Error(f"{self._label} cannot place a batch: {error!r}") from error
        with self._changed:
            feeder = self._feeders[connection]
            for (ticket, _, nbytes), outcome in zip(replies, outcomes, strict=True):
                self._delivered[connection.name] += self._schedule.settle(feeder, ticket, outcome, nbytes)
            self._schedule.clock(feeder, len(replies), time.monotonic())
            self._dispatch()
            self._changed.notify_all()

    def on_loss(self, connection: FeederConnection) -> None:
        with self._changed:
            if (feeder := self._feeders.pop(connection, None)) is not None:
                self._schedule.remove_feeder(feeder)
                self._dispatch()

    def on_failure(self, error: Error) -> None:
        with self._changed:
            self._failure = self._failure or error
            self._changed.notify_all()

    @property
    def _label(self) -> str:
        return "the service" if self._worker is None else self._worker.label

    def _notice(self, directory: FeederDirectory, name: str, info: FeederInfo | None) -> None:
        with self._changed:
            old = self._connections.get(name)
            if self._closed or (old and info and old.endpoint == info.endpoint):
                return
            if old is not None:
                old.close()
            self._connections[name] = None
            if info is None:
                return
            for crash in info.crashes:
                if crash.reader == self.identity:
                    self._count(name, crash)
            if self._failure is None:
                self._connections[name] = FeederConnection(name, info.endpoint, directory, self)

    def _count(self, name: str, crash: FeederCrash) -> None:
        crashes = self._crashes[crash.ticket]
        crashes[name, crash.pid] = crash
        if len(crashes) < MAX_CRASHES:
            return
        verdict = f"killed {len(crashes)} feeders in a row ({name} {crash.how})"
        if crash.ticket == OPENING:
            self.on_failure(DatasetError(f"building the source {verdict}; does it fit their memory?"))
        for ticket in self._schedule.window:
            if ticket.number == crash.ticket and not ticket.done:
                ticket.done, ticket.outcome = True, _culprit(ticket.task, list(crashes.values()), verdict)
                self._changed.notify_all()

    def _dispatch(self) -> None:
        if requests := self._schedule.assign(time.monotonic()):
            connections = {feeder: connection for connection, feeder in self._feeders.items()}
            spares = max(2, _SPARE_SEGMENTS // len(connections))
            for feeder, tickets in requests.items():
                connections[feeder].ask([(each.number, each.task, each.suspect) for each in tickets], spares)

    def _wait(self, ready: Callable[[], bool], wanted: str) -> None:
        label, remedy = self._label, "look at the feeders, or raise the feed's timeout_s"
        wait = Wait(label, warning_s=self._warning_s, timeout_s=self._timeout_s, remedy=remedy)
        while True:
            if self._closed or self._pid != os.getpid():
                raise UsageError(f"{label} read from a feed that is closed, or belongs to a parent process")
            if self._failure is not None:
                raise self._failure
            if ready():
                return
            if not self._feeders:
                reasons = [directory.absence() for directory in self._directories]
                if all(reasons):
                    raise FeedersGoneError(f"{label} waited for {wanted}, but {'; '.join(map(str, reasons))}")
            self._changed.wait(_CHECK_INTERVAL_S)
            if ready():
                continue
            if self._worker is not None:
                self._worker.check_generation()
            self._schedule.find_stalled(time.monotonic())
            self._dispatch()
            wait.check(lambda: f"{wanted} ({self._summary()})")

    def _state(self, connection: FeederConnection | None) -> str:
        if connection is None:
            return "gone"
        if (feeder := self._feeders.get(connection)) is None:
            return "unreachable" if connection.trouble else "starting"
        return "stalled" if feeder.stalled else "slow" if feeder.slow else "working"

    def _summary(self) -> str:
        states = [
            (each and each.trouble) or f"{name} is {self._state(each)}"
            for name, each in self._connections.items()
        ]
        return "; ".join(states) or "no feeder has joined"


def _culprit(task: Task, crashes: list[FeederCrash], verdict: str) -> DatasetError:
    samples = sorted({crash.sample for crash in crashes} - {NO_SAMPLE})
    if len(samples) == 1:
        return DatasetError(f"loading sample {samples[0]} {verdict}; repair or remove it", samples[0])
    during = f", at samples {', '.join(map(str, samples))}" if samples else ""
    return DatasetError(
        f"the batch at positions {task.start}:{task.stop} of epoch {task.epoch} {verdict}{during}; "
        "look at collate_fn, and at the feeders' memory"
    )
