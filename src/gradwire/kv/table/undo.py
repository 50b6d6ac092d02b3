"""What one table held at a commit, kept as the old values of whatever has changed since."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from gradwire.kv.table.table import Table


class _Rows(NamedTuple):
    slots: np.ndarray | slice
    weight: np.ndarray
    state: np.ndarray


class Undo:
    """The table calls a `save_` method before each change. A row is saved once, however often it changes.

    So the work follows the rows touched, and the memory never exceeds that of the table. `spare` is an
    outdated log whose buffers may be used again: fresh pages would cost more than the copy.
    """

    def __init__(self, table: "Table", spare: "Undo | None" = None) -> None:
        self._progress = table.count, table.kernel, table.steps
        self._state = table.state  # a reset replaces this array, and leaves it as it was
        self._entries: list[_Rows] = []
        self._whole: _Rows | None = None
        self._spare = spare._whole if spare else None
        self._is_saved: np.ndarray = (
            table.undo._hand_over_flags() if table.undo else np.zeros(len(table.weight), np.bool_)
        )

    def save_rows(self, table: "Table", slots: np.ndarray) -> None:
        if self._whole is None and len(fresh := slots[~self._is_saved[slots]]):
            state = self._live_state(table)
            self._entries.append(_Rows(fresh, table.weight.take(fresh, axis=0), state.take(fresh, axis=1)))
            self._is_saved[fresh] = True

    def save_all(self, table: "Table") -> None:
        if self._whole is not None:
            return
        state, spare = self._live_state(table), self._spare
        if spare is None or spare.state.shape != state.shape:
            spare = _Rows(slice(None), np.empty_like(table.weight), np.empty_like(state))
        np.copyto(spare.weight, table.weight)
        np.copyto(spare.state, state)
        self._whole, self._spare = spare, None

    def revert(self, table: "Table") -> None:
        """Later logs of this table must have been reverted first."""
        # The whole copy came last, so the rows that were saved before it are the older ones.
        for slots, weight, state in [self._whole, *self._entries] if self._whole else self._entries:
            table.weight[slots] = weight
            if len(state):
                self._state[:, slots] = state
        count, table.kernel, table.steps = self._progress
        table.state = self._state
        table.truncate(count)

    def _live_state(self, table: "Table") -> np.ndarray:
        """The state that a change is about to overwrite. After a reset, none of the commit's is."""
        return table.state if table.state is self._state else table.state[:0]

    def _hand_over_flags(self) -> np.ndarray:
        for entry in self._entries:
            self._is_saved[entry.slots] = False
        return self._is_saved
