"""Which feeder makes which batch. No threads, sockets or clock: the caller passes the time.

Each batch is handed over once because only the head of `window` is ever taken, and a ticket keeps the first
reply that it gets. So asking twice is always safe, and that is the one remedy for a feeder that is dead,
frozen or slow.
"""

import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from gradwire.errors import ProtocolError
from gradwire.feed.protocol.messages import MAX_UNANSWERED
from gradwire.feed.sampling.plan import Task

_MIN_WINDOW = 24
_WINDOW_PER_FEEDER = 4
# A feeder is kept this far ahead, and by two batches at least, so that it never waits for a request.
_BACKLOG_S = 0.004
# A feeder is slow, or stalled, when it takes this many times as long as the median one.
_SLOW_FACTOR = 4
_MIN_SLOW_S = 0.01
_MIN_PATIENCE_S = 0.25
_FIRST_PATIENCE_S = 2.0
# A slow feeder sits out this many of its batches' times between tries, so tries cost the rest little.
_REST_FACTOR = 20
_MAX_REST_S = 60.0


@dataclass(eq=False)
class Ticket:
    """One batch that the script is going to want."""

    number: int
    task: Task
    feeders: list["FeederState"] = field(default_factory=list)  # those that are making it
    suspect: bool = False
    done: bool = False
    outcome: Any = None
    nbytes: int = 0


@dataclass(eq=False)
class FeederState:
    """One feeder that has the source open."""

    since: float  # when it began its current batch, or finished its last
    tickets: deque[Ticket] = field(default_factory=deque)
    times_s: deque[float] = field(default_factory=lambda: deque(maxlen=2))
    stalled: bool = False
    slow: bool = False
    rests_until: float = 0.0


class PrefetchSchedule:
    def __init__(self, prefetch_bytes: int) -> None:
        self.window: deque[Ticket] = deque()
        self.feeders: list[FeederState] = []
        self._prefetch_bytes = prefetch_bytes
        self._tasks: deque[Iterator[Task]] = deque()  # at most two epochs
        self._numbers = itertools.count()
        self._largest_bytes = 0
        self._typical_s: float | None = None

    def restart(self, tasks: Iterator[Task]) -> None:
        """Replies to earlier tickets will be dropped."""
        for ticket in self.window:
            ticket.done, ticket.outcome = True, None
        self.window.clear()
        self._tasks = deque([tasks])

    def extend(self, tasks: Iterator[Task]) -> None:
        self._tasks.append(tasks)

    def add_feeder(self, now: float) -> FeederState:
        self.feeders.append(FeederState(now))
        return self.feeders[-1]

    def remove_feeder(self, feeder: FeederState) -> None:
        self.feeders.remove(feeder)
        for ticket in feeder.tickets:
            ticket.feeders.remove(feeder)
            ticket.suspect = True

    def assign(self, now: float) -> dict[FeederState, list[Ticket]]:
        """Fills the window, and returns the requests that the caller must now send."""
        capacity = self._capacity()
        while self._tasks and len(self.window) < capacity:
            if (task := next(self._tasks[0], None)) is None:
                self._tasks.popleft()
            else:
                self.window.append(Ticket(next(self._numbers), task))
        requests: dict[FeederState, list[Ticket]] = {}
        depths = self._hungry(now)
        for ticket in self.window:
            if not depths:
                break
            if ticket.done or (ticket.feeders and not all(feeder.stalled for feeder in ticket.feeders)):
                continue
            feeder = min(depths, key=lambda feeder: (feeder.slow, len(feeder.tickets), feeder.since))
            if not feeder.tickets:
                feeder.since = now
            # If it hangs a third feeder as well, the error should name the sample.
            ticket.suspect = ticket.suspect or len(ticket.feeders) >= 2
            feeder.tickets.append(ticket)
            ticket.feeders.append(feeder)
            requests.setdefault(feeder, []).append(ticket)
            if len(feeder.tickets) == depths[feeder]:
                del depths[feeder]
        return requests

    def settle(self, feeder: FeederState, number: int, outcome: Any, nbytes: int) -> bool:
        """Records a reply. Returns whether it was the first for its ticket."""
        if not feeder.tickets or feeder.tickets[0].number != number:
            raise ProtocolError(f"a feeder sent batch {number} out of turn")
        ticket = feeder.tickets.popleft()
        ticket.feeders.remove(feeder)
        self._largest_bytes = max(self._largest_bytes, nbytes)
        if ticket.done:
            return False
        ticket.done, ticket.outcome, ticket.nbytes = True, outcome, nbytes
        return True

    def clock(self, feeder: FeederState, replies: int, now: float) -> None:
        """Follows `settle`, for replies that came together."""
        feeder.times_s.append((now - feeder.since) / replies)
        feeder.since, feeder.stalled = now, False
        # The better of two batches, so that one hiccup marks nobody.
        paces = sorted(min(other.times_s) for other in self.feeders if other.times_s)
        self._typical_s = paces[(len(paces) - 1) // 2]
        pace_s = min(feeder.times_s)
        feeder.slow = len(feeder.times_s) == 2 and pace_s > max(_MIN_SLOW_S, _SLOW_FACTOR * self._typical_s)
        feeder.rests_until = now + min(_REST_FACTOR * pace_s, _MAX_REST_S) if feeder.slow else 0.0

    def find_stalled(self, now: float) -> None:
        """Marks the feeders whose work should now be offered to others too."""
        patience_s = _FIRST_PATIENCE_S
        if self._typical_s is not None:
            patience_s = max(_MIN_PATIENCE_S, _SLOW_FACTOR * self._typical_s)
        for feeder in self.feeders:
            if feeder.tickets and not feeder.stalled:
                # The batch itself may be the slow one, so each further copy gets twice as long.
                copy = feeder.tickets[0].feeders.index(feeder)
                if now - feeder.since > patience_s * 2**copy:
                    feeder.stalled = True

    def _capacity(self) -> int:
        if not self._largest_bytes:
            return 1
        useful = max(_MIN_WINDOW, _WINDOW_PER_FEEDER * len(self.feeders))
        return max(1, min(useful, self._prefetch_bytes // self._largest_bytes))

    def _hungry(self, now: float) -> dict[FeederState, int]:
        """The feeders to top up, and how far. Waiting until they are half empty saves messages."""
        working = [feeder for feeder in self.feeders if not feeder.stalled]
        awake = [feeder for feeder in working if feeder.rests_until <= now] or working
        full = max(2, min(MAX_UNANSWERED, int(_BACKLOG_S / self._typical_s))) if self._typical_s else 2
        depths = {feeder: full if feeder.times_s and not feeder.slow else 1 for feeder in awake}
        return {feeder: depth for feeder, depth in depths.items() if len(feeder.tickets) <= depth // 2}
