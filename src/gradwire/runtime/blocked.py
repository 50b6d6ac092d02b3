"""What a process tells the coordinator about its waits, so that a deadlock can be found.

`membership/coordinator/deadlocks.py` judges the reports, and says why that is safe. Nothing here runs before
a wait has become slow, except that engines and lines count what they do.
"""

import os
import secrets
import sys
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from gradwire.errors import MismatchError
from gradwire.runtime.clock import POLL_S
from gradwire.runtime.context import context
from gradwire.runtime.idle_threads import idle_mark, script_line

# How long a thread that has been told of a deadlock waits for all the others to be told.
VERDICT_TIMEOUT_S = 10.0
# A blocked thread says so every `POLL_S`.
_STALE_S = 5 * POLL_S


class Ledger(NamedTuple):
    """One process's account of something that it shares with others: a group, or a connection."""

    key: str  # the same for all its parties
    parties: int
    done: int  # only grows, and is the same for all parties when nothing is on its way
    is_needed: bool = True  # False if this party would not mind the others being ahead or behind
    calls: Sequence[int] = ()  # digests of the unfinished calls, each of which runs once all have made it
    stands_in: bool = False  # whether this party counts as having made every call


class Report(NamedTuple):
    """Of a process none of whose threads is running."""

    calls: list[str]  # what its script is blocked in
    details: list[str]
    raisers: int  # the number of threads that would raise
    ledgers: list[Ledger]
    threads: list[tuple[int, int]]  # the idle ones, with their marks
    # Every blocked thread has found its wait unfinished since the report for this probe was made.
    confirmed: int

    @classmethod
    def unpack(cls, packed: Sequence[Any]) -> "Report":
        report = cls(*packed)
        return report._replace(ledgers=[Ledger(*ledger) for ledger in report.ledgers])


class KeepsLedger(Protocol):
    def ledger(self) -> Ledger | None:
        """None once closed. Runs on the member's thread, and must not wait."""


class Judge(Protocol):
    """The way to the coordinator."""

    def suspect_deadlock(self) -> None: ...

    def accept_deadlock(self) -> None: ...


class _Note(NamedTuple):
    call: str | None
    details: Sequence[str]
    raises: bool
    made_at: float
    probe: int  # the last one that had been answered by then
    confirmed: int  # the same for the note before, since when the thread has looked at its wait again


class BlockedThreads:
    """A part of the `context`. A thread never says that its wait is over: it just stops making notes."""

    def __init__(self) -> None:
        self.judge: Judge | None = None
        self._keepers: weakref.WeakValueDictionary[int, KeepsLedger] = weakref.WeakValueDictionary()
        self._notes: dict[int, _Note] = {}  # by thread
        self._probe = 0
        self._raisers: list[int] = []  # as last reported
        self._verdicts: dict[int, tuple[str, float]] = {}  # by thread, with when each lapses

    def watch(self, keeper: KeepsLedger) -> None:
        self._keepers[id(keeper)] = keeper

    def note(self, call: str | None, details: Sequence[str], raises: bool) -> None:
        """See `Wait.blocked`. A thread that waits on behalf of others says what for in `details`."""
        if self.judge is None:
            return
        thread, now = threading.get_ident(), time.monotonic()
        verdict, lapses_at = self._verdicts.pop(thread, ("", 0.0))
        if raises and now < lapses_at:
            self.judge.accept_deadlock()
            raise MismatchError(verdict)
        before = self._notes.get(thread)
        self._notes[thread] = _Note(call, details, raises, now, self._probe, before.probe if before else 0)
        if call is not None:
            self.judge.suspect_deadlock()

    def report(self, probe: int, *, runs_script: bool) -> Report | None:
        """None if some thread may be running. Without `runs_script`, the main thread is of no account."""
        report = self._survey(runs_script)
        self._probe = probe
        return report

    def condemn(self, verdict: str) -> None:
        """Makes the waits of the last report raise."""
        self._verdicts = dict.fromkeys(self._raisers, (verdict, time.monotonic() + VERDICT_TIMEOUT_S))

    def _survey(self, runs_script: bool) -> Report | None:
        frames, now = sys._current_frames(), time.monotonic()
        threads = {thread.ident: thread for thread in threading.enumerate()}
        notes, idle = {}, []
        for ident, frame in sorted(frames.items()):
            thread, note = threads.get(ident), self._notes.get(ident)
            is_main = thread is threading.main_thread()
            if is_main and not runs_script:
                continue
            # After a fork, Python may go on giving the parent's id for the main thread.
            native_id = os.getpid() if is_main else getattr(thread, "native_id", None)
            if note is not None and now - note.made_at < _STALE_S:
                line = note.call and script_line(frame)
                notes[ident] = note._replace(call=f"{note.call} ({line})") if line else note
            elif thread is not None and (mark := idle_mark(thread.name, native_id, frame)) is not None:
                idle.append((ident, mark))
            else:
                return None
        self._raisers = [ident for ident, note in notes.items() if note.raises]
        keepers = (reference() for reference in self._keepers.valuerefs())
        return Report(
            calls=[note.call for note in notes.values() if note.call],
            details=[detail for note in notes.values() for detail in note.details],
            raisers=len(self._raisers),
            ledgers=[ledger for keeper in keepers if keeper and (ledger := keeper.ledger())],
            threads=idle,
            confirmed=min((note.confirmed for note in notes.values()), default=self._probe),
        )


class Line:
    """One end of a connection on which messages are never under way in both directions at once.

    The sender adds 1 to `messages` before it sends one, and the receiver once it has all of it. The end that
    calls makes the `key`, and hands it to the other in a greeting, which is the first message.
    A connection with traffic both ways is two lines, whose ends may each work out the keys.
    """

    def __init__(self, key: str | None = None) -> None:
        self.key = key or secrets.token_hex(8)
        self.messages = 1
        self._is_open = True
        context.part(BlockedThreads).watch(self)

    def awaited(self, call: str | None = None) -> None:
        """Like `Wait.blocked`, for a thread that waits for the next message. A deadlock raises elsewhere."""
        context.part(BlockedThreads).note(call, (), raises=False)

    def close(self) -> None:
        self._is_open = False

    def ledger(self) -> Ledger | None:
        return Ledger(self.key, 2, self.messages) if self._is_open else None
