"""A worker's way to one shard: a plain call within a process, or a connection."""

import contextlib
import logging
import mmap
import os
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradwire.errors import DeadlineError, Error, PeerError, ProtocolError, UsageError
from gradwire.job import Role, label
from gradwire.kv import protocol
from gradwire.kv.peers import address_key, await_departure, await_input, new_poller, require_descriptors, tune
from gradwire.kv.placement import Key, Payload, Payloads, Selection
from gradwire.kv.protocol import Mode, Request, StoreId
from gradwire.kv.server.shard import Shard
from gradwire.kv.shared_memory import ARENA_BYTES, Arena, WeightsView
from gradwire.membership import Member
from gradwire.membership.records import ORDERLY
from gradwire.runtime.blocked import Line
from gradwire.runtime.stalls import Holdup
from gradwire.runtime.waiting import Wait
from gradwire.trace.meter import meter
from gradwire.wire import Endpoint, SharedMemory, connect

# Below this a socket is as fast.
_SHARED_BYTES = 16 << 10
# A shard names the worker that it waited for, so its deadline should come first.
_STALL_MARGIN_S = 2.0
_log = logging.getLogger("gradwire")


def fill(output: Payload, raw: np.ndarray) -> None:
    if isinstance(output, Selection):
        output.scatter(raw)
    else:
        np.frombuffer(output, np.uint8)[:] = raw


class ShardLink:
    """Not thread-safe."""

    shares_weights = False

    def __init__(self) -> None:
        self.views: dict[Key, WeightsView] = {}  # the keys whose weights this worker can read where they lie

    @property
    def awaits_memory(self) -> bool:
        """Whether a request still holds some of the shared memory."""
        return False

    def send(self, operation: str, arguments: Any, inputs: Payloads, outputs: Payloads, reply: bool) -> None:
        """The inputs are the caller's again on return. With `reply`, call `receive` before the next send."""
        raise NotImplementedError

    def receive(self) -> Any:
        """Waits until the outputs are filled, and returns the operation's result."""
        raise ProtocolError("no request awaits a reply")

    def close(self, *, regrouping: bool = False) -> None:
        """With `regrouping`, the shard keeps the store for the next generation."""


class LocalLink(ShardLink):
    """To the only shard of a store that has one worker."""

    def __init__(self, shard: Shard) -> None:
        super().__init__()
        self.shard = shard
        self._result: Any = None

    def send(self, operation: str, arguments: Any, inputs: Any, outputs: Any, reply: bool) -> None:
        try:
            self._result = self.shard.handle(operation, Request(0, inputs, outputs), arguments)
        except MemoryError as error:
            raise protocol.unpack_error(protocol.pack_error(error)) from None

    def receive(self) -> Any:
        return self._result


class NoLink(ShardLink):
    """Takes a link's place while a store is in no generation of the job."""

    def __init__(self, reason: str) -> None:
        super().__init__()
        self._reason = reason

    def send(self, operation: str, arguments: Any, inputs: Payloads, outputs: Payloads, reply: bool) -> None:
        raise UsageError(self._reason)


