"""One shard's part of one key: weights, optimizer state, and the arithmetic of an update."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradwire.errors import UsageError
from gradwire.kv.kernels import copies, counter, updates
from gradwire.kv.kernels import rows as row_kernels
from gradwire.kv.placement import KeyPlacement
from gradwire.kv.rule import STATE_COUNTS, Rule
from gradwire.kv.table.undo import Undo

_FILL_ROWS = 1 << 16
_MAX_GROWN_ROWS = (1 << 31) - 2  # the index holds int32
# A growing table keeps 8 bytes of id for a row, and up to 12 of index.
_BOOKKEEPING_BYTES = 20


class Term(NamedTuple):
    """One worker's addend: all rows of a part, or the distinct rows in `slots`."""

    rows: np.ndarray
    slots: np.ndarray | None = None


class Table:
    """A part with a fixed number of rows. Not thread-safe. Training changes it only through `apply`."""

    def __init__(self, placement: KeyPlacement, part: int) -> None:
        self.placement = placement
        self.part = part
        self.key = placement.spec.key
        self.count = placement.count(part)
        self.weight = np.zeros((self._capacity(0), placement.width), placement.dtype)
        self.undo: Undo | None = None  # only in a job that commits
        self.rounds = 0
        self.shared_rounds: np.ndarray | None = None  # see `SharedWeights`
        self.reset_state(None)
        if normal := placement.spec.normal:
            for first in range(0, self.count, _FILL_ROWS):
                rows = self.weight[first : first + _FILL_ROWS]
                row_kernels.fill_normal(rows, self.ids(first, len(rows)), *normal)

    def reset_state(self, kernel: str | None, steps: int = 0) -> None:
        """Starts again from zeros. Their pages cost nothing until they are written."""
        arrays = STATE_COUNTS[kernel] if kernel else 0
        self.state = np.zeros((arrays, self._capacity(arrays), self.placement.width), self.weight.dtype)
        self.kernel = kernel
        self.steps = steps

    def set_rounds(self, rounds: int) -> None:
        self.rounds = rounds
        if self.shared_rounds is not None:
            counter.publish(self.shared_rounds, rounds)

    def truncate(self, count: int) -> None:
        """Drops the rows that were added after the first `count`. Only a growing table has any."""

    def ids(self, first_slot: int, count: int) -> np.ndarray:
        return self.placement.ids(self.part, first_slot, count)

    def slots(self, ids: np.ndarray, state_arrays: int = 0) -> np.ndarray:
        """Where rows are. A growing table adds the missing ones, if they fit with `state_arrays`."""
        slots = self.placement.slots(self.part, ids)
        if len(slots) and int(slots.view(np.uint64).max()) >= self.count:
            stray = ids[(slots < 0) | (slots >= self.count)][0]
            raise UsageError(f"id {stray} is out of range for key {self.key!r} of {self.placement.rows} rows")
        return slots

    def read_rows(self, ids: np.ndarray, out: np.ndarray, state_arrays: int | None) -> None:
        """With `state_arrays` None, a growing table gives a missing row's first value without adding it."""
        copies.gather(self.weight, self.slots(ids, state_arrays or 0), out)

    def check(self, rule: Rule | None) -> None:
        """Raises what `apply` would otherwise meet halfway."""
        if rule is not None and self.weight.dtype.kind != "f":
            raise UsageError(f"key {self.key!r} holds {self.weight.dtype}, which no optimizer can update")

    def apply(self, terms: Sequence[Term], rule: Rule | None) -> None:
        """Sums `terms` in order. The sum is the gradient of one update or, without a rule, the new value.

        With several terms, the first one's memory may be overwritten.
        """
        if rule is not None and rule.kernel != self.kernel:
            self.reset_state(rule.kernel)
        listed = [term.slots for term in terms if term.slots is not None]
        is_lazy = rule is not None and rule.lazy and len(listed) == len(terms)
        if self.undo and not is_lazy:
            self.undo.save_all(self)
        if rule is None:
            self._sum_densely(terms, self.weight)
            return
        self.steps += 1
        update, numbers = getattr(updates, rule.kernel), rule.numbers(self.steps, self.weight.dtype)
        if is_lazy:
            slots, rows = listed[0], terms[0].rows
            if len(terms) > 1:
                slots, rows = row_kernels.sum_duplicates(listed, [term.rows for term in terms])
            if self.undo:
                self.undo.save_rows(self, slots)
            update(self.weight, self.state, slots, rows, numbers)
            return
        total = terms[0].rows if terms[0].slots is None else np.empty_like(self.weight)
        self._sum_densely(terms, total)
        size = self.weight.size
        state = self.state.reshape(len(self.state), 1, size)
        update(self.weight.reshape(1, size), state, np.zeros(1, np.int64), total.reshape(1, size), numbers)

    @staticmethod
    def _sum_densely(terms: Sequence[Term], out: np.ndarray) -> None:
        first, *rest = terms
        if first.slots is not None:
            out.fill(0)
            rest.insert(0, first)
        elif rest and rest[0].slots is None:
            np.add(first.rows, rest.pop(0).rows, out=out)
        elif out is not first.rows:
            np.copyto(out, first.rows)
        for term in rest:
            if term.slots is None:
                out += term.rows
            else:
                row_kernels.add_rows(out, term.slots, term.rows)

    def _capacity(self, state_arrays: int) -> int:
        return self.count


