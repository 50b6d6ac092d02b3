"""The keys that a job's processes share, and the requests that wait for them."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from gradwire.errors import Error, UsageError
from gradwire.job import Role
from gradwire.membership.coordinator.clients import LATER, ClientState
from gradwire.membership.protocol import LASTING, Identity

# Why a client's wait for a key from an owner can never be answered, if that is so.
WhyUnanswerable = Callable[[ClientState, str, Identity | None], Error | None]


class JobStore:
    """Workers' keys last for one generation, and those of the other roles as long as their process.

    Those that start with `LASTING` stay for good. A newcomer's keys are its own until it is a member, so it
    disturbs nobody while it starts.
    """

    def __init__(self, why_unanswerable: WhyUnanswerable) -> None:
        self._why_unanswerable = why_unanswerable
        self._values: dict[str, Any] = {}
        self._lasting: dict[str, ClientState] = {}
        self._drafts: dict[ClientState, dict[str, Any]] = defaultdict(dict)
        self._getters: dict[str, dict[tuple[ClientState, int], Identity | None]] = defaultdict(dict)

    def put(self, client: ClientState, key: str, value: Any) -> None:
        if not client.is_member:
            self._drafts[client][key] = value
            return
        self._values[key] = value
        if client.record.role is not Role.WORKER:
            self._lasting[key] = client
        for getter, request_id in self._getters.pop(key, ()):
            getter.answer(request_id, value)

    def add(self, client: ClientState, key: str, amount: int) -> int:
        current = self._own(client).get(key, 0)
        if not isinstance(current, int) or not -(2**63) <= current + amount < 2**63:
            raise UsageError(f"cannot add {amount} to {key!r}, which holds {current!r:.80}")
        self.put(client, key, current + amount)
        return current + amount

    def delete(self, client: ClientState, key: str) -> None:
        self._own(client).pop(key, None)
        if client.is_member:
            self._lasting.pop(key, None)

    def get(self, client: ClientState, request_id: int, key: str, owner: Identity | None) -> Any:
        for values in (self._own(client), self._values):
            if key in values:
                return values[key]
        if error := self._why_unanswerable(client, key, owner):
            raise error
        self._getters[key][client, request_id] = owner
        return LATER

    def cancel(self, client: ClientState, request_id: int, key: str) -> bool:
        """False if the wait has been answered already."""
        waiting = self._getters.get(key, {})
        if (client, request_id) not in waiting:
            return False
        del waiting[client, request_id]
        if not waiting:
            del self._getters[key]
        return True

    def peek(self, prefix: str) -> list[Any]:
        """Safe from any thread."""
        return [value for key, value in self._values.copy().items() if key.startswith(prefix)]

    def fail_doomed_waits(self, why_unanswerable: WhyUnanswerable | None = None) -> None:
        for key, getters in list(self._getters.items()):
            for (client, request_id), owner in list(getters.items()):
                if error := (why_unanswerable or self._why_unanswerable)(client, key, owner):
                    self.cancel(client, request_id, key)
                    client.refuse(request_id, error)

    def forget_drafts(self, client: ClientState) -> None:
        self._drafts.pop(client, None)

    def start_generation(self) -> None:
        """Call once the clients know whether they are members."""
        self._lasting = {key: owner for key, owner in self._lasting.items() if owner.is_member}
        self._values = {
            key: value
            for key, value in self._values.items()
            if key in self._lasting or key.startswith(LASTING)
        }
        for client in [client for client in self._drafts if client.is_member]:
            drafts = self._drafts.pop(client)
            if client.record.role is not Role.WORKER:
                for key, value in drafts.items():
                    self.put(client, key, value)

    def _own(self, client: ClientState) -> dict[str, Any]:
        return self._values if client.is_member else self._drafts[client]
