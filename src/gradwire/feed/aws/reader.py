"""Reads from a server that speaks AWS's protocol."""

import operator
from collections.abc import Iterator, Sequence
from concurrent.futures import TimeoutError as FutureTimeoutError
from typing import Any

import grpc
import torch

from gradwire.errors import DeadlineError, PeerError, UsageError
from gradwire.feed.aws import protocol
from gradwire.feed.proto.aws_pb2 import Dummy, Example
from gradwire.feed.protocol.addresses import AWS_PORT, parse_address
from gradwire.runtime.threads import SerialExecutor


class AwsReader:
    """Yields (float32 images, int64 labels) from one stream. Use it from one thread.

    The protocol sends no shapes, so `image_shape` gives that of one image. AWS's own server never ends its
    stream: `batches` says how many to read from it. Leaving a loop keeps the stream open, so that the next
    loop goes on with nothing lost. `timeout_s` bounds the wait for the server and for each batch.
    """

    def __init__(
        self,
        address: str,
        image_shape: Sequence[int] = (1, 28, 28),
        *,
        batches: int | None = None,
        timeout_s: float = 300.0,
    ) -> None:
        self._address = str(parse_address(address, AWS_PORT))
        self._image_shape = tuple(map(operator.index, image_shape))
        if min(self._image_shape, default=1) < 1 or (batches is not None and batches < 0):
            raise UsageError(f"AwsReader needs sizes above 0, not {image_shape=} and {batches=}")
        self._batches = batches
        self._timeout_s = timeout_s
        self._count = 0
        self._channel = grpc.insecure_channel(
            self._address, [("grpc.max_receive_message_length", protocol.MAX_MESSAGE_BYTES)]
        )
        self._stream: Any = None
        # gRPC has deadlines for whole calls only, so another thread does the waiting for each message.
        self._waiter = SerialExecutor("aws-reader")

    def __enter__(self) -> "AwsReader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        while self._count != self._batches and (example := self._receive()) is not None:
            self._count += 1
            yield protocol.decode(example, self._image_shape)

    def shutdown(self) -> None:
        """Asks the server to end, for all of its readers."""
        try:
            protocol.SHUTDOWN.call(self._channel, Dummy(), timeout=self._timeout_s)
        except grpc.RpcError as error:
            raise PeerError(f"cannot shut down the feed at {self._address}: {error.details()}") from None

    def close(self) -> None:
        """Batches that the server has already sent are lost to other readers."""
        self._channel.close()

    def _receive(self) -> Example | None:
        if self._stream is None:
            self._stream = protocol.GET_EXAMPLES.call(self._channel, Dummy(), wait_for_ready=True)
        try:
            return self._waiter.submit(next, self._stream, None).result(self._timeout_s)
        except grpc.RpcError as error:
            raise PeerError(f"the feed at {self._address} failed: {error.details()}") from None
        except BaseException as error:
            self._stream.cancel()  # or the other thread would go on waiting, and drop a batch unseen
            if not isinstance(error, FutureTimeoutError):
                raise
        raise DeadlineError(
            f"{self._address} sent nothing for {self._timeout_s:g} s after {self._count} batches; "
            "if that was its last, pass batches= to AwsReader: AWS's server never ends its stream"
        )
