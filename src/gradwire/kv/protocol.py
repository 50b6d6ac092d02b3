"""What a worker and a shard say to each other.

A request names an operation of `Shard`, and has plain arguments, input arrays and output arrays. The worker
knows the size of every output in advance. Between processes it travels as the header

    [operation, arguments, input sizes, output sizes, offset, whether to reply]

Without an offset, the inputs are the frame's payloads and the outputs are the reply's. With one, both lie in
the connection's shared memory from that offset on. A request with no arrays leaves out the sizes and the
offset. A reply is

    [error, result, offsets that are free again, {position of an output: its offset in the shared weights}]

In place of a request, None says that the worker has left the store, and `REGROUPING` that it will be back
in the next generation.

The error of a request that asked for no reply is reported in place of running the next one that does.

A connection whose greeting names no store is shared by several, each of which has a numbered link on it. The
arguments of a request are then a list of parts, which divide its arrays among them in order:

    [link, arguments, number of inputs, number of outputs, whether to reply]

The result is `[error, result]` for each part that wants a reply. `OPEN_LINK` and `CLOSE_LINK` are operations.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradwire import errors
from gradwire.storage import errors as storage_errors
from gradwire.wire import Limits

VERSION = 1
REGROUPING = "regrouping"
OPEN_LINK, CLOSE_LINK = "open_link", "close_link"
LIMITS = Limits()
# Keys travel together until a frame holds this much. The shard then sums it while the worker sends the next.
BATCH_BYTES = 16 << 20
BATCH_ITEMS = 4096
MAX_LISTED_IDS = LIMITS.header_bytes // 16  # in the result of one request
# How many pushes of a key a worker may send before it must learn that they were applied.
MAX_UNSETTLED_PUSHES = 8

# These recur at every step, so their buffers are worth keeping.
FREQUENT_OPERATIONS = frozenset({"stage", "push", "pull", "pull_rows"})

# The forms of a pushed value, and how many inputs each takes.
DENSE, ROWS, PACKED, STAGED, NOTHING = range(5)
INPUT_COUNTS = (1, 2, 1, 0, 0)

_ALIGNMENT = 64
_ERRORS = {
    name: kind
    for module in (errors, storage_errors)
    for name, kind in vars(module).items()
    if isinstance(kind, type) and issubclass(kind, errors.Error)
}


# The generation in which a store was created, and how many were created in it before.
StoreId = tuple[int, int]


class Mode(NamedTuple):
    """How a store's workers keep in step. They must all ask for the same."""

    synchronous: bool = True
    staleness: int | None = None


class Request(NamedTuple):
    """The arrays are contiguous, of any dtype. A remote shard may keep and overwrite the inputs.

    `share(position, table)` offers a table's weights, which stay as they are until the worker next pushes, in
    the place of an output. If it gives True, the output need not be filled.
    """

    worker: int
    inputs: Sequence[np.ndarray]
    outputs: Sequence[np.ndarray]
    share: Callable[[int, Any], bool] | None = None


def typed(raw: np.ndarray, dtype: Any, *shape: int) -> np.ndarray:
    """Raises ValueError unless the bytes are exactly that."""
    return np.frombuffer(raw, dtype).reshape(shape)


def extent(sizes: Iterable[int]) -> int:
    """The bytes that `carve` needs."""
    return sum(size + -size % _ALIGNMENT for size in sizes)


def carve(block: np.ndarray, sizes: Iterable[int]) -> list[np.ndarray]:
    pieces, start = [], 0
    for size in sizes:
        pieces.append(block[start : start + size])
        start += size + -size % _ALIGNMENT
    return pieces


def pack_error(error: Exception) -> list[str]:
    if isinstance(error, errors.Error):
        return [type(error).__name__, str(error)]
    if isinstance(error, MemoryError):
        return ["Error", f"the shard's host is out of memory ({error}); use more servers or smaller tables"]
    return ["ProtocolError", f"the shard could not carry out the request: {error!r}"]


def unpack_error(packed: Sequence[str]) -> errors.Error:
    return _ERRORS.get(packed[0], errors.Error)(packed[1])
