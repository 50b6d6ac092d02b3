"""Collectives over TCP, for CPU tensors."""

import ctypes
import time
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradwire.collectives.mesh.directory import CHECK_INTERVAL_S
from gradwire.collectives.mesh.exchange import PIECE_BYTES, SocketExchange
from gradwire.collectives.mesh.links import PeerLinks
from gradwire.collectives.transports.arithmetic import reduce_into
from gradwire.collectives.transports.base import offsets
from gradwire.collectives.transports.process_group import BACKEND_TIMEOUT, ProcessGroupTransport, Shift
from gradwire.runtime import torch_compat
from gradwire.runtime.context import context
from gradwire.runtime.threads import Background
from gradwire.trace.meter import meter

_WAIT_SLICE = timedelta(seconds=CHECK_INTERVAL_S)


class _AbandonedBackends(set[int]):
    """The ids of closed backends whose last call has not ended."""


def has_abandoned_calls() -> bool:
    """Whether a closed transport may still write to the tensors of its last call."""
    return bool(context.part(_AbandonedBackends))


class GlooTransport(ProcessGroupTransport):
    """Gloo hands each call through two threads, which costs several times a message's round trip. So small
    tensors go over the group's own links instead.
    """

    name = "gloo"

    def __init__(self, links: PeerLinks, positions: Sequence[int], purpose: str) -> None:
        super().__init__(links, positions, purpose)
        self._exchange = SocketExchange(links, positions)
        self._small_bytes = PIECE_BYTES // self.size
        self._unfinished: set[Any] = set()
        settings = links.member.settings
        timeout = timedelta(seconds=settings.start_timeout_s)
        options = torch_compat.gloo_options(settings.bind_address, timeout, threads=2)
        connect = partial(dist.ProcessGroupGloo, self._store, self.index, self.size, options)
        try:
            self._backend = links.directory.unless_disrupted(connect)
        except RuntimeError as error:
            raise links.explain(error) from error

    def allreduce(self, source: Tensor, out: Tensor, op: str) -> None:
        if 0 < source.nbytes <= self._small_bytes:
            reduce_into(out, self._everyones(source), op)
        else:
            super().allreduce(source, out, op)

    def reducescatter(self, source: Tensor, counts: Sequence[int], out: Tensor, op: str) -> None:
        if 0 < source.nbytes <= self._small_bytes:
            start, stop = offsets(counts)[self.index : self.index + 2]
            reduce_into(out, [whole[start:stop] for whole in self._everyones(source)], op)
        else:
            super().reducescatter(source, counts, out, op)

    def allgather(self, out: Tensor, counts: Sequence[int]) -> None:
        if out.nbytes <= self._small_bytes:
            own = out.data_ptr() + sum(counts[: self.index]) * out.itemsize
            runs = self._swap(own, counts[self.index] * out.itemsize)
            ctypes.memmove(out.data_ptr(), b"".join(runs), out.nbytes)
        else:
            super().allgather(out, counts)

    def broadcast(self, tensor: Tensor, root: int) -> None:
        if tensor.nbytes <= self._small_bytes:
            super(ProcessGroupTransport, self).broadcast(tensor, root)
        else:
            super().broadcast(tensor, root)

    def close(self) -> None:
        works, self._unfinished = list(self._unfinished), set()
        if not all(work.is_completed() for work in works):
            # Gloo cannot abort, and its destructor would wait for the abandoned call, even at exit.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._backend))
            context.part(_AbandonedBackends).add(id(self._backend))
            Background("gloo", _free_when_done, self._backend, works)
        self._backend = None

    def _everyones(self, tensor: Tensor) -> list[Tensor]:
        messages = self._swap(tensor.data_ptr(), tensor.nbytes)
        return [torch.frombuffer(bytearray(message), dtype=tensor.dtype) for message in messages]

    def _swap(self, address: int, nbytes: int) -> list[bytes]:
        meter.moved_bytes += nbytes
        return self._exchange.exchange(ctypes.string_at(address, nbytes))

    def _start(self, shifts: Sequence[Shift]) -> list[Any]:
        # Gloo sends only once the receiver has said that it is ready. Its alltoall says so after its own
        # data, on the same connection, so the two directions take turns. Receiving first lets them overlap.
        backend = self._backend
        try:
            works = [backend.recv([s.incoming], s.origin, 0) for s in shifts if s.incoming.numel()]
            works += [backend.send([s.outgoing], s.target, 0) for s in shifts if s.outgoing.numel()]
        except RuntimeError as error:
            raise self._links.explain(error) from error
        transfers = _Transfers(works)
        self._unfinished.add(transfers)
        return [transfers]

    def _finish(self, works: Sequence[Any]) -> None:
        self._unfinished.update(works)
        for work in works:
            try:
                while not _completes_soon(work):
                    self._links.check()
                work.wait()
            except RuntimeError as error:
                raise self._links.explain(error) from error
        self._unfinished.difference_update(works)


class _Transfers:
    """Sends and receives as one work that can be polled. Polling Gloo's own would end the backend."""

    def __init__(self, works: Sequence[Any]) -> None:
        self._waiter = Background("gloo", _await_all, works, awaits_result=True)

    def is_completed(self) -> bool:
        return not self._waiter.is_running

    def wait(self, timeout: timedelta = BACKEND_TIMEOUT) -> bool:
        return self._waiter.join(timeout.total_seconds()) and self._waiter.result()


def _await_all(works: Sequence[Any]) -> bool:
    for work in works:
        work.wait(BACKEND_TIMEOUT)
    return True


def _free_when_done(backend: Any, works: Sequence[Any]) -> None:
    """The calls fail once a peer's sockets close, or else at the backend's own timeout."""
    while not all(work.is_completed() for work in works):
        time.sleep(CHECK_INTERVAL_S)
    context.part(_AbandonedBackends).discard(id(backend))
    ctypes.pythonapi.Py_DecRef(ctypes.py_object(backend))


def _completes_soon(work: Any) -> bool:
    try:
        return bool(work.wait(_WAIT_SLICE))
    except RuntimeError:  # a timeout, or the failure that the caller's plain wait raises again
        return bool(work.is_completed())
