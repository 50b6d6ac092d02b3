"""Runs operations on CUDA tensors in the right order: among streams, and among groups."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, Protocol

import torch

from gradwire.collectives.header import Match
from gradwire.collectives.mesh.directory import CHECK_INTERVAL_S
from gradwire.collectives.mesh.exchange import Exchange
from gradwire.collectives.mesh.links import PeerLinks
from gradwire.collectives.operation import Operation
from gradwire.collectives.transports.base import Transport
from gradwire.collectives.transports.nccl import NcclTransport
from gradwire.errors import PeerError, UsageError
from gradwire.runtime import clock
from gradwire.runtime.context import context
from gradwire.runtime.threads import Background
from gradwire.runtime.torch_compat import dense_parts, tree_leaves

_ABORT_AFTER_S = 3.0


class Runner(Protocol):
    def await_results(self) -> None: ...


class OpenRunners(set[Runner]):
    """Whatever queues CUDA operations for one of the process's groups."""


class LaunchOrder:
    """Makes all workers launch the operations of overlapping groups in one order, as NCCL requires.

    This is Skeen's algorithm. Each member proposes a time from its own clock, and the operation's time is the
    latest proposal. A worker launches an operation when no other could get an earlier time: proposals only
    grow into final times, and later proposals exceed every final time that the worker has seen.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._clock = 0
        self._times: dict[str, int] = {}

    @contextmanager
    def turn(
        self, group_key: str, latest_of: Callable[[int], int], check: Callable[[], None]
    ) -> Iterator[None]:
        with self._changed:
            proposal = self._times[group_key] = self._clock = self._clock + 1
        try:
            final = latest_of(proposal)
            with self._changed:
                self._times[group_key], self._clock = final, max(self._clock, final)
                self._changed.notify_all()
                while min((at, key) for key, at in self._times.items())[1] != group_key:
                    if not self._changed.wait(CHECK_INTERVAL_S):
                        check()
            yield
        finally:
            with self._changed:
                del self._times[group_key]
                self._changed.notify_all()


class GpuRunner:
    """Runs one group's CUDA operations on a stream of its own, so that they overlap the script's kernels."""

    def __init__(
        self, links: PeerLinks, exchange: Exchange, staged: Transport, order: LaunchOrder, choice: str
    ) -> None:
        self._links, self._exchange, self._staged, self._order = links, exchange, staged, order
        self._choice = choice
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._device: torch.device | None = None  # of the last launch, as are
        self._gpus: dict[int, str] = {}  # everybody's, by position
        self._transports: dict[tuple[str, ...], NcclTransport] = {}
        self._in_flight: deque[tuple[torch.cuda.Event, list[Any]]] = deque()  # with each `held_for_gpu`
        self._closed = threading.Event()
        self._aborted = False
        self._is_launching = False
        self._watcher = Background("nccl", self._watch)
        context.part(OpenRunners).add(self)

    def run(self, operation: Operation, match: Match, announce: Callable[[Transport], None]) -> Any:
        self._require_intact()
        self._is_launching = True
        try:
            result = self._launch(operation, match, announce)
        except Exception as error:
            if self._aborted or isinstance(error, torch.distributed.DistError):
                raise self._links.explain(error) from error
            raise
        finally:
            self._is_launching = False
        self._require_intact()
        return result

    def await_results(self) -> None:
        for finished, _ in list(self._in_flight):
            finished.synchronize()  # the watcher ends this wait if a peer is lost
        self._require_intact()

    def _require_intact(self) -> None:
        if self._aborted:
            raise PeerError("a worker was lost during an NCCL operation, whose result is undefined")

    def _launch(self, operation: Operation, match: Match, announce: Callable[[Transport], None]) -> Any:
        device = operation.device
        assert device is not None and operation.ready_on_gpu is not None
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device, priority=-1)
        stream = self._streams[device]

        def latest_of(proposal: int) -> int:
            """A rank names its GPU only when that changes, so that the ranks' messages are alike."""
            shared = self._exchange.share((proposal, None if device == self._device else _identity(device)))
            self._device = device
            self._gpus.update((at, gpu) for at, (_, gpu) in enumerate(shared) if gpu)
            return int(max(at for at, _ in shared))

        with (
            self._order.turn(self._links.key, latest_of, self._links.check),
            torch.cuda.device(device),
            torch.cuda.stream(stream),
        ):
            transport = self._transport(tuple(self._gpus.values()), device)
            announce(transport)
            stream.wait_event(operation.ready_on_gpu)
            held = operation.held_for_gpu = [operation.run]
            result = operation.run(transport, match)
            finished = operation.finished_on_gpu = stream.record_event()
        while self._in_flight and self._in_flight[0][0].query():
            self._in_flight.popleft()
        self._in_flight.append((finished, held))
        return result

    def close(self) -> None:
        deadline = clock.Deadline(_ABORT_AFTER_S)
        with suppress(RuntimeError):  # after a CUDA error, every query raises it again
            while self._busy() and not deadline.has_passed:
                time.sleep(0.01)
        self._closed.set()
        context.part(OpenRunners).discard(self)
        self._watcher.join(_ABORT_AFTER_S)
        for transport in self._transports.values():
            transport.close()

    def _transport(self, gpus: tuple[str, ...], device: torch.device) -> Transport:
        possible = len(set(gpus)) == len(gpus) and torch.distributed.is_nccl_available()
        if self._choice == "nccl" and not possible:
            raise UsageError("NCCL is forced, but needs a GPU for each rank; unset GRADWIRE_TRANSPORT")
        if len(set(gpus)) < len(gpus) and gpus[0] == _identity(device):
            _warn_of_sharing(len(gpus), len(set(gpus)))
        if not possible or self._choice not in ("auto", "nccl"):
            return self._staged
        if gpus not in self._transports:
            self._transports[gpus] = NcclTransport(self._links, str(len(self._transports)), device)
        return self._transports[gpus]

    def _busy(self) -> bool:
        """A launch counts, because one that reads from the GPU, as a sparse one does, awaits its kernels."""
        return self._is_launching or any(not finished.query() for finished, _ in list(self._in_flight))

    def _watch(self) -> None:
        """A kernel that waits for a dead peer never ends, and the script waits for it outside our calls."""
        healthy_at = time.monotonic()
        while not self._closed.wait(CHECK_INTERVAL_S):
            transports = list(self._transports.values())
            if not (any(transport.is_broken() for transport in transports) and self._busy()):
                healthy_at = time.monotonic()
            elif clock.since(healthy_at) > _ABORT_AFTER_S:
                self._aborted = True
                for transport in transports:
                    transport.abort()
                return