class RemoteLink(ShardLink):
    """To a server or a worker. On one host, large arrays go through memory that both ends map.

    With no `store`, it is the carrier of a `SharedConnection`.
    """

    def __init__(
        self, member: Member, role: Role, rank: int, store: StoreId | None, mode: Mode, *, is_main: bool
    ) -> None:
        super().__init__()
        settings = member.settings
        self._member, self._role, self._rank = member, role, rank
        self._label = label(role, rank)
        self._is_synchronous = mode.synchronous
        self._failure: str | None = None
        self._expected: tuple[Payloads, list[np.ndarray] | None] | None = ((), None)
        self._wait: Wait | None = None  # made only once a request is slow
        self._line, self._operation = Line(), "opening"
        require_descriptors(settings.label)
        address = member.get_address(address_key(role, rank), (role, rank))
        self._connection = connect(
            Endpoint(*address),
            settings.secret,
            generation=settings.generation,
            peer=self._label,
            force_tcp=settings.force_tcp,
            limits=protocol.LIMITS,
        )
        self._connection.liveness_check = self._check_liveness
        tune(self._connection)
        self._poller = new_poller(self._connection)
        self._pulled_keys: Sequence[Key] = ()
        self._arena = Arena(ARENA_BYTES)
        self._shared: np.ndarray | None = None
        self._weights: np.ndarray = np.empty(0, np.uint8)
        memory = None
        if self._connection.is_local:
            try:
                memory = SharedMemory.create(ARENA_BYTES, "kv")
                self._shared = np.frombuffer(memory.view, np.uint8)
            except OSError as error:
                _log.warning(
                    "%s: the KVStore has no shared memory (%s), so it is slower", settings.label, error
                )
        try:
            hello = [
                protocol.VERSION,
                settings.generation,
                store,
                settings.rank,
                is_main,
                mode,
                self._line.key,
            ]
            self._connection.send(hello, descriptors=[memory.descriptor] if memory else [])
            self.receive()
        except BaseException:
            self._connection.close()
            raise
        finally:
            if memory is not None:
                memory.close()  # `_shared` keeps the mapping

    @property
    def awaits_memory(self) -> bool:
        return not self._arena.is_empty

    def send(self, operation: str, arguments: Any, inputs: Payloads, outputs: Payloads, reply: bool) -> None:
        if self._expected is not None:
            self._fail("a call was interrupted before its reply came")
        if self._failure is not None:
            raise PeerError(self._failure)
        started = time.monotonic()
        if inputs or outputs:
            layout, payloads, returned = self._lay_out(operation, arguments, inputs, outputs)
        else:
            layout, payloads, returned = (), (), []
        self._wait, self._operation = None, operation
        self._line.messages += 1
        try:
            self._connection.send([operation, arguments, *layout, reply], payloads)
        except (PeerError, DeadlineError) as error:
            raise self._lost(error) from None
        if reply:
            self._expected = outputs, returned
        meter.waited(started)

    def receive(self) -> Any:
        if self._expected is None:
            return super().receive()
        outputs, returned = self._expected
        started = time.monotonic()
        try:
            await_input(self._connection, self._poller)
            head = self._connection.receive_head()
            error, result, freed, places = head.header
            for descriptor in head.descriptors:
                self._weights = np.frombuffer(mmap.mmap(descriptor, 0, prot=mmap.PROT_READ), np.uint8)
                self.shares_weights = True
                os.close(descriptor)
            if error is None and returned is None:
                self._receive_outputs(outputs, head.sizes)
        except Error as failure:
            raise self._lost(failure) from None
        self._expected = None
        self._line.messages += 1
        if error is None and returned:
            for position, offset in places.items():
                view = WeightsView.at(self._weights, offset, len(returned[position]))
                self.views[self._pulled_keys[position]], returned[position] = view, view.weights
            for item, raw in zip(outputs, returned, strict=True):
                fill(item, raw)
        for offset in freed:
            self._arena.free(offset)
        if error is not None:
            raise protocol.unpack_error(error)
        meter.waited(started)
        return result

    def close(self, *, regrouping: bool = False) -> None:
        """Says goodbye, after which the shard still applies all that was sent."""
        if self._failure is None and self._expected is None:
            with contextlib.suppress(Error):
                self._connection.send(protocol.REGROUPING if regrouping else None, timeout_s=5)
        self._fail("the store is closed")

    def _lay_out(
        self, operation: str, arguments: Any, inputs: Payloads, outputs: Payloads
    ) -> tuple[tuple[Any, ...], Sequence[np.ndarray], list[np.ndarray] | None]:
        """The header's sizes and offset, the frame's payloads, and where in shared memory outputs will be."""
        input_sizes, output_sizes = [item.nbytes for item in inputs], [item.nbytes for item in outputs]
        meter.moved_bytes += sum(input_sizes) + sum(output_sizes)
        most = max(sum(input_sizes), sum(output_sizes))
        offset = None
        if operation == "pull" and self.shares_weights:
            self._pulled_keys = arguments[0]
            most = most and _SHARED_BYTES  # to learn where even small keys lie
        if self._shared is not None and most >= _SHARED_BYTES and operation in protocol.FREQUENT_OPERATIONS:
            offset = self._arena.allocate(protocol.extent(input_sizes + output_sizes))
        layout = input_sizes, output_sizes, offset
        if self._shared is None or offset is None:
            return layout, [item.gather() if isinstance(item, Selection) else item for item in inputs], None
        arrays = protocol.carve(self._shared[offset:], input_sizes + output_sizes)
        for item, raw in zip(inputs, arrays, strict=False):
            if isinstance(item, Selection):
                item.gather(raw)
            else:
                raw[:] = np.frombuffer(item, np.uint8)
        return layout, (), arrays[len(inputs) :]

    def _receive_outputs(self, outputs: Payloads, sizes: Sequence[int]) -> None:
        if list(sizes) != [item.nbytes for item in outputs]:
            raise ProtocolError(f"{self._label} sent a reply of the wrong size")
        for item in outputs:
            if isinstance(item, Selection):
                raw = np.empty(item.nbytes, np.uint8)
                self._connection.receive_into(raw)
                item.scatter(raw)
            else:
                self._connection.receive_into(item)

    def _check_liveness(self) -> None:
        # A worker that has "exited" goes on serving its shard until the others are done with it.
        if self._member.departure(self._role, self._rank) not in (None, ORDERLY):
            raise PeerError(f"{self._label} has ended")
        settings = self._member.settings
        if settings.elastic and self._is_synchronous and (disruption := self._member.disruption):
            raise PeerError(disruption)
        self._wait = self._wait or Wait.for_peers(settings, started=time.monotonic() + _STALL_MARGIN_S)
        holdup = Holdup([(self._role, self._rank)])
        self._wait.check(lambda: f"the shard on {self._label}, which does not answer", holdup)
        if self._expected is not None:
            self._line.awaited(f"a KVStore's {self._operation.partition('_')[0]}")

    def _lost(self, error: Error) -> Error:
        if isinstance(error, PeerError):
            how = await_departure(self._member, self._role, self._rank)
            if how is None and self._member.settings.elastic and self._member.disruption:
                error = PeerError(self._member.disruption)
            else:
                cause = f"{self._label} {how}" if how else str(error)
                error = PeerError(f"{cause}, and its shard is lost; restart the job from a checkpoint")
        self._fail(str(error))
        return error

    def _fail(self, reason: str) -> None:
        self._failure = self._failure or reason
        self._expected = self._shared = None
        self._weights, self.views = np.empty(0, np.uint8), {}
        self._line.close()
        self._connection.close()
