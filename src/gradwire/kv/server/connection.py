"""The shard's end of one connection."""

import contextlib
import mmap
import os
import weakref
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from gradwire.errors import ProtocolError
from gradwire.kv import protocol
from gradwire.kv.peers import tune
from gradwire.kv.protocol import Request
from gradwire.kv.server.shard import Shard
from gradwire.kv.server.sharing import SharedLinks
from gradwire.kv.server.workers import MustWait
from gradwire.kv.shared_memory import ARENA_BYTES, Arena, SharedWeights
from gradwire.kv.table.table import Table
from gradwire.runtime.blocked import Line
from gradwire.wire import Connection, Head, SharedMemory

_POOLED_BYTES = 64 << 10


class _Call(NamedTuple):
    operation: str
    request: Request
    arguments: Any
    wants_reply: bool
    places: dict[int, int]  # these two are filled for the reply
    payloads: list[np.ndarray]


class WorkerConnection:
    """One connection's requests, in order.

    A request's arrays are views of one block, in the worker's shared memory or in our own pool. The shard
    may keep them until a round completes, and the block is given back when the last view dies.
    """

    def __init__(
        self,
        connection: Connection,
        shard: Shard | SharedLinks,
        worker: int,
        memory: SharedMemory | None,
        weights: SharedWeights | None,
        line: Line,
    ) -> None:
        self.worker, self.line = worker, line
        self._connection = connection
        self._shard = shard
        self._memory = memory
        self._weights = weights
        self._freed_shared: deque[int] = deque()
        self._pool: mmap.mmap | None = None
        self._arena = Arena(ARENA_BYTES)
        self._freed_pooled: deque[int] = deque()
        self._error: list[str] | None = None
        self._unfinished: _Call | None = None
        self._bare_request = Request(worker, (), ())

    def welcome(self) -> None:
        descriptors = [self._weights.memory.descriptor] if self._weights else []
        self.line.messages += 1
        self._connection.send([None, None, [], {}], descriptors=descriptors)
        self._connection.liveness_check = self.line.awaited
        tune(self._connection)

    def serve(self) -> bool | None:
        """Carries out the requests that have arrived. After a goodbye, tells whether that is for good.

        Raises `MustWait` for one that needs other workers, and starts with that one the next time.
        """
        while True:
            if (call := self._unfinished) is None:
                if (head := self._connection.receive_head()).header in (None, protocol.REGROUPING):
                    return head.header is None
                call = self._unfinished = self._receive(head)
                self.line.messages += 1
            result = self._handle(call)
            self._unfinished = None
            if call.wants_reply:
                error, self._error = self._error, None
                # A block is free once its last view has died, and this reply should say so.
                places, payloads, call = call.places, () if error else call.payloads, None
                freed = [self._freed_shared.popleft() for _ in range(len(self._freed_shared))]
                self.line.messages += 1
                self._connection.send([error, result, freed, places], payloads)
            if not self._connection.has_buffered:
                return None

    def _receive(self, head: Head) -> _Call:
        for descriptor in head.descriptors:
            os.close(descriptor)
        if len(head.header) == 3 and not head.sizes:
            operation, arguments, wants_reply = head.header
            return _Call(operation, self._bare_request, arguments, wants_reply, {}, [])
        places: dict[int, int] = {}
        operation, arguments, input_sizes, output_sizes, offset, wants_reply = head.header
        sizes = [*input_sizes, *output_sizes]
        if (
            min(sizes, default=0) < 0
            or len(sizes) > 2 * protocol.LIMITS.payload_count
            or max(sum(input_sizes), sum(output_sizes)) > protocol.LIMITS.payload_bytes
            or list(head.sizes) != (input_sizes if offset is None else [])
        ):
            raise ProtocolError("a request's sizes are over the limit, or are not those of its payloads")
        nbytes = protocol.extent(sizes)
        block = (
            self._private_block(operation, nbytes) if offset is None else self._shared_block(offset, nbytes)
        )
        arrays = protocol.carve(block, sizes)
        inputs, outputs = arrays[: len(input_sizes)], arrays[len(input_sizes) :]
        if offset is None:
            for array in inputs:
                self._connection.receive_into(array)

        def share(position: int, table: Table) -> bool:
            if offset is None:
                outputs[position] = table.weight
            elif self._weights and (place := self._weights.offset_of(table)) is not None:
                places[position] = place
            return offset is None or position in places

        request = Request(self.worker, inputs, outputs, share)
        return _Call(operation, request, arguments, wants_reply, places, outputs if offset is None else [])

    def _handle(self, call: _Call) -> Any:
        if not (call.wants_reply and self._error):
            try:
                return self._shard.handle(call.operation, call.request, call.arguments)
            except MustWait:
                raise
            except Exception as error:
                self._error = self._error or protocol.pack_error(error)
        return None

    def _shared_block(self, offset: int, nbytes: int) -> np.ndarray:
        if self._memory is None or not 0 <= offset <= self._memory.nbytes - nbytes:
            raise ProtocolError("a request points outside the connection's shared memory")
        return _lease(self._memory.view, offset, nbytes, self._freed_shared)

    def _private_block(self, operation: str, nbytes: int) -> np.ndarray:
        if nbytes < _POOLED_BYTES or operation not in protocol.FREQUENT_OPERATIONS:
            return np.empty(nbytes, np.uint8)
        if self._pool is None:
            with contextlib.suppress(OSError):
                self._pool = mmap.mmap(-1, ARENA_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
                self._pool.madvise(mmap.MADV_HUGEPAGE)
        while self._freed_pooled:
            self._arena.free(self._freed_pooled.popleft())
        offset = None if self._pool is None else self._arena.allocate(nbytes)
        if offset is None:
            return np.empty(nbytes, np.uint8)
        return _lease(self._pool, offset, nbytes, self._freed_pooled)


def _lease(memory: Any, offset: int, nbytes: int, freed: deque[int]) -> np.ndarray:
    block = np.frombuffer(memory, np.uint8, nbytes, offset)
    weakref.finalize(block, freed.append, offset).atexit = False
    return block
