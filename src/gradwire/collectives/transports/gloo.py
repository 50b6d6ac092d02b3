"""Collectives over TCP, for CPU tensors. A tensor travels in windows, on the lanes of a pipeline."""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradwire.collectives.mesh.links import PeerLinks
from gradwire.collectives.mesh.tree import connect_tree
from gradwire.collectives.transports import algorithms
from gradwire.collectives.transports.algorithms import Shift, as_bytes
from gradwire.collectives.transports.arithmetic import divide_, holds_partial_results, reduce_into
from gradwire.collectives.transports.base import even_counts, offsets, windows
from gradwire.collectives.transports.pipeline import LANES, Pipeline, PipelinedTransport
from gradwire.collectives.transports.process_group import (
    BACKEND_TIMEOUT,
    MESSAGE_BYTES,
    begin_alltoall,
    broadcast_on,
    store_for,
)
from gradwire.runtime import torch_compat
from gradwire.runtime.context import context
from gradwire.runtime.threads import Background
from gradwire.trace.meter import meter

# Up to this many ranks, each connects and sends to every other.
DIRECT_RANKS = 4
# A message costs Gloo up to a millisecond on busy cores, but larger windows leave less to overlap.
WINDOW_BYTES = 8 << 20
# Up to here, a hop costs two ranks more than each doing all of the arithmetic.
_REDUNDANT_BYTES = 2 << 20
_RING_DTYPES = (torch.float32, torch.float64)
_SMALL_BYTES = 192 << 10  # of all ranks together
_CONNECT_TAG, _ABORT_TAG, _FIRST_WINDOW_TAG = range(3)
_WINDOW_TAGS = LANES << 20
_ABORT_S = 1.0


class _AbandonedBackends(set[int]):
    """The ids of closed backends whose last call has not ended."""


def has_abandoned_calls() -> bool:
    """Whether a closed transport may still write to the tensors of its last call."""
    return bool(context.part(_AbandonedBackends))


def is_small(nbytes: int, size: int) -> bool:
    """Gloo hands each call through two threads, which costs several times a message's round trip. So small
    tensors go over the group's own links instead, at once.
    """
    return nbytes <= _SMALL_BYTES // size


class _Lane:
    """The `Peers` of one of the pipeline's threads."""

    def __init__(self, backend: Any, index: int, size: int) -> None:
        self._backend, self.index, self.size = backend, index, size
        self._tag = _CONNECT_TAG
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")

    def run(self, tag: int, algorithm: Callable[..., None], *arguments: Any) -> None:
        self._tag = tag
        algorithm(self, *arguments)

    def trade(self, shifts: Sequence[Shift]) -> None:
        # Gloo sends only once the receiver has said that it is ready. Its alltoall says so after its own
        # data, on the same connection, so the two directions take turns. Receiving first lets them overlap.
        backend, tag = self._backend, self._tag
        works = [backend.recv([part], s.origin, tag) for s in shifts for part in _messages(s.incoming)]
        works += [backend.send([part], s.target, tag) for s in shifts for part in _messages(s.outgoing)]
        for work in works:
            work.wait(BACKEND_TIMEOUT)  # a timeout would end the backend, so the engine does the watching

    def scratch(self, like: Tensor, count: int) -> Tensor:
        if len(self._memory) < (nbytes := count * like.itemsize):
            with torch.inference_mode(False):
                self._memory = self._memory.new_empty(nbytes)
        return self._memory[:nbytes].view(like.dtype) if count else like.new_empty(0)


