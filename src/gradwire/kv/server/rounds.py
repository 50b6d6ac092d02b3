"""The traffic of one key on one shard, in one generation.

Why a synchronous store is deterministic: each worker has its own queue of pushes for each key, and a round
takes the head of every queue and sums them by rank. A worker's pull waits until its own queue is empty. The
next round then cannot complete until that worker pushes again, so the pull sees exactly the round it joined.
"""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gradwire.errors import Error, UsageError
from gradwire.kv import protocol
from gradwire.kv.kernels import two_bit
from gradwire.kv.protocol import typed
from gradwire.kv.rule import Rule
from gradwire.kv.server.workers import StoreWorkers
from gradwire.kv.table.table import Table, Term


class _Push(NamedTuple):
    term: Term | None  # None from a worker that has no gradient for this round
    rule: Rule | None


class KeyRounds:
    """All methods expect the shard's lock to be held."""

    def __init__(self, table: Table, workers: StoreWorkers, *, is_new: bool = True) -> None:
        self.table = table
        self.unfilled = table.count if is_new and not table.placement.spec.normal else 0  # rows
        self.unjoined = set(range(workers.count if is_new else 0))
        self.clocks = [0] * workers.count  # each worker's count of asynchronous pushes
        self.staged: dict[int, Term | None] = {}
        self._workers = workers
        self._queues: list[deque[_Push]] = [deque() for _ in range(workers.count)]
        self._failure: list[str] | None = None

    def read_term(
        self, worker: int, form: int, inputs: Iterator[np.ndarray], threshold: float, rule: Rule | None
    ) -> Term | None:
        """Takes as many of a request's `inputs` as a value of this form has."""
        table = self.table
        dtype, shape = table.weight.dtype, table.weight.shape
        if form == protocol.NOTHING:
            return None
        if form == protocol.STAGED:
            return self.staged.pop(worker)
        if form == protocol.ROWS:
            ids = typed(next(inputs), np.int64, -1)
            rows = typed(next(inputs), dtype, len(ids), shape[1])
            return table.term(ids, rows, rule.kernel if rule else None)
        if table.placement.spec.max_bytes:
            raise UsageError(f"the growing table {table.key!r} takes only rows")
        if form == protocol.DENSE:
            return Term(typed(next(inputs), dtype, *shape))
        packed = typed(next(inputs), np.uint8, two_bit.packed_bytes(table.weight.size))
        rows = np.empty(shape, dtype)
        two_bit.unpack(packed, two_bit.levels(threshold), rows.reshape(-1))
        return Term(rows)

    def is_full(self, worker: int) -> bool:
        return len(self._queues[worker]) > protocol.MAX_UNSETTLED_PUSHES

    def add_to_round(self, worker: int, term: Term | None, rule: Rule | None) -> None:
        """The last worker's push applies the round."""
        self._queues[worker].append(_Push(term, rule))
        if not all(self._queues):
            return
        pushes = [queue.popleft() for queue in self._queues]
        terms = [push.term for push in pushes if push.term is not None]
        try:
            if terms:
                self.table.apply(terms, next((push.rule for push in pushes if push.rule), None))
            self.table.set_rounds(self.table.rounds + 1)
        except (Error, MemoryError) as error:
            if len(pushes) == 1:
                raise
            self._failure = protocol.pack_error(error)  # the round was everybody's, so everybody hears
        self._workers.wake(self)

    def await_round(self, worker: int) -> None:
        """Returns once this worker's pushes are applied."""

        def missing() -> list[int]:
            return [rank for rank, queue in enumerate(self._queues) if self._queues[worker] and not queue]

        if self._queues[worker]:
            self._workers.wait(worker, missing, f"push key {self.table.key!r}", self)
        if self._failure is not None:
            raise protocol.unpack_error(self._failure)

    def await_joins(self, worker: int) -> None:
        def missing() -> list[int]:
            return sorted(filter(self._workers.is_running, self.unjoined))

        self._workers.wait(worker, missing, f"init key {self.table.key!r}", self)
