"""Pairs a group's operations across its ranks, and runs them in one order.

Ranks that have operations outstanding meet in rounds. In a round each announces the headers that it has not
yet announced, so all ranks see the same headers in the same order, and run whatever is complete. A rank with
nothing outstanding stays away, which delays nobody: no operation can complete without it.

One thread at a time leads the rounds. A caller that blocks leads them itself, saving two thread switches;
a background thread leads while only futures are outstanding.

An operation that `overlaps` may still be in flight between hosts when the next round begins. So the headers
of a step's buckets run ahead of their data, and the network never waits for a round.
"""

from __future__ import annotations

import copy
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import msgpack

from gradwire.collectives.header import JOIN, CallHeader, Match
from gradwire.collectives.mesh.directory import CHECK_INTERVAL_S
from gradwire.collectives.mesh.links import PeerLinks
from gradwire.collectives.negotiation.matching import Matcher, disagreement
from gradwire.collectives.negotiation.stalls import StallWatch
from gradwire.errors import Error, MismatchError, PeerError, UsageError
from gradwire.job import Settings
from gradwire.runtime.blocked import BlockedThreads, Ledger
from gradwire.runtime.clock import POLL_S, Deadline
from gradwire.runtime.context import context
from gradwire.runtime.threads import Background
from gradwire.trace.meter import meter

if TYPE_CHECKING:
    from gradwire.collectives.operation import Operation, StandIn
    from gradwire.collectives.transports.routes import Routes

MAX_OUTSTANDING = 65536
_IDLE_PAUSES_S = (0.0, 0.0002, 0.001, 0.005)
_DRAIN_S = 3.0


class Plan(Protocol):
    """A call that was made before, in a form that needs no operation while all ranks repeat it."""

    def attempt(self, source: Any, out: Any) -> list[bytes] | None:
        """Takes part in one round. Gives its messages, unless all were alike and the result is in `out`."""

    def operation(self, source: Any, out: Any) -> Operation: ...