class GlooTransport(PipelinedTransport):
    name = "gloo"

    def __init__(self, links: PeerLinks, pipeline: Pipeline, positions: Sequence[int], purpose: str) -> None:
        """All of these `positions` of the group construct it together."""
        super().__init__(pipeline)
        self.index, self.size = positions.index(links.position), len(positions)
        self._exchange = connect_tree(links, [[position] for position in positions])
        self._is_direct = self.size <= DIRECT_RANKS
        self._everyone = range(self.size)
        self._partners = algorithms.halving_partners(self.index, self.size)
        self._connected = set(self._everyone if self._is_direct else [self.index])
        self._windows = 0
        # Gloo reads the store as it connects, which in a large group it does later, on a lane.
        check = links.check if self._is_direct else pipeline.require_intact
        self._store = store_for(links, f"{self.name}/{purpose}", check)
        settings = links.member.settings
        timeout = timedelta(seconds=settings.start_timeout_s)
        options = torch_compat.gloo_options(settings.bind_address, timeout, is_lazy=not self._is_direct)
        connect = partial(dist.ProcessGroupGloo, self._store, self.index, self.size, options)
        try:
            self._backend: Any = links.directory.unless_disrupted(connect)
        except RuntimeError as error:
            raise links.explain(error) from error
        with torch.inference_mode(False):
            self._lanes = [_Lane(self._backend, self.index, self.size) for _ in range(LANES)]

    def start_allreduce(self, source: Tensor, out: Tensor, op: str) -> None:
        meter.moved_bytes += source.nbytes
        if is_small(source.nbytes, self.size):
            if source.nbytes:
                reduce_into(out, self._everyones(source), op)
            return
        scatter = self._reducescatter(out.dtype, op)
        for window in windows(len(source), WINDOW_BYTES // source.itemsize):
            block, result = source[window], out[window]
            if self.size == 2 and block.nbytes <= _REDUNDANT_BYTES:  # as many bytes, in one hop
                self._start(scatter, [block, block], result, op)
            elif self._is_direct and out.dtype in _RING_DTYPES and op in ("sum", "mean"):
                self._start_ring(block, result, op)
            else:
                self._start(_allreduce, scatter, self._allgather(), block, result, op)

    def start_reducescatter(self, source: Tensor, counts: Sequence[int], out: Tensor, op: str) -> None:
        meter.moved_bytes += source.nbytes - out.nbytes
        if is_small(source.nbytes, self.size):
            if source.nbytes:
                start, stop = offsets(counts)[self.index : self.index + 2]
                reduce_into(out, [whole[start:stop] for whole in self._everyones(source)], op)
            return
        algorithm, runs = self._reducescatter(out.dtype, op), source.split(list(counts))
        for window in self._windows_of_runs(counts, source.itemsize):
            self._start(algorithm, [run[window] for run in runs], out[window], op)

    def start_allgather(self, out: Tensor, counts: Sequence[int]) -> None:
        nbytes = counts[self.index] * out.itemsize
        meter.moved_bytes += nbytes * (self.size - 1)
        if is_small(out.nbytes, self.size):
            own = ctypes.string_at(out.data_ptr() + sum(counts[: self.index]) * out.itemsize, nbytes)
            ctypes.memmove(out.data_ptr(), b"".join(self._exchange.exchange(own)), out.nbytes)
            return
        algorithm, runs = self._allgather(), as_bytes(out).split([n * out.itemsize for n in counts])
        for window in self._windows_of_runs([len(run) for run in runs], 1):
            self._start(algorithm, [run[window] for run in runs])

    def alltoall(self, source: Tensor, counts: Sequence[Sequence[int]], out: Tensor) -> None:
        """Connects only to those with whom this rank has something to trade."""
        sent, received = begin_alltoall(self.index, source, counts, out)
        self._connect(peer for peer in self._everyone if len(sent[peer]) or len(received[peer]))
        self._start(algorithms.trade_directly, sent, received)
        self.finish()

    def broadcast(self, tensor: Tensor, root: int) -> None:
        if is_small(tensor.nbytes, self.size):
            super().broadcast(tensor, root)
            return
        self.finish()  # it may connect: see `_connect`
        meter.moved_bytes += tensor.nbytes if root == self.index else 0
        self._pipeline.start(0, broadcast_on, self._backend, tensor, root)
        self.finish()

    def close(self) -> None:
        """After the pipeline's own."""
        if self._backend is not None and not self._pipeline.await_end(0):
            # Gloo's destructor would wait for the abandoned call, even at exit.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._backend))
            context.part(_AbandonedBackends).add(id(self._backend))
            Background("gloo", _abort, self._backend, self._store, self._pipeline).join(_ABORT_S)
        self._backend, self._lanes = None, []

    def _reducescatter(self, dtype: torch.dtype, op: str) -> Callable[..., None]:
        if self._is_direct or not holds_partial_results(dtype, op):
            self._connect(self._everyone)
            return algorithms.reducescatter_directly
        self._connect(self._partners)
        return algorithms.reducescatter_by_halving

    def _allgather(self) -> Callable[..., None]:
        self._connect(self._partners)
        return algorithms.allgather_directly if self._is_direct else algorithms.allgather_by_doubling

    def _windows_of_runs(self, counts: Sequence[int], itemsize: int) -> list[slice]:
        return windows(max(counts), max(WINDOW_BYTES // self.size // itemsize, 1))

    def _start(self, algorithm: Callable[..., None], *arguments: Any) -> None:
        number = self._number_window()
        lane = number % LANES
        self._pipeline.start(lane, self._lanes[lane].run, _FIRST_WINDOW_TAG + number, algorithm, *arguments)

    def _start_ring(self, source: Tensor, out: Tensor, op: str) -> None:
        """Gloo's own allreduce keeps a link the busiest, but takes two hops for every rank."""
        if out.data_ptr() != source.data_ptr():
            out.copy_(source)
        options = dist.AllreduceOptions()
        options.timeout = BACKEND_TIMEOUT
        work, lane = self._backend.allreduce([out], options), self._number_window() % LANES
        self._pipeline.adopt(lane, work.wait)
        if op == "mean":
            self._pipeline.start(lane, divide_, out, self.size)

    def _number_window(self) -> int:
        self._windows = (self._windows + 1) % _WINDOW_TAGS
        return self._windows

    def _connect(self, peers: Iterable[int]) -> None:
        """Gloo holds a lock while it waits for a peer to connect. So nothing else may run meanwhile, and
        all ranks take their peers in ascending order.
        """
        if new := sorted(set(peers) - self._connected):
            self.finish()
            greetings = torch.zeros(len(new), 2, 1, device="cpu")
            shifts = [Shift(out, peer, room, peer) for peer, (out, room) in zip(new, greetings, strict=True)]
            self._pipeline.start(0, self._lanes[0].run, _CONNECT_TAG, _Lane.trade, shifts)
            self.finish()
            self._connected.update(new)

    def _everyones(self, tensor: Tensor) -> list[Tensor]:
        messages = self._exchange.exchange(ctypes.string_at(tensor.data_ptr(), tensor.nbytes))
        return [torch.frombuffer(bytearray(message), dtype=tensor.dtype) for message in messages]


def _allreduce(
    lane: _Lane,
    reducescatter: Callable[..., None],
    allgather: Callable[..., None],
    source: Tensor,
    out: Tensor,
    op: str,
) -> None:
    counts = even_counts(len(source), lane.size)
    reducescatter(lane, source.split(counts), out.split(counts)[lane.index], op)
    allgather(lane, as_bytes(out).split([count * out.itemsize for count in counts]))


def _messages(tensor: Tensor) -> Sequence[Tensor]:
    return as_bytes(tensor).split(MESSAGE_BYTES) if tensor.nbytes else []


def _abort(backend: Any, store: object, pipeline: Pipeline) -> None:
    """Gloo has no abort, but a receive that times out fails all calls. A lane that is still connecting goes
    on using the `store`, and ends at the start timeout.
    """
    has_ended = False
    while not has_ended:
        with suppress(RuntimeError):
            backend.recv_anysource([torch.zeros(1, device="cpu")], _ABORT_TAG).wait(timedelta(milliseconds=1))
        has_ended = pipeline.await_end(_ABORT_S)
    context.part(_AbandonedBackends).discard(id(backend))
    ctypes.pythonapi.Py_DecRef(ctypes.py_object(backend))