@cache  # once
def _warn_of_sharing(workers: int, gpus: int) -> None:
    logging.getLogger("gradwire").warning(
        "gradwire: %d workers share %d of the GPUs, so their gradients pass through host memory. Start one "
        "worker for each GPU, and check that each sees all of its host's GPUs and uses gw.device()",
        workers,
        gpus,
    )


def _identity(device: torch.device) -> str:
    """NCCL refuses two ranks on one GPU of one host. NCCL_HOSTID overrides its idea of the host."""
    return f"{torch.cuda.get_device_properties(device).uuid} {os.environ.get('NCCL_HOSTID', '')}"


def hand_over(operation: Operation) -> None:
    """Makes the caller's stream wait for a finished operation, and tells the allocator about it."""
    assert operation.finished_on_gpu is not None
    stream = torch.cuda.current_stream(operation.device)
    stream.wait_event(operation.finished_on_gpu)
    if operation.held_for_gpu:
        operation.held_for_gpu.clear()  # whatever this stream now does with their memory comes later
    for leaf in tree_leaves(operation.result):
        if isinstance(leaf, torch.Tensor) and leaf.is_cuda:
            for part in dense_parts(leaf):
                part.record_stream(stream)


def await_gpu_results() -> None:
    """Returns once every CUDA operation that was launched has its true result, or else raises.

    A call returns when its kernels are queued, and a peer's death then leaves garbage in their output.
    Whatever keeps state for later must call this first.
    """
    for runner in list(context.part(OpenRunners)):
        runner.await_results()
