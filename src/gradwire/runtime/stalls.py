"""What a process tells the coordinator about whom it waits for, so that a stall can be traced to its cause.

`membership/coordinator/stalls.py` asks, and only once some wait has run to its warning or its limit.
"""

import sys
import threading
import time
import traceback
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from gradwire.job import Role
from gradwire.runtime.clock import POLL_S, Deadline

# A waiting thread checks its wait several times in this, even on a busy host.
SURVEY_S = 4 * POLL_S
_FRAMES_SHOWN = 24


class Holdup(NamedTuple):
    """The processes whose next call would end a wait."""

    absent: Sequence[tuple[Role, int]] | None  # None stands for every other worker
    waiter: int | None = None  # the worker on whose behalf a shard waits

    @classmethod
    def by_workers(cls, ranks: Iterable[int], waiter: int | None = None) -> "Holdup":
        return cls([(Role.WORKER, rank) for rank in ranks], waiter)


EVERY_WORKER = Holdup(None)
# A wait for something that has a deadline of its own, such as a batch.
ELSEWHERE = Holdup([])


class Survey(NamedTuple):
    """What one process did for `SURVEY_S`."""

    holdups: list[Holdup]
    longest_s: float  # the age of its oldest wait
    stack: str | None  # of the main thread, unless that waited for other processes

    @classmethod
    def unpack(cls, packed: Sequence[Any]) -> "Survey":
        holdups = [
            Holdup(absent and [(Role(role), rank) for role, rank in absent], waiter)
            for absent, waiter in packed[0]
        ]
        return cls(holdups, *packed[1:])


class Findings(NamedTuple):
    """The coordinator's answer to a complaint."""

    text: str = ""  # lines to append to a message
    # What a wait that is past its limit should do: raise, ask again a few times, or let a recovery end it.
    advice: Literal["raise", "ask again", "await recovery"] = "raise"


class Investigator(Protocol):
    def complain(self, waiter: int | None, waited_s: float, limit_s: float | None) -> Findings:
        """Blocks for some seconds, and never raises. `limit_s` is a stall timeout that has passed."""


class Stalls:
    """A part of the `context`."""

    def __init__(self) -> None:
        self.investigator: Investigator | None = None
        self._surveying = threading.Lock()
        self._notes: dict[int | str, tuple[Holdup, float]] | None = None  # by thread, during a survey

    def note(self, holdup: Holdup, waited_s: float = 0.0) -> None:
        """A waiting thread calls this every `POLL_S`. One wait may have several clocks."""
        if (notes := self._notes) is not None:
            # A shard's one thread checks the waits of many.
            thread = threading.get_ident() if holdup.waiter is None else repr(holdup)
            earlier, longest_s = notes.get(thread, (holdup, 0.0))
            notes[thread] = earlier if holdup is ELSEWHERE else holdup, max(waited_s, longest_s)

    def survey(self) -> Survey:
        with self._surveying:
            self._notes = {}
            Deadline(SURVEY_S).wait(time.sleep)
            notes, self._notes = self._notes.copy(), None
        main = threading.main_thread().ident or 0
        stack = None
        if notes.get(main, (ELSEWHERE,))[0] is ELSEWHERE:
            frame = sys._current_frames().get(main)
            stack = "".join(traceback.format_stack(frame, _FRAMES_SHOWN)).rstrip() if frame else ""
            stack = stack.encode(errors="backslashreplace").decode()
        longest_s = max((waited_s for _, waited_s in notes.values()), default=0.0)
        return Survey([holdup for holdup, _ in notes.values()], longest_s, stack)
