"""A shard's last two commits, to either of which it can return.

Two, because a process may die when some shards have marked a commit and others have not. The workers
confirm a commit only after all shards have marked it, and begin the next only after that. So the commit
that they choose to return to is always among the last two of every shard that has survived.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gradwire.kv.placement import Key

if TYPE_CHECKING:
    from gradwire.kv.table.table import Table


class _Rows(NamedTuple):
    slots: np.ndarray
    columns: list[np.ndarray]  # the weights, then the table's labels
    state: np.ndarray


class _Whole(NamedTuple):
    weight: np.ndarray
    state: np.ndarray


class Undo:
    """What one table held at a commit, kept as the old values of whatever has changed since.

    The table calls a `save_` method before each change. A row is saved once, however often it changes.
    So the work follows the rows touched, and the memory never exceeds that of the table. `spare` is an
    outdated log whose buffers may be used again: fresh pages would cost more than the copy.
    """

    def __init__(self, table: Table, spare: Undo | None = None) -> None:
        self._count = table.count
        self._progress = table.kernel, table.steps, table.tally
        self._state = table.state  # a reset replaces this array, and leaves it as it was
        self._entries: list[_Rows] = []
        self.whole: _Whole | None = None
        self._spare = spare.whole if spare else None
        self._is_saved: np.ndarray = (
            table.undo.hand_over_flags() if table.undo else np.zeros(len(table.weight), np.bool_)
        )
        self._of_candidates: Undo | None = None
        if table.candidates:
            self._of_candidates = table.candidates.undo = Undo(table.candidates)

    def save_rows(self, table: Table, slots: np.ndarray) -> None:
        """A slot that was free at the commit has nothing to save."""
        if self.whole is None and len(fresh := slots[~self._is_saved[slots] & (slots < self._count)]):
            columns = [column.take(fresh, axis=0) for column in (table.weight, *table.labels)]
            state = self._live_state(table)
            self._entries.append(_Rows(fresh, columns, state.take(fresh, axis=1) if len(state) else state))
            self._is_saved[fresh] = True

    def save_all(self, table: Table) -> None:
        if self.whole is not None:
            return
        state, spare = self._live_state(table), self._spare
        if spare is None or spare.state.shape != state.shape:
            spare = _Whole(np.empty_like(table.weight), np.empty_like(state))
        np.copyto(spare.weight, table.weight)
        np.copyto(spare.state, state)
        self.whole, self._spare = spare, None

    def revert(self, table: Table) -> None:
        """Later logs of this table must have been reverted first."""
        if self.whole or table.state is not self._state:
            table.forget_changes()
        # The whole copy came last, so the rows that were saved before it are the older ones.
        if self.whole:
            np.copyto(table.weight, self.whole.weight)
            if len(self.whole.state):
                np.copyto(self._state, self.whole.state)
        for slots, _, state in self._entries:
            if len(state):
                self._state[:, slots] = state
        table.restore_rows([(slots, *columns) for slots, columns, _ in self._entries], self._count)
        table.kernel, table.steps, table.tally = self._progress
        table.state = self._state
        if self._of_candidates and table.candidates:
            self._of_candidates.revert(table.candidates)

    def _live_state(self, table: Table) -> np.ndarray:
        """The state that a change is about to overwrite. After a reset, none of the commit's is."""
        return table.state if table.state is self._state else table.state[:0]

    def hand_over_flags(self) -> np.ndarray:
        for entry in self._entries:
            self._is_saved[entry.slots] = False
        return self._is_saved


class _Commit(NamedTuple):
    number: int
    undos: dict[Key, Undo | None]  # for each key that there was


class Journal:
    """Costs nothing before the first mark. Unless it `undoes`, a return only drops the keys made since."""

    def __init__(self, tables: dict[Key, Table], *, undoes: bool) -> None:
        self._tables = tables
        self._undoes = undoes
        self._marks: list[_Commit] = []

    @property
    def is_empty(self) -> bool:
        return not self._marks

    def mark(self, number: int) -> None:
        self._begin(number, self._marks.pop(0).undos if len(self._marks) == 2 else {})

    def return_to(self, number: int | None) -> bool:
        """Changes nothing, and gives False, if that commit is not held."""
        if all(mark.number != number for mark in self._marks):
            return False
        while True:
            mark = self._marks.pop()
            for key in self._tables.keys() - mark.undos.keys():
                del self._tables[key]
            for key, undo in mark.undos.items():
                if undo is not None:
                    undo.revert(self._tables[key])
            if mark.number == number:
                self._begin(mark.number, mark.undos)
                return True

    def forget(self) -> None:
        self._marks.clear()
        for table in self._tables.values():
            table.undo = None
            if table.candidates:
                table.candidates.undo = None

    def _begin(self, number: int, spares: dict[Key, Undo | None]) -> None:
        for key, table in self._tables.items() if self._undoes else ():
            table.undo = Undo(table, spares.get(key))
        self._marks.append(_Commit(number, {key: table.undo for key, table in self._tables.items()}))
