"""Lets Gloo and NCCL meet through the coordinator, so that no unauthenticated TCPStore is opened."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from gradwire.collectives.mesh.directory import CHECK_INTERVAL_S
from gradwire.collectives.mesh.links import PeerLinks
from gradwire.errors import DeadlineError


class CoordinatorStore(dist.Store):
    """Keys live under a prefix that is new for each generation, `init`, group and backend."""

    def __init__(self, links: PeerLinks, backend_name: str) -> None:
        super().__init__()
        self._links = links
        self._member = links.directory.member
        self._prefix = f"{links.directory.prefix}/{links.key}/{backend_name}/"

    def set(self, key: str, value: Any) -> None:
        self._member.put(self._prefix + key, value.encode() if isinstance(value, str) else bytes(value))

    def get(self, key: str) -> bytes:
        while (value := self._peek(key, CHECK_INTERVAL_S)) is None:
            self._links.check()
        return value

    def add(self, key: str, value: int) -> int:
        return self._member.add(self._prefix + key, value)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: Sequence[str]) -> bool:
        return all(self._peek(key, 0) is not None for key in keys)

    def delete_key(self, key: str) -> bool:
        self._member.delete(self._prefix + key)
        return True

    def _peek(self, key: str, timeout_s: float) -> bytes | None:
        try:
            value = self._member.get(self._prefix + key, timeout_s)
        except DeadlineError:
            return None
        return value if isinstance(value, bytes) else str(value).encode()
