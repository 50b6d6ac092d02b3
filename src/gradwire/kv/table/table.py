"""One shard's part of one key: weights, optimizer state, and the arithmetic of an update."""

from __future__ import annotations

import math
import secrets
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gradwire.errors import UsageError
from gradwire.kv.kernels import copies, counter, updates
from gradwire.kv.kernels import rows as row_kernels
from gradwire.kv.placement import KeyPlacement
from gradwire.kv.rule import ROW_WISE, STATE_COUNTS, Rule, state_width, wide_states
from gradwire.kv.table.changes import ChangeLog, Changes
from gradwire.kv.table.cores import in_pieces
from gradwire.kv.table.undo import Undo

if TYPE_CHECKING:
    from gradwire.kv.table.bounded import BoundedTable

_FILL_ROWS = 1 << 16
MAX_GROWN_ROWS = (1 << 31) - 2  # the index holds int32
# A growing table keeps 8 bytes of id for a row, and up to 12 of index.
_BOOKKEEPING_BYTES = 20
_LINE_BYTES = 64
_SHORT_ROW, _LONG_ROW = 256, 4096


def _aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """NumPy's own arrays start inside a cache line, which makes every scattered row cost one line more."""
    nbytes = math.prod(shape) * dtype.itemsize
    memory = np.zeros(nbytes + _LINE_BYTES, np.uint8)
    start = -memory.ctypes.data % _LINE_BYTES
    return memory[start : start + nbytes].view(dtype).reshape(shape)


def _in_long_rows(rows: int, width: int) -> tuple[int, int]:
    """A shape for an update of every element alike. Long rows are fastest, and cores can share several."""
    size = rows * width
    if not size % _LONG_ROW:
        return size // _LONG_ROW, _LONG_ROW
    return (rows, width) if width >= _SHORT_ROW else (1, size)


def _add(first: np.ndarray, second: np.ndarray, out: np.ndarray) -> None:
    in_pieces(lambda run: np.add(first[run], second[run], out=out[run]), len(out), out.nbytes)


def _update_rows(
    kernel: Callable[..., None],
    weight: np.ndarray,
    state: np.ndarray,
    slots: np.ndarray,
    rows: np.ndarray,
    numbers: np.ndarray,
) -> None:
    """The slots are distinct, so the result is the same however they are divided."""
    in_pieces(lambda run: kernel(weight, state, slots[run], rows[run], numbers), len(slots), rows.nbytes)


class Term(NamedTuple):
    """One worker's addend: all rows of a part, or the distinct rows at `places`. See `Table.term`."""

    rows: np.ndarray
    places: np.ndarray | None = None


class Tally(NamedTuple):
    """What has happened to one part of a bounded table. Unlike `steps`, it outlasts a change of optimizer."""

    updates: int = 0
    admitted: int = 0
    evicted: int = 0


