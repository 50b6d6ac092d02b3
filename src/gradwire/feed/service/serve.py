"""`gradwire feed serve`: feeders, and the gRPC servers in front of them."""

import logging
import secrets
import signal
import ssl
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc
import torch
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from gradwire.errors import Error, UsageError
from gradwire.feed.aws import protocol
from gradwire.feed.aws.server import AwsServer
from gradwire.feed.aws.stop_port import stop_port
from gradwire.feed.batch.maker import BatchMaker, Collate
from gradwire.feed.client.feeder_pool import FeederPool, PoolDirectory
from gradwire.feed.client.prefetcher import Prefetcher
from gradwire.feed.feeder.catalog import ServiceCatalog
from gradwire.feed.feeder.server import FeederOptions
from gradwire.feed.protocol import rpc
from gradwire.feed.protocol.addresses import AWS_STOP_PORT
from gradwire.feed.protocol.credentials import read_file
from gradwire.feed.sampling.plan import EpochPlan
from gradwire.feed.service.gateway import Gateway
from gradwire.job.settings import LOOPBACK
from gradwire.wire import Endpoint

# Each open stream holds a thread. One more is refused at once, rather than left waiting for a thread.
MAX_STREAMS = 2048
_AWS_PREFETCH_BYTES = 1 << 30
_GRACE_S = 1.0
_POLL_S = 0.2

_log = logging.getLogger("gradwire.feed")


@dataclass(frozen=True)
class AwsOptions:
    port: int
    batch_size: int
    epochs: int
    shuffle: bool
    seed: int


@dataclass(frozen=True)
class ServeOptions:
    """Without a secret, only AWS's port opens."""

    feeders: int
    bind: str
    port: int
    secret: bytes | None = field(repr=False)
    grpc_only: bool
    tls: tuple[Path, Path] | None  # certificate and key
    aws: AwsOptions | None


def serve(
    sources: Mapping[str, Any], collate_fn: Collate | None, options: ServeOptions, say: Callable[[str], None]
) -> None:
    """Runs on the main thread until SIGTERM, SIGINT or AWS's `shutdown`. Raises if anything failed."""
    tls = _read_tls(*options.tls) if options.tls else None
    torch.set_num_threads(1)  # OpenMP's threads would not survive the fork
    # Built once, here, so that the feeders share its memory and a replacement starts at once.
    makers = {name: BatchMaker(source, collate_fn) for name, source in sources.items()}
    hidden = options.grpc_only or tls is not None or options.secret is None
    secret = options.secret or secrets.token_bytes(32)
    feeder_options = FeederOptions(ServiceCatalog(makers), LOOPBACK if hidden else options.bind, secret)
    stop = threading.Event()
    aws = None
    with ExitStack() as stack:
        pool = FeederPool(options.feeders, feeder_options)
        stack.callback(pool.close)
        for number in (signal.SIGTERM, signal.SIGINT):
            stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        try:
            if options.secret is not None:
                handlers = Gateway(pool, list(makers), secret, hidden).handlers()
                endpoint = _listen(rpc.SERVICE, handlers, Endpoint(options.bind, options.port), tls, stack)
                say(f"serving {', '.join(makers)} from {options.feeders} feeders at {endpoint}")
            if options.aws is not None:
                name, maker = next(iter(makers.items()))
                aws = _aws_server(PoolDirectory(pool, name, secret), maker.size, options.aws, stop, stack)
                endpoint = Endpoint(options.bind, options.aws.port)
                endpoint = _listen(protocol.SERVICE, aws.handlers(), endpoint, None, stack)
                say(f"serving {name} in AWS's protocol, with no authentication, at {endpoint}")
                endpoint = Endpoint(options.bind, AWS_STOP_PORT if options.aws.port else 0)
                try:
                    endpoint = stack.enter_context(stop_port(endpoint, stop))
                    say(f"any connection to {endpoint} stops the service")
                except OSError as error:  # another service on this host may have it
                    _log.warning("AWS's launcher cannot stop this service at %s: %s", endpoint, error)
            while pool.failure is None and not stop.wait(_POLL_S):
                pass
        except KeyboardInterrupt:
            pass
        stop.set()
        if pool.failure is not None:
            raise Error(pool.failure)
    if aws is not None and aws.failure is not None:
        raise aws.failure


def _aws_server(
    feeders: PoolDirectory, size: int, options: AwsOptions, stop: threading.Event, stack: ExitStack
) -> AwsServer:
    plan = EpochPlan(size, options.batch_size, drop_last=True, shuffle=options.shuffle, seed=options.seed)
    if not plan.steps:
        raise UsageError(f"{feeders.source} has {size} samples, and so no full batch of {options.batch_size}")
    prefetcher = Prefetcher([feeders], _AWS_PREFETCH_BYTES, warning_s=60.0, timeout_s=1800.0)
    stack.callback(prefetcher.close)
    return AwsServer(prefetcher, plan, options.epochs, stop)


def _listen(
    service: str,
    handlers: list[Any],
    endpoint: Endpoint,
    tls: grpc.ServerCredentials | None,
    stack: ExitStack,
) -> Endpoint:
    # By default two servers may share a port, and each would get some of the clients.
    options = [("grpc.so_reuseport", 0), *rpc.KEEPALIVE]
    server = grpc.server(
        ThreadPoolExecutor(MAX_STREAMS), handlers, options=options, maximum_concurrent_rpcs=MAX_STREAMS
    )
    checks = health.HealthServicer()
    checks.set(service, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    try:
        port = server.add_secure_port(str(endpoint), tls) if tls else server.add_insecure_port(str(endpoint))
    except RuntimeError:
        raise UsageError(f"cannot listen on {endpoint}; choose another port or --bind") from None
    server.start()
    stack.callback(lambda: server.stop(_GRACE_S).wait(_GRACE_S + 1))
    return endpoint._replace(port=port)


def _read_tls(certificate: Path, key: Path) -> grpc.ServerCredentials:
    pair = read_file(key, "TLS key"), read_file(certificate, "TLS certificate")
    try:  # gRPC would only say that it cannot bind
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password=b"")
    except ssl.SSLError as error:
        raise UsageError(
            f"{certificate} and {key} are no PEM certificate and its plain key: {error}"
        ) from None
    return grpc.ssl_server_credentials([pair])
