"""What `state.load` told a job's first workers, so that a new worker takes the same branches as they did."""

from __future__ import annotations

from collections import deque

from gradwire.collectives import world
from gradwire.errors import DeadlineError
from gradwire.job import Role
from gradwire.membership.protocol import LASTING

_KEY = f"{LASTING}state.load"
_MAX_ANSWERS = 1024
_LOOKUP_S = 2.0  # the key is there already, unless the others are not in an elastic function


class LoadAnswers:
    """Of this process's loads before its first elastic function, in order."""

    def __init__(self) -> None:
        self._own: list[bool] = []
        self._theirs: deque[bool] | None = None
        self._is_shared = False

    def recall(self) -> bool | None:
        """What the others heard from this load. None unless this is a new worker, and some are left."""
        if not world.current().is_newcomer:
            return None
        if self._theirs is None:
            member = world.current().member
            has_survivor = any(not worker.departure for worker in member.members(Role.WORKER))
            try:
                self._theirs = deque(member.get(_KEY, _LOOKUP_S) if has_survivor else ())
            except DeadlineError:
                self._theirs = deque()
        return self._theirs.popleft() if self._theirs else None

    def note(self, found: bool) -> None:
        if not self._is_shared and len(self._own) < _MAX_ANSWERS:
            self._own.append(found)

    def share(self) -> None:
        """On entering an elastic function as a member of the job. Only the first call counts."""
        if not self._is_shared and world.current().settings.elastic:
            world.current().member.put(_KEY, self._own)
        self._is_shared = True