class GrowingTable(Table):
    """A part whose rows appear at first use. Arrays are reserved at their cap, so growth copies nothing."""

    def __init__(self, placement: KeyPlacement, part: int) -> None:
        super().__init__(placement, part)
        self.clear(placement.spec.normal or ())

    def clear(self, normal: tuple[float, ...]) -> None:
        """Drops all rows. New ones are drawn with this seed and standard deviation."""
        self.normal = normal
        self.count = 0
        self._ids = np.zeros(len(self.weight), np.int64)
        self._index = row_kernels.new_index(0)

    def truncate(self, count: int) -> None:
        row_kernels.remove_last(self._index, self._ids, self.count, count)
        self.count = count

    def ids(self, first_slot: int, count: int) -> np.ndarray:
        return self._ids[first_slot : first_slot + count]

    def slots(self, ids: np.ndarray, state_arrays: int = 0) -> np.ndarray:
        slots = self._find(ids)
        missing = np.flatnonzero(slots < 0)
        if len(missing):
            new_ids, positions = row_kernels.distinct(ids[missing])
            slots[missing] = self.count + positions
            self._add(new_ids, max(state_arrays, len(self.state)))
        return slots

    def read_rows(self, ids: np.ndarray, out: np.ndarray, state_arrays: int | None) -> None:
        if state_arrays is not None:
            super().read_rows(ids, out, state_arrays)
            return
        slots = self._find(ids)
        known, missing = slots >= 0, slots < 0
        out[known] = self.weight[slots[known]]
        first_values = np.empty((int(missing.sum()), out.shape[1]), out.dtype)
        self._draw(first_values, ids[missing])
        out[missing] = first_values

    def check(self, rule: Rule | None) -> None:
        if rule is None or not rule.lazy:
            raise UsageError(f"the growing table {self.key!r} needs an optimizer with lazy_update=True")
        self.require_room(self.count, STATE_COUNTS[rule.kernel])

    def apply(self, terms: Sequence[Term], rule: Rule | None) -> None:
        self.check(rule)  # rows may have been added since the push was admitted
        super().apply(terms, rule)

    def require_room(self, rows: int, state_arrays: int) -> None:
        if rows > (capacity := self._capacity(state_arrays)):
            raise UsageError(
                f"table {self.key!r} is full: a shard's share of max_bytes={self.placement.spec.max_bytes} "
                f"holds {capacity} rows with their optimizer state, and {rows} are needed; raise max_bytes"
            )

    def _find(self, ids: np.ndarray) -> np.ndarray:
        slots = np.empty(len(ids), np.int64)
        row_kernels.find(self._index, self._ids, ids, slots)
        return slots

    def _add(self, ids: np.ndarray, state_arrays: int) -> None:
        total = self.count + len(ids)
        self.require_room(total, state_arrays)
        if total > 0.7 * len(self._index):
            self._index = row_kernels.new_index(total)
            row_kernels.insert(self._index, self._ids, 0, self.ids(0, self.count), np.empty(total, np.int64))
        self._draw(self.weight[self.count : total], ids)
        self.count = row_kernels.insert(self._index, self._ids, self.count, ids, np.empty_like(ids))

    def _draw(self, rows: np.ndarray, ids: np.ndarray) -> None:
        row_kernels.fill_normal(rows, ids, *self.normal)

    def _capacity(self, state_arrays: int) -> int:
        row_bytes = (1 + state_arrays) * self.placement.width * 4 + _BOOKKEEPING_BYTES
        return min(self.placement.spec.max_bytes // self.placement.parts // row_bytes, _MAX_GROWN_ROWS)


def new_table(placement: KeyPlacement, part: int) -> Table:
    return (GrowingTable if placement.spec.max_bytes else Table)(placement, part)