class Table:
    """A part with a fixed number of rows. Not thread-safe.

    Whoever writes to its arrays calls `before_write` first, which feeds both the undo log and the change log.
    """

    candidates: BoundedTable | None = None
    tally = Tally()

    def __init__(self, placement: KeyPlacement, part: int, *, draw: bool = True) -> None:
        self.placement = placement
        self.part = part
        self.key = placement.spec.key
        self.count = placement.count(part)
        self.weight = _aligned_zeros((self._capacity(0), placement.width), placement.dtype)
        self.labels: list[np.ndarray] = []  # what a growing table keeps for a row, beside weights and state
        self._last_mark = secrets.randbits(62)  # so that a mark of any other table is known for one
        self._changes: ChangeLog | None = None
        self.undo: Undo | None = None  # only in a job that commits
        self.rounds = 0
        self.shared_rounds: np.ndarray | None = None  # see `SharedWeights`
        self.reset_state(None)
        if draw and (normal := placement.spec.normal):
            for first in range(0, self.count, _FILL_ROWS):
                rows = self.weight[first : first + _FILL_ROWS]
                row_kernels.fill_normal(rows, self.ids(first, len(rows)), *normal)

    def reset_state(self, kernel: str | None, steps: int = 0) -> None:
        """Starts again from zeros. Their pages cost nothing until they are written."""
        arrays = STATE_COUNTS[kernel] if kernel else 0
        shape = (arrays, self._capacity(wide_states(kernel)), state_width(kernel, self.placement.width))
        self.state = _aligned_zeros(shape, self.weight.dtype)
        self._changes = None
        self.kernel = kernel
        self.steps = steps

    def set_rounds(self, rounds: int) -> None:
        self.rounds = rounds
        if self.shared_rounds is not None:
            counter.publish(self.shared_rounds, rounds)

    # Changes

    def mark(self) -> int:
        """Names the present, for `changed_since`. A mark need not be released, and outlasts a rollback."""
        self._last_mark += 1
        self.track_from(self._last_mark)
        return self._last_mark

    def track_from(self, mark: int) -> None:
        if self._changes is None or not self._changes.begin(mark):
            self._changes = ChangeLog(len(self.weight), mark)
        if self.candidates:
            self.candidates.track_from(mark)

    def changed_since(self, mark: int | None) -> Changes | None:
        """None if anything may have: after a dense update, new state or a load, or for a foreign mark."""
        return None if mark is None or self._changes is None else self._changes.since(mark, self.count)

    def before_write(self, slots: np.ndarray | None) -> None:
        """None stands for all the rows of a fixed table."""
        if slots is None:
            if self.undo:
                self.undo.save_all(self)
            self._changes = None
            return
        if self.undo:
            self.undo.save_rows(self, slots)
        if self._changes:
            self._changes.note_written(slots, self.count)

    def restore_rows(self, saved: Sequence[tuple[np.ndarray, ...]], count: int) -> None:
        """For `Undo`. Each of `saved` is slots, their weights and their labels. `count` rows are to stay."""
        for slots, *values in saved:
            for column, rows in zip((self.weight, *self.labels), values, strict=True):
                column[slots] = rows
            if self._changes:
                self._changes.note_written(slots, count)

    def forget_changes(self) -> None:
        self._changes = None

    # Rows

    def ids(self, first_slot: int, count: int) -> np.ndarray:
        return self.placement.ids(self.part, first_slot, count)

    def ids_at(self, slots: np.ndarray) -> np.ndarray:
        return self.placement.ids_at(self.part, slots)

    def slots(self, ids: np.ndarray, state_arrays: int = 0) -> np.ndarray:
        """Where rows are. A growing table adds the missing ones, if they fit with `state_arrays`."""
        slots = self.placement.slots(self.part, ids)
        if not row_kernels.all_below(slots, self.count):
            stray = ids[(slots < 0) | (slots >= self.count)][0]
            raise UsageError(f"id {stray} is out of range for key {self.key!r} of {self.placement.rows} rows")
        return slots

    def read_rows(self, ids: np.ndarray, out: np.ndarray, state_arrays: int | None) -> None:
        """With `state_arrays` None, a growing table gives a missing row's first value without adding it."""
        copies.gather(self.weight, self.slots(ids, state_arrays or 0), out)

    def write_rows(self, ids: np.ndarray, rows: np.ndarray) -> None:
        """Sets weights, and leaves the state. Of an id that comes twice, the later row stays."""
        slots = self.slots(ids)
        self.before_write(slots)
        copies.scatter(self.weight, slots, rows)

    def delete_rows(self, ids: np.ndarray) -> None:
        """Afterwards the ids read and learn as if they had never been seen."""
        slots = self.slots(ids)
        self.before_write(slots)
        self._start_rows(slots, ids, self.placement.spec.normal or (0, 0.0))

    def _start_rows(self, slots: np.ndarray, ids: np.ndarray, normal: tuple[float, ...]) -> None:
        copies.scatter(self.weight, slots, self._first_values(ids, normal))
        self.state[:, slots] = 0

    def _first_values(self, ids: np.ndarray, normal: tuple[float, ...]) -> np.ndarray:
        rows = np.empty((len(ids), self.placement.width), self.weight.dtype)
        row_kernels.fill_normal(rows, ids, *normal)
        return rows

    # Updates

    def term(self, ids: np.ndarray, rows: np.ndarray, kernel: str | None) -> Term:
        """Checks a push of rows. Its places are slots, or ids where rows may move before it is applied."""
        return Term(rows, self.slots(ids))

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
        listed = [term.places for term in terms if term.places is not None]
        is_lazy = rule is not None and rule.lazy and len(listed) == len(terms)
        if not is_lazy:
            self.before_write(None)
        if rule is None:
            self._sum_densely(terms, self.weight)
            return
        self.steps += 1
        update, numbers = getattr(updates, rule.kernel), rule.numbers(self.steps, self.weight.dtype)
        if is_lazy:
            places, rows = listed[0], terms[0].rows
            if len(terms) > 1:
                limit = 0 if self.placement.spec.max_bytes else self.count
                places, rows = row_kernels.sum_duplicates(listed, [term.rows for term in terms], limit)
            slots, rows = self._slots_to_update(places, rows)
            _update_rows(update, self.weight, self.state, slots, rows, numbers)
            return
        total = terms[0].rows if terms[0].places is None else np.empty_like(self.weight)
        self._sum_densely(terms, total)
        weight, state = self.weight, self.state
        if rule.kernel not in ROW_WISE:
            shape = _in_long_rows(*weight.shape)
            weight, total, state = (
                weight.reshape(shape),
                total.reshape(shape),
                state.reshape(len(state), *shape),
            )
        _update_rows(update, weight, state, np.arange(len(weight)), total, numbers)

    def _slots_to_update(self, places: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The slots, ready to be written, and their gradients."""
        self.before_write(places)
        return places, rows

    @staticmethod
    def _sum_densely(terms: Sequence[Term], out: np.ndarray) -> None:
        first, *rest = terms
        if first.places is not None:
            out.fill(0)
            rest.insert(0, first)
        elif rest and rest[0].places is None:
            _add(first.rows, rest.pop(0).rows, out)
        elif out is not first.rows:
            np.copyto(out, first.rows)
        for term in rest:
            if term.places is None:
                _add(out, term.rows, out)
            else:
                row_kernels.add_rows(out, term.places, term.rows)

    def _capacity(self, state_arrays: int) -> int:
        return self.count


class GrowingTable(Table):
    """A part whose rows appear at first use, and fill the first `count` slots in no particular order.

    Arrays are reserved at their cap, so growth copies nothing.
    """

    def __init__(self, placement: KeyPlacement, part: int) -> None:
        super().__init__(placement, part)
        self.clear(placement.spec.normal or ())

    def clear(self, normal: tuple[float, ...]) -> None:
        """Drops all rows, beyond any undo. New ones are drawn with this seed and standard deviation."""
        self.normal = normal
        self.count = 0
        self._ids = np.zeros(len(self.weight), np.int64)
        self._index = row_kernels.new_index(0)
        self.labels = [self._ids]
        self._changes = None

    def restore_rows(self, saved: Sequence[tuple[np.ndarray, ...]], count: int) -> None:
        slots = np.unique(np.concatenate([np.empty(0, np.int64), *(slots for slots, *_ in saved)]))
        self._vacate(np.concatenate((slots[slots < self.count], np.arange(count, self.count))))
        super().restore_rows(saved, count)
        self.count = count
        row_kernels.link(self._index, self._ids, slots)

    def ids(self, first_slot: int, count: int) -> np.ndarray:
        return self._ids[first_slot : first_slot + count]

    def ids_at(self, slots: np.ndarray) -> np.ndarray:
        return self._ids.take(slots)

    def find(self, ids: np.ndarray) -> np.ndarray:
        """Slots, with -1 for an id that has no row."""
        slots = np.empty(len(ids), np.int64)
        row_kernels.find(self._index, self._ids, ids, slots)
        return slots

    def slots(self, ids: np.ndarray, state_arrays: int = 0) -> np.ndarray:
        slots = self.find(ids)
        missing = np.flatnonzero(slots < 0)
        if len(missing):
            new_ids, positions = row_kernels.distinct(ids[missing])
            slots[missing] = self._append(new_ids, state_arrays)[positions]
        return slots

    def read_rows(self, ids: np.ndarray, out: np.ndarray, state_arrays: int | None) -> None:
        if state_arrays is not None:
            super().read_rows(ids, out, state_arrays)
            return
        slots = self.find(ids)
        missing = np.flatnonzero(slots < 0)
        if len(missing) < len(ids):
            copies.gather(self.weight, np.maximum(slots, 0), out)
        copies.scatter(out, missing, self._first_values(ids[missing], self.normal))

    def delete_rows(self, ids: np.ndarray) -> None:
        self.drop(ids)
        if self.candidates:
            self.candidates.drop(ids)

    def drop(self, ids: np.ndarray) -> None:
        """Removes the rows of those ids that have one."""
        slots = self.find(ids)
        self._remove(np.unique(slots[slots >= 0]))

    def add_saved(self, ids: np.ndarray, history: np.ndarray | None) -> None:
        """Makes room for saved rows, whose ids are distinct. Only a bounded table has use for `history`."""
        self.slots(ids)

    def term(self, ids: np.ndarray, rows: np.ndarray, kernel: str | None) -> Term:
        self._require_room_for(ids, wide_states(kernel))
        return Term(rows, ids)

    def check(self, rule: Rule | None) -> None:
        if rule is None or not rule.lazy:
            raise UsageError(f"the growing table {self.key!r} needs an optimizer with lazy_update=True")
        self.require_room(self.count, wide_states(rule.kernel))

    def apply(self, terms: Sequence[Term], rule: Rule | None) -> None:
        self.check(rule)  # rows may have been added since the push was admitted
        super().apply(terms, rule)

    def require_room(self, rows: int, state_arrays: int) -> None:
        if rows > (capacity := self._capacity(state_arrays)):
            raise UsageError(
                f"table {self.key!r} is full: a shard's share of max_bytes={self.placement.spec.max_bytes} "
                f"holds {capacity} rows with their optimizer state, and {rows} are needed; raise max_bytes"
            )

    def _require_room_for(self, ids: np.ndarray, state_arrays: int) -> None:
        if self.count + len(ids) > self._capacity(state_arrays):
            self.require_room(self.count + int((self.find(ids) < 0).sum()), state_arrays)

    def _slots_to_update(self, places: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return super()._slots_to_update(self.slots(places), rows)

    def _append(self, ids: np.ndarray, state_arrays: int = 0) -> np.ndarray:
        """Gives the slots of new, distinct ids."""
        total = self.count + len(ids)
        self.require_room(total, max(state_arrays, wide_states(self.kernel)))
        if total > 0.7 * len(self._index):
            self._index = row_kernels.new_index(total)
            row_kernels.link(self._index, self._ids, np.arange(self.count))
        slots = np.arange(self.count, total)
        self.before_write(slots)
        for first in range(0, len(ids), _FILL_ROWS):
            self._occupy(slots[first : first + _FILL_ROWS], ids[first : first + _FILL_ROWS])
        self.count = total
        return slots

    def _remove(self, slots: np.ndarray) -> None:
        """The last rows move into the gaps that these distinct slots leave."""
        count = self.count - len(slots)
        gaps, moved = slots[slots < count], np.setdiff1d(np.arange(count, self.count), slots)
        self.before_write(np.concatenate((slots, moved)))
        self._vacate(slots)
        row_kernels.unlink(self._index, self._ids, moved)
        for column in (self.weight, *self.state, *self.labels):
            column[gaps] = column[moved]
        row_kernels.link(self._index, self._ids, gaps)
        self.count = count

    def _occupy(self, slots: np.ndarray, ids: np.ndarray) -> None:
        self._start_rows(slots, ids, self.normal)
        self._ids[slots] = ids
        row_kernels.link(self._index, self._ids, slots)

    def _vacate(self, slots: np.ndarray) -> None:
        row_kernels.unlink(self._index, self._ids, slots)
        if self._changes:
            self._changes.note_deleted(self._ids[slots], self.count)

    def _capacity(self, state_arrays: int) -> int:
        row_bytes = (1 + state_arrays) * self.placement.width * 4 + _BOOKKEEPING_BYTES
        return min(self.placement.spec.max_bytes // self.placement.parts // row_bytes, MAX_GROWN_ROWS)
