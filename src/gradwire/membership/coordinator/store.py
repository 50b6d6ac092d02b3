"""The keys that a job's processes share, and the requests that wait for them."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from gradwire.errors import Error, UsageError
from gradwire.job import Role
from gradwire.membership.coordinator.clients import LATER, Identity, Session

# Why a session's wait for a key from an owner can never be answered, if that is so.
Doom = Callable[[Session, str, Identity | None], Error | None]


class Store:
    """Workers' keys last for one generation, and those of the other roles as long as their process.

    A newcomer's keys are its own until it is a member, so it disturbs nobody while it starts.
    """

    def __init__(self, doom: Doom) -> None:
        self._doom = doom
        self._values: dict[str, Any] = {}
        self._lasting: dict[str, Session] = {}
        self._drafts: dict[Session, dict[str, Any]] = defaultdict(dict)
        self._getters: dict[str, dict[tuple[Session, int], Identity | None]] = defaultdict(dict)

    def put(self, session: Session, key: str, value: Any) -> None:
        if not session.is_member:
            self._drafts[session][key] = value
            return
        self._values[key] = value
        if session.record.role is not Role.WORKER:
            self._lasting[key] = session
        for getter, request_id in self._getters.pop(key, ()):
            getter.answer(request_id, value)

    def add(self, session: Session, key: str, amount: int) -> int:
        current = self._own(session).get(key, 0)
        if not isinstance(current, int) or not -(2**63) <= current + amount < 2**63:
            raise UsageError(f"cannot add {amount} to {key!r}, which holds {current!r:.80}")
        self.put(session, key, current + amount)
        return current + amount

    def delete(self, session: Session, key: str) -> None:
        self._own(session).pop(key, None)
        if session.is_member:
            self._lasting.pop(key, None)

    def get(self, session: Session, request_id: int, key: str, owner: Identity | None) -> Any:
        for values in (self._own(session), self._values):
            if key in values:
                return values[key]
        if error := self._doom(session, key, owner):
            raise error
        self._getters[key][session, request_id] = owner
        return LATER

    def cancel(self, session: Session, request_id: int, key: str) -> bool:
        """False if the wait has been answered already."""
        waiting = self._getters.get(key, {})
        if (session, request_id) not in waiting:
            return False
        del waiting[session, request_id]
        if not waiting:
            del self._getters[key]
        return True

    def peek(self, prefix: str) -> list[Any]:
        """Safe from any thread."""
        return [value for key, value in self._values.copy().items() if key.startswith(prefix)]

    def fail_doomed_waits(self, doom: Doom | None = None) -> None:
        for key, getters in list(self._getters.items()):
            for (session, request_id), owner in list(getters.items()):
                if error := (doom or self._doom)(session, key, owner):
                    self.cancel(session, request_id, key)
                    session.refuse(request_id, error)

    def forget_drafts(self, session: Session) -> None:
        self._drafts.pop(session, None)

    def start_generation(self) -> None:
        """Call once the sessions know whether they are members."""
        self._lasting = {key: owner for key, owner in self._lasting.items() if owner.is_member}
        self._values = {key: self._values[key] for key in self._lasting}
        for session in [session for session in self._drafts if session.is_member]:
            drafts = self._drafts.pop(session)
            if session.record.role is not Role.WORKER:
                for key, value in drafts.items():
                    self.put(session, key, value)

    def _own(self, session: Session) -> dict[str, Any]:
        return self._values if session.is_member else self._drafts[session]
