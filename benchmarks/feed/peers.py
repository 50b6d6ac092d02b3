"""What the feed is compared with. Each gives an endless iterator of batches from one other process."""

import multiprocessing
import multiprocessing.connection
import multiprocessing.queues
import os
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import grpc
import psutil
import torch
from torch.utils.data import DataLoader

from gradwire.feed.proto.aws_pb2 import Dummy, Example

_MESSAGE_LIMIT = [("grpc.max_receive_message_length", 200 << 20)]


@contextmanager
def data_loader(dataset: Any, batch_size: int, collate_fn: Any) -> Iterator[Iterator[Any]]:
    yield iter(DataLoader(dataset, batch_size, num_workers=1, collate_fn=collate_fn))


@contextmanager
def aws_design(dataset: Any, batch_size: int, collate_fn: Any) -> Iterator[Iterator[Any]]:
    """A process fills a queue of 32 batches, and a gRPC server streams from that queue."""
    with (
        _server(_serve_grpc, dataset, batch_size, collate_fn) as port,
        grpc.insecure_channel(f"127.0.0.1:{port}", _MESSAGE_LIMIT) as channel,
    ):
        call = channel.unary_stream("/DatasetFeed/get_examples", Dummy.SerializeToString, Example.FromString)
        yield (
            [torch.frombuffer(example.image, dtype=torch.float32), example.label] for example in call(Dummy())
        )


@contextmanager
def bare_socket(nbytes: int) -> Iterator[Iterator[Any]]:
    """The limit: one buffer is sent again and again into one buffer, and nobody makes a batch."""
    with _server(_serve_bytes, nbytes) as port, socket.create_connection(("127.0.0.1", port)) as sock:
        batch = torch.empty(nbytes // 4)
        buffer = batch.view(torch.uint8).numpy()
        yield ([batch] for _ in iter(lambda: sock.recv_into(buffer, nbytes, socket.MSG_WAITALL), 0))


@contextmanager
def _server(target: Callable[..., None], *arguments: Any) -> Iterator[int]:
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("forkserver").Process(target=target, args=(sender, *arguments))
    process.start()
    try:
        if not receiver.poll(60):
            raise TimeoutError(f"{target.__name__} did not start")
        yield receiver.recv()
    finally:
        for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children()]:
            member.kill()
        process.join()


def _produce(queue: multiprocessing.queues.Queue, dataset: Any, batch_size: int, collate_fn: Any) -> None:
    for images, labels in DataLoader(dataset, batch_size, collate_fn=collate_fn):
        queue.put((images.numpy().tobytes(), labels.to(torch.int8).numpy().tobytes()))


def _serve_grpc(announce: multiprocessing.connection.Connection, *loading: Any) -> None:
    context = multiprocessing.get_context("fork")
    queue = context.Queue(32)
    context.Process(target=_produce, args=(queue, *loading)).start()

    def get_examples(request: Dummy, call: grpc.ServicerContext) -> Iterator[Example]:
        while True:
            image, label = queue.get()
            yield Example(image=image, label=label)

    method = grpc.unary_stream_rpc_method_handler(get_examples, Dummy.FromString, Example.SerializeToString)
    handler = grpc.method_handlers_generic_handler("DatasetFeed", {"get_examples": method})
    server = grpc.server(ThreadPoolExecutor(1), [handler])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    announce.send(port)
    server.wait_for_termination()


def _serve_bytes(announce: multiprocessing.connection.Connection, nbytes: int) -> None:
    data = os.urandom(nbytes)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        announce.send(listener.getsockname()[1])
        sock, _ = listener.accept()
    try:
        while True:
            sock.sendall(data)
    except ConnectionError:
        time.sleep(60)  # until it is killed
