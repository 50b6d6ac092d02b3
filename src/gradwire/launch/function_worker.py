"""A worker of `gw.run`: fetches the function from the launcher, calls it, and sends the result back."""

import pickle
import sys

import cloudpickle

from gradwire.job import Settings
from gradwire.wire import Connection, Endpoint, connect

_CHUNK_BYTES = 16 << 20


def send_bytes(connection: Connection, data: bytes) -> None:
    """In pieces, because a model may be larger than the largest frame."""
    connection.send(len(data))
    for start in range(0, len(data), _CHUNK_BYTES):
        connection.send(None, [memoryview(data)[start : start + _CHUNK_BYTES]])


def receive_bytes(connection: Connection) -> bytearray:
    data = bytearray(connection.receive().header)
    for start in range(0, len(data), _CHUNK_BYTES):
        connection.receive_head()
        connection.receive_into(memoryview(data)[start : start + _CHUNK_BYTES])
    return data


def call_launcher() -> Connection:
    """A line to the launcher's `on_guest`. Both ends have proved the secret, so pickles may cross it."""
    settings = Settings.from_environment()
    connection = connect(
        Endpoint(*settings.coordinator),
        settings.secret,
        peer="the launcher",
        timeout_s=settings.start_timeout_s,
    )
    connection.send({"op": "guest", "rank": settings.rank, "process_id": settings.process_id})
    return connection


def main() -> None:
    with call_launcher() as connection:
        import_path = connection.receive().header
        sys.path[:] = dict.fromkeys([*import_path, *sys.path])
        fn, args, kwargs = pickle.loads(receive_bytes(connection))
        send_bytes(connection, cloudpickle.dumps(fn(*args, **kwargs)))
        connection.receive()


if __name__ == "__main__":
    main()
