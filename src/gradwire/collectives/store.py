"""The coordinator's store, in the form that `torch.distributed` takes."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from gradwire.collectives.mesh.directory import CHECK_INTERVAL_S
from gradwire.errors import DeadlineError
from gradwire.membership import Member
from gradwire.runtime.waiting import Wait


class CoordinatorStore(dist.Store):
    """Lets torch's backends meet through the coordinator, so that no unauthenticated TCPStore is opened.

    `check` runs ten times a second during a wait, and may raise to end it. torch keeps only the C++ half
    of this object alive, so its maker must hold on to it.
    """

    def __init__(self, member: Member, prefix: str, check: Callable[[], None], timeout: timedelta) -> None:
        super().__init__()
        self._member, self._prefix, self._check, self._timeout = member, prefix, check, timeout

    def set(self, key: str, value: Any) -> None:
        self._member.put(self._prefix + key, value.encode() if isinstance(value, str) else bytes(value))

    def get(self, key: str) -> bytes:
        return self._await(key, self._timeout)

    def add(self, key: str, value: int) -> int:
        return self._member.add(self._prefix + key, value)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self._await(key, timeout or self._timeout)

    def check(self, keys: Sequence[str]) -> bool:
        return all(self._peek(key, 0) is not None for key in keys)

    def delete_key(self, key: str) -> bool:
        self._member.delete(self._prefix + key)
        return True

    def _await(self, key: str, timeout: timedelta) -> bytes:
        settings, remedy = self._member.settings, "check that every rank makes the same groups"
        wait = Wait(settings.label, timeout_s=timeout.total_seconds(), remedy=remedy)
        while (value := self._peek(key, CHECK_INTERVAL_S)) is None:
            self._check()
            wait.check(lambda: f"the key {key!r}")
        return value

    def _peek(self, key: str, timeout_s: float) -> bytes | None:
        try:
            value = self._member.get(self._prefix + key, timeout_s)
        except DeadlineError:
            return None
        return value if isinstance(value, bytes) else str(value).encode()
