"""A group's NCCL backend, for one generation."""

import threading
from typing import Any

import torch
import torch.distributed as dist

from gradwire.collectives.gpu import OpenRunners
from gradwire.collectives.mesh.directory import CHECK_INTERVAL_S
from gradwire.collectives.transports.nccl import LEAVE_FAILURES_TO_US, environment
from gradwire.collectives.world import NEWCOMER_REFUSAL
from gradwire.errors import PeerError, UsageError
from gradwire.membership import Member
from gradwire.runtime import torch_compat
from gradwire.runtime.context import context
from gradwire.runtime.threads import Background

# With this on, a thread of torch's polls the store for good, also while the interpreter that serves it exits.
_NO_POLLING = {"TORCH_NCCL_DUMP_ON_TIMEOUT": "0"}


def is_available() -> bool:
    return dist.is_nccl_available() and torch.cuda.is_available()


class NcclGroup:
    """`plain` takes the calls. In a job that cannot recover, it fails as torch's own groups do.

    In one that can, a survivor must live on. A thread then ends the kernels that wait for a lost peer. They
    leave garbage in their output, so from that moment every call, commit and save raises.
    """

    def __init__(self, group: dist.ProcessGroup, creation: Any, options: Any, member: Member) -> None:
        self._member, self._failure = member, ""
        self._closed = threading.Event()
        with environment(LEAVE_FAILURES_TO_US if member.settings.elastic else _NO_POLLING):
            self.plain = torch_compat.add_nccl(group, creation, options, f"nccl/{member.generation}")
        if member.settings.elastic:
            context.part(OpenRunners).add(self)
            Background("nccl", self._watch)

    def check(self) -> None:
        if self._failure:
            raise PeerError(f"{self._member.settings.label}: NCCL's calls were aborted: {self._failure}")
        if self._member.is_newcomer:
            raise UsageError(NEWCOMER_REFUSAL)

    def await_results(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # `_watch` ends this wait if a peer is lost
        if self._failure:
            self.check()

    def shutdown(self) -> None:
        if self._close():
            self.plain.shutdown()

    def abort(self) -> None:
        if self._close():
            self.plain.abort()

    def _close(self) -> bool:
        """Whether the backend is still to be ended."""
        was_open = not (self._closed.is_set() or self._failure)
        self._closed.set()
        context.part(OpenRunners).discard(self)
        return was_open

    def _watch(self) -> None:
        while not self._closed.wait(CHECK_INTERVAL_S):
            has_failed = torch_compat.has_nccl_failed(self.plain)
            if cause := self._member.disruption or (has_failed and "one of them failed or timed out"):
                self._failure = cause
                self.plain.abort()
                return
