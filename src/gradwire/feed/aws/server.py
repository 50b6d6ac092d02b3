"""Serves a source to trainers that speak AWS's protocol."""

import logging
import threading
from collections import deque
from collections.abc import Iterator

import grpc

from gradwire.errors import Error
from gradwire.feed.aws import protocol
from gradwire.feed.client.prefetcher import Prefetcher
from gradwire.feed.proto.aws_pb2 import Dummy, Example
from gradwire.feed.sampling.plan import EpochPlan

_log = logging.getLogger("gradwire.feed")


class AwsServer:
    """All streams draw on one sequence of full batches, and end when it does.

    The protocol has no acknowledgement, so a batch counts as delivered once gRPC has it. A failure ends every
    stream, present and future: a trainer must not take a shortened sequence for the whole.
    """

    def __init__(self, prefetcher: Prefetcher, plan: EpochPlan, epochs: int, stop: threading.Event) -> None:
        self.failure: Error | None = None
        self._prefetcher = prefetcher
        self._batch_size = plan.global_batch_size
        self._stop = stop
        self._lock = threading.Lock()
        self._unmade = plan.steps * epochs
        self._batches = self._unmade
        self._unsent: deque[Example] = deque()  # at most one for each stream
        prefetcher.restart(task for epoch in range(epochs) for task in plan.tasks_from(epoch, 0))

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        return [protocol.GET_EXAMPLES.handler(self._get_examples), protocol.SHUTDOWN.handler(self._shutdown)]

    def _get_examples(self, request: Dummy, context: grpc.ServicerContext) -> Iterator[Example]:
        peer, sent = context.peer(), 0
        try:
            while (example := self._next(context)) is not None:
                sent += 1
                yield example
            if not context.is_active():
                _warn_of_leaving(peer, sent)
            elif not sent:
                # Small batches all fit a trainer's buffers, and we never hear how many it has read.
                _log.warning(
                    "%s gets no batch: all %d have gone to other trainers, and any that those left unread "
                    "are lost. Raise --epochs, or read with gw.Feed",
                    peer,
                    self._batches,
                )
        except GeneratorExit:
            _warn_of_leaving(peer, sent)
            raise
        except Error as error:
            # A status travels in a header, and clients drop those over 8 KB, after escaping.
            context.abort(
                grpc.StatusCode.FAILED_PRECONDITION, str(error).encode()[:2000].decode(errors="ignore")
            )

    def _next(self, context: grpc.ServicerContext) -> Example | None:
        with self._lock:
            if self._unmade and not self._unsent and self.failure is None and not self._stop.is_set():
                try:
                    self._unsent.append(protocol.encode(self._prefetcher.take(), self._batch_size))
                    self._unmade -= 1
                except Error as error:
                    if not self._stop.is_set():
                        _log.error("%s", error)
                        self.failure = error
            if self.failure is not None:
                raise self.failure
            if self._stop.is_set() and (self._unmade or self._unsent):
                raise Error("the service was shut down before its last batch")
            # A reader that left while it waited does not take its batch along.
            return self._unsent.popleft() if self._unsent and context.is_active() else None

    def _shutdown(self, request: Dummy, context: grpc.ServicerContext) -> Dummy:
        self._stop.set()
        return Dummy()


def _warn_of_leaving(peer: str, sent: int) -> None:
    _log.warning("%s left after %d batches; any that it had not read are lost", peer, sent)