class GroupEngine:
    """This rank's side of one group. It connects to the peers in its first round."""

    def __init__(
        self, settings: Settings, links: PeerLinks, make_routes: Callable[[PeerLinks], Routes]
    ) -> None:
        self._settings, self._links, self._make_routes = settings, links, make_routes
        self._ranks, self._position = links.ranks, links.position
        links.on_wait = self._while_waiting
        self._stalls = StallWatch(settings, links, self._unpaired)
        self._pack = msgpack.Packer().pack
        self.plans: dict[Hashable, Plan | None] = {}  # whoever calls `repeat` keeps them here

        # Guarded by `_lock`.
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._unannounced: list[Operation] = []
        self._outstanding: dict[Operation, None] = {}  # oldest first
        self._in_flight: set[Operation] = set()  # those of them that have run, and are in the pipeline
        self._in_flight_since = 0.0
        self._settled = 0  # how many operations have paired and ended, our own or not
        self._led = False
        self._sleepers = 0
        self._failure: Error | None = None
        self._thread: Background[None] | None = None
        self._work_waiting = threading.Event()
        self._closing = False

        # Used only by the thread that leads.
        self.routes: Routes | None = None
        self._matcher = Matcher(len(links.ranks))
        self._announced: dict[str | None, deque[Operation]] = {}
        self._join: Operation | None = None
        self._awaited: Operation | None = None  # by that thread
        self._attempt: tuple[Plan, Any, Any, float] | None = None  # a call that has no operation yet
        self._serial = 0
        self._idle_rounds = 0
        self.stand_in: StandIn | None = None  # set by whoever submits a join
        context.part(BlockedThreads).watch(self)

    @property
    def competes_for_cores(self) -> bool:
        return (routes := self.routes) is not None and routes.competes_for_cores

    def run(self, operation: Operation) -> None:
        """Submits an operation and waits until it has finished, with a result or an error."""
        with self._lock:
            self._admit(operation)
            leads, self._led = not self._led, True
        if leads:
            self._lead(operation)
        else:
            self._wait(operation, None)
        meter.waited(operation.submitted_at)

    def repeat(self, plan: Plan, source: Any, out: Any) -> Operation | None:
        """`run`, by a plan. Gives None if the result is in `out`, and otherwise the finished operation."""
        started = time.monotonic()
        with self._lock:
            is_busy = self._led or self._outstanding or self._failure or self._matcher.unmatched
            if leads := not (is_busy or self._matcher.joined):
                self._led, self._attempt = True, (plan, source, out, started)
        if not leads:
            self.run(operation := plan.operation(source, out))
            return operation
        ending: list[bytes] | BaseException | None
        try:
            ending = plan.attempt(source, out)
        except BaseException as error:
            ending = error
        if ending is None and self._awaited is None:
            self._attempt = None
            self._serial += 1
            with self._lock:
                self._settled += 1
                self._resign()
            meter.waited(started)
            return None
        operation = self._awaited or self._adopt_attempt()
        self._lead(operation, partial(self._end_attempt, operation, out, ending))
        meter.waited(started)
        return operation

    def submit(self, operation: Operation, *, in_background: bool = True) -> None:
        """Without `in_background`, nothing need happen before somebody waits."""
        with self._lock:
            self._admit(operation)
            if in_background and not self._led:
                self._wake_background()

    def wait(self, operation: Operation, timeout_s: float | None = None) -> None:
        """Returns when the operation has finished, or after `timeout_s`. The leader checks for liveness."""
        started = time.monotonic()
        self._wait(operation, timeout_s)
        meter.waited(started)

    def _wait(self, operation: Operation, timeout_s: float | None) -> None:
        while True:
            with self._lock:
                if timeout_s is not None:
                    if not self._led:
                        self._wake_background()
                    self._sleep(lambda: operation.finished, timeout_s)
                    return
                if self._sleep(lambda: operation.finished or not self._led, POLL_S):
                    if operation.finished:
                        return
                    self._led = True
                    break
            self._stalls.as_follower(operation)
        self._lead(operation)

    def ledger(self) -> Ledger | None:
        """Asked for when the whole process is blocked, so futures left for later now get their turn."""
        with self._lock:
            if self._failure is not None:
                return None
            outstanding, settled = list(self._outstanding), self._settled
            if outstanding and not self._led:
                self._wake_background()
        return Ledger(
            f"{self._links.directory.prefix}/{self._links.key}",
            len(self._ranks),
            settled,
            is_needed=bool(outstanding),
            calls=sorted({zlib.crc32(ascii(operation.name).encode()) for operation in outstanding}),
            stands_in=any(operation.signature["kind"] == JOIN for operation in outstanding),
        )

    def close(self, *, drain: bool) -> None:
        """Leaves the group. With `drain`, futures that nobody awaited may finish while they make progress."""
        with self._lock:
            if self._closing:
                return
            while drain and (count := len(self._outstanding)):
                self._wake_background()
                if not self._sleep(lambda: len(self._outstanding) < count, _DRAIN_S):
                    break
            self._closing = True
            if not self._sleep(lambda: not self._led, 10 * _DRAIN_S):
                return  # another thread is still using the memory, so leave it to the end of the process
            self._led = True
        self._fail(UsageError("the group has been shut down; call gw.init() and make it again"), orderly=True)
        self._work_waiting.set()
        if self._thread is not None:
            self._thread.join(_DRAIN_S)

    def disown(self) -> None:
        """For a forked child, which must not take steps in its parent's shared memory."""
        self._lock = threading.Lock()
        self.refuse("a forked process, such as a DataLoader's, cannot take part in collectives")

    def refuse(self, reason: str) -> None:
        """Makes every call raise, and tells no peer."""
        self._failure = UsageError(reason)

    def _admit(self, operation: Operation) -> None:
        if self._failure is not None:
            raise self._explain(operation, self._failure)
        if len(self._outstanding) >= MAX_OUTSTANDING:
            raise self._explain(
                operation, UsageError(f"{MAX_OUTSTANDING} futures are outstanding; wait for some")
            )
        operation.submitted_at = time.monotonic()
        self._outstanding[operation] = None
        self._unannounced.append(operation)
        if self._sleepers:
            self._changed.notify_all()

    def _sleep(self, until: Callable[[], object], timeout_s: float) -> bool:
        self._sleepers += 1
        try:
            if timeout_s <= POLL_S:
                return bool(self._changed.wait_for(until, timeout_s))
            return Deadline(timeout_s).wait(partial(self._changed.wait_for, until))
        finally:
            self._sleepers -= 1

    def _wake_background(self) -> None:
        if self._thread is None:
            self._thread = Background("collectives", self._serve)
        self._work_waiting.set()

    def _serve(self) -> None:
        while self._failure is None:
            self._work_waiting.wait()
            with self._lock:
                self._work_waiting.clear()
                if self._led or not self._outstanding:
                    continue
                self._led = True
            self._lead(None)

    def _lead(self, awaited: Operation | None, first: Callable[[], None] | None = None) -> None:
        self._awaited = awaited
        try:
            if first is not None:
                first()
            while True:
                if self._in_flight and self._await_flights(awaited):
                    continue
                if not self._outstanding or (awaited and awaited.finished):
                    break
                self._round()
        except Error as error:
            self._fail(error)
        except BaseException as error:
            # Peers may be in the middle of the same operation, so the group cannot go on.
            failure = Error(f"a collective was cut short by {error!r}; call gw.shutdown() and gw.init()")
            failure.__cause__ = error
            self._fail(failure)
            if not isinstance(error, Exception):
                raise
        finally:
            with self._lock:
                self._resign()

    def _resign(self) -> None:
        self._led, self._awaited = False, None
        if self._sleepers:
            self._changed.notify_all()
        if self._outstanding:
            self._wake_background()

    def _await_flights(self, awaited: Operation | None) -> bool:
        """False once the leader has something else to do. It must join no round that it does not need,
        since the peers may stay away from that one for good.
        """

        def is_idle() -> bool:
            if awaited is not None:
                return awaited in self._in_flight
            return 0 < len(self._in_flight) == len(self._outstanding)

        with self._lock:
            if self._sleep(lambda: not is_idle(), CHECK_INTERVAL_S):
                return False
        self._links.check()
        return True

    def _adopt_attempt(self) -> Operation:
        """Gives a planned call its operation after all: it is slow, it has failed, or the ranks differ."""
        assert self._attempt is not None
        (plan, source, out, started), self._attempt = self._attempt, None
        operation = self._awaited = plan.operation(source, out)
        operation.submitted_at = started
        with self._lock:
            self._outstanding = {operation: None, **self._outstanding}
        return operation

    def _end_attempt(
        self, operation: Operation, out: Any, ending: list[bytes] | BaseException | None
    ) -> None:
        if isinstance(ending, BaseException):
            raise ending
        if ending is None:
            operation.result = out
            self._serial += 1
            self._finish(operation)
        else:
            assert self.routes is not None
            self._pair(self.routes, [operation], ending)

    def _round(self) -> None:
        routes = self.routes
        if routes is None:
            routes = self.routes = self._make_routes(self._links)
        if self._idle_rounds:
            self._pause()
        with self._lock:
            fresh, self._unannounced = self._unannounced, []
        message = self._pack([(op.name, op.signature, op.note, op.joinable) for op in fresh])
        messages = routes.exchange.exchange(message)
        matcher, size = self._matcher, len(messages)
        is_alike = fresh and messages.count(message) == size and not (matcher.unmatched or matcher.joined)
        if not is_alike or JOIN in [operation.signature["kind"] for operation in fresh]:
            self._pair(routes, fresh, messages)
            return
        # All ranks made the same calls, and nothing else is waiting.
        self._idle_rounds = 0
        for operation in fresh:
            self._execute(routes, operation, Match([operation.note] * size, ()))

    def _pair(self, routes: Routes, fresh: list[Operation], messages: list[bytes]) -> None:
        for operation in fresh:
            if operation.signature["kind"] == JOIN:
                self._join = operation
            else:
                self._announced.setdefault(operation.name, deque()).append(operation)
        self._idle_rounds += 1
        headers_in = {
            message: [CallHeader(*header) for header in msgpack.unpackb(message, use_list=False)]
            for message in set(messages)
        }
        for position, theirs in enumerate(messages):
            for header in headers_in[theirs]:
                self._idle_rounds = 0
                for headers in self._matcher.add(position, header):
                    self._settle(routes, headers)

    def _pause(self) -> None:
        """Every rank waits for an operation that another has not called, so do not meet at full speed."""
        with self._lock:
            pause_s = _IDLE_PAUSES_S[min(self._idle_rounds, len(_IDLE_PAUSES_S)) - 1]
            self._sleep(lambda: self._unannounced, pause_s)
        self._while_waiting(())

    def _settle(self, routes: Routes, headers: dict[int, CallHeader]) -> None:
        first = next(iter(headers.values()))
        problem = disagreement(headers, self._ranks)
        if first.signature["kind"] == JOIN:
            assert self._join is not None
            operation, self._join = self._join, None
            operation.result = list(headers)  # positions in order of arrival
            self._finish(operation)
            return
        if self._position in headers:
            queue = self._announced[first.name]
            operation = queue.popleft()
            if not queue:
                del self._announced[first.name]
            if problem:
                operation.error = MismatchError(f"{self._settings.label}: {problem}")
                self._finish(operation)
                return
        elif problem:
            with self._lock:
                self._settled += 1
            return
        else:
            assert self.stand_in is not None
            operation = self.stand_in(first.name, first.signature)
        everyone = range(len(self._ranks))
        notes = [headers[position].note if position in headers else None for position in everyone]
        absent = [position for position in everyone if position not in headers]
        self._execute(routes, operation, Match(notes, absent))

    def _execute(self, routes: Routes, operation: Operation, match: Match) -> None:
        operation.serial = self._serial
        self._serial += 1
        started = time.monotonic()
        is_in_flight = routes.run(operation, match)
        if not self._in_flight:
            meter.transfer_s += time.monotonic() - max(started, self._in_flight_since)
        if is_in_flight:
            with self._lock:
                if not self._in_flight:
                    self._in_flight_since = time.monotonic()
                self._in_flight.add(operation)
            routes.pipeline.follow(self._finish, operation)
        else:
            self._finish(operation)

    def _finish(self, operation: Operation) -> None:
        """Also on the pipeline's thread. The leader may rely on the rest once `_in_flight` is empty."""
        with self._lock:
            operation.finished = True
            self._settled += 1
            self._outstanding.pop(operation, None)
            if operation in self._in_flight:
                now = time.monotonic()
                meter.transfer_s += now - self._in_flight_since
                self._in_flight_since = now
                self._in_flight.remove(operation)
            if self._sleepers:
                self._changed.notify_all()

    def _while_waiting(self, silent: Sequence[int]) -> None:
        """Raises if the wait has to end. `silent` ranks are not in this round."""
        if self._closing:
            raise UsageError("gw.shutdown() was called before the other ranks made this call")
        if self._attempt is not None:
            self._adopt_attempt()
        if self._in_flight and self.routes is not None:
            self.routes.pipeline.raise_failure()
        with self._lock:
            outstanding = list(self._outstanding)
        if outstanding:
            self._stalls.as_leader(outstanding, self._awaited, silent)

    def _unpaired(self, operation: Operation) -> Sequence[int]:
        return self._matcher.missing(operation.name) if operation.name in self._announced else ()

    def _fail(self, failure: Error, *, orderly: bool = False) -> None:
        """Ends every outstanding operation, and tells the peers, so that none of them waits for us."""
        with self._lock:
            if self._failure is not None:
                return
            self._failure = failure
        routes, self.routes, self.plans = self.routes, None, {}
        try:
            # The peers of a transfer under way cannot see whose part is missing, so they have to be told.
            orderly = (orderly or self._closing) and not (routes and routes.is_transferring())
            self._links.close(None if orderly else str(failure))
            if routes is not None:
                routes.close()
        finally:
            for operation in list(self._outstanding):
                operation.error = self._explain(operation, failure)
                self._finish(operation)

    def _explain(self, operation: Operation, failure: Error) -> Error:
        remedy = ""
        if isinstance(failure, PeerError):
            remedy = ". See that worker's output; if it only ran out of batches, use `with optimizer.join():`"
        error = copy.copy(failure)
        error.args = (f"{self._settings.label}: {operation} failed: {failure}{remedy}",)
        error.__cause__ = failure.__cause__
        return error
