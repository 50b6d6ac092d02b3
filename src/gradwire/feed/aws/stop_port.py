"""The port on which AWS's launcher ends its data server: any connection to it means "stop"."""

import contextlib
import socket
import threading
from collections.abc import Iterator

from gradwire.runtime.clock import POLL_S
from gradwire.runtime.threads import Background
from gradwire.wire import Endpoint


@contextlib.contextmanager
def stop_port(endpoint: Endpoint, stop: threading.Event) -> Iterator[Endpoint]:
    """Sets `stop` at the first connection, or when the block ends. Raises OSError if it cannot bind."""
    family, *_, address = socket.getaddrinfo(endpoint.address, endpoint.port, type=socket.SOCK_STREAM)[0]
    with socket.create_server(address, family=family) as listener:
        listener.settimeout(POLL_S)
        waiter = Background("aws-stop", _await_caller, listener, stop)
        try:
            yield endpoint._replace(port=listener.getsockname()[1])
        finally:
            stop.set()
            waiter.join()


def _await_caller(listener: socket.socket, stop: threading.Event) -> None:
    while not stop.is_set():
        with contextlib.suppress(TimeoutError, ConnectionError):
            listener.accept()[0].close()
            stop.set()
