"""A shard's requests that read or set rows and their state outside the rounds. One worker may make them."""

import threading
from collections.abc import Callable, Sequence

import numpy as np

from gradwire.kv.placement import Key
from gradwire.kv.protocol import Request, typed
from gradwire.kv.server.rounds import KeyRounds
from gradwire.kv.table.table import GrowingTable, Table


class RowRequests:
    """Each follows the worker's own pushes. A synchronous round cannot complete before its next push, so
    what it writes always falls between the same two updates."""

    OPERATIONS = frozenset(
        {
            "describe",
            "seed_of",
            "read_states",
            "reset_states",
            "write_states",
            "write_rows",
            "delete_rows",
            "has_rows",
        }
    )

    def __init__(self, lock: threading.Lock, rounds_of: Callable[[Key], KeyRounds]) -> None:
        self._lock = lock
        self._rounds_of = rounds_of

    def describe(self, request: Request, key: Key) -> tuple[int, str | None, int]:
        """A key's number of rows here, its optimizer kernel and its count of updates."""
        with self._lock:
            table = self._settled(request, key)
            return table.count, table.kernel, table.steps

    def seed_of(self, request: Request, key: Key) -> tuple[float, ...] | None:
        """The seed and deviation of a table's first values. A growing table has those that it last loaded."""
        table = self._rounds_of(key).table
        return table.normal if isinstance(table, GrowingTable) else table.placement.spec.normal

    def read_states(self, request: Request, key: Key, first: int) -> None:
        """Fills the first output with ids from slot `first` on, and any others with their state."""
        with self._lock:
            table = self._rounds_of(key).table
            ids = typed(request.outputs[0], np.int64, -1)
            np.copyto(ids, table.ids(first, len(ids)))
            for index, raw in enumerate(request.outputs[1:]):
                rows = table.state[index, first : first + len(ids)]
                np.copyto(typed(raw, rows.dtype, *rows.shape), rows)

    def reset_states(self, request: Request, items: Sequence[tuple[Key, str | None, int]]) -> None:
        with self._lock:
            for key, kernel, steps in items:
                self._settled(request, key).reset_state(kernel, int(steps))

    def write_states(self, request: Request, key: Key) -> None:
        """The inputs are laid out as the outputs of `read_states`."""
        with self._lock:
            table = self._rounds_of(key).table
            slots = table.slots(typed(request.inputs[0], np.int64, -1))
            table.before_write(slots)
            for state, raw in zip(table.state, request.inputs[1:], strict=True):
                state[slots] = typed(raw, state.dtype, len(slots), state.shape[1])

    def write_rows(self, request: Request, key: Key) -> None:
        """The inputs are ids and their weights."""
        with self._lock:
            table = self._settled(request, key)
            ids = typed(request.inputs[0], np.int64, -1)
            table.write_rows(
                ids, typed(request.inputs[1], table.weight.dtype, len(ids), table.placement.width)
            )

    def delete_rows(self, request: Request, key: Key) -> None:
        with self._lock:
            self._settled(request, key).delete_rows(typed(request.inputs[0], np.int64, -1))

    def has_rows(self, request: Request, key: Key) -> None:
        """Fills the output with a bool for each id of the input."""
        with self._lock:
            table, ids = self._settled(request, key), typed(request.inputs[0], np.int64, -1)
            found = table.find(ids) >= 0 if isinstance(table, GrowingTable) else True
            np.copyto(typed(request.outputs[0], np.bool_, len(ids)), found)

    def _settled(self, request: Request, key: Key) -> Table:
        rounds = self._rounds_of(key)
        rounds.await_round(request.worker)
        return rounds.table
