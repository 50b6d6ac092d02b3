"""Divides one large update among a server's cores. The kernels give up the interpreter lock."""

from collections.abc import Callable
from concurrent.futures import wait

from gradwire.runtime.context import context
from gradwire.runtime.threads import SerialExecutor

# Less than this is done before another thread has woken.
_PIECE_BYTES = 512 << 10


class _Helpers(list[SerialExecutor]):
    """Only a server has any. Each caller waits for its pieces, which bounds their queues."""


def use_cores(count: int) -> None:
    context.part(_Helpers)[:] = [SerialExecutor("kv-update") for _ in range(count - 1)]


def in_pieces(work: Callable[[slice], object], rows: int, nbytes: int) -> None:
    """Calls `work` for runs that together are all rows, perhaps at the same time."""
    if nbytes < 2 * _PIECE_BYTES or not (helpers := context.part(_Helpers)):
        work(slice(0, rows))
        return
    count = min(len(helpers) + 1, nbytes // _PIECE_BYTES, rows)
    own, *others = (slice(rows * at // count, rows * (at + 1) // count) for at in range(count))
    futures = [helper.submit(work, piece) for helper, piece in zip(helpers, others, strict=False)]
    try:
        work(own)
    finally:
        wait(futures)
    for future in futures:
        future.result()
