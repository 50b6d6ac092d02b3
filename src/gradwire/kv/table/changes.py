"""Which rows of a table have changed or left since a mark. Copies, saves and Trainers all ask this."""

from collections import deque
from typing import NamedTuple

import numpy as np

# What a list's own upkeep is worth, in entries, so that many short lists are bounded as few long ones are.
_UPKEEP = 32
_LEAST_KEPT = 1024
_MAX_STAMP = np.iinfo(np.uint32).max


class Changes(NamedTuple):
    slots: np.ndarray  # ascending: the rows that were added, written to or moved
    deleted_ids: np.ndarray  # ascending: those that have lost a row. Some may have a new one among `slots`


class _RecentLists:
    """Arrays with ascending stamps. The oldest go when there are too many."""

    def __init__(self) -> None:
        self._lists: deque[tuple[int, np.ndarray]] = deque()
        self._size = 0
        self._last_dropped = 0

    def add(self, stamp: int, values: np.ndarray, limit: int) -> None:
        self._lists.append((stamp, values))
        self._size += len(values) + _UPKEEP
        while self._size > max(limit, _LEAST_KEPT):
            self._last_dropped, dropped = self._lists.popleft()
            self._size -= len(dropped) + _UPKEEP

    def since(self, first_stamp: int) -> np.ndarray | None:
        """The distinct values, ascending, or None if some are gone."""
        if first_stamp <= self._last_dropped:
            return None
        wanted = [np.empty(0, np.int64)]
        for stamp, values in reversed(self._lists):
            if stamp < first_stamp:
                break
            wanted.append(values)
        merged = np.sort(np.concatenate(wanted))  # np.unique hashes, which takes several times as long
        return np.concatenate((merged[:1], merged[1:][merged[1:] != merged[:-1]]))


class ChangeLog:
    """Each row is stamped with the last mark before its last change, and recent changes are listed too.

    A question that the lists cover costs as much as its answer. They hold an eighth of the rows, so one that
    reaches further back follows at least that many writes, and may scan the stamps. Deleted ids have no slot
    to stamp: once they outnumber the rows, the whole table is the shorter answer. So memory is bounded
    however many marks there are, and no mark has to be released.
    """

    def __init__(self, capacity: int, first_mark: int) -> None:
        self._origin = first_mark - 1
        self._stamp = 1
        self._stamps = np.zeros(capacity, np.uint32)
        self._written = _RecentLists()
        self._deleted = _RecentLists()

    def begin(self, mark: int) -> bool:
        """Changes from now on come after `mark`. False if the stamps have run out."""
        self._stamp = mark - self._origin
        return self._stamp <= _MAX_STAMP

    def note_written(self, slots: np.ndarray, rows: int) -> None:
        if len(fresh := slots[self._stamps[slots] != self._stamp]):
            self._stamps[fresh] = self._stamp
            self._written.add(self._stamp, fresh, rows // 8)

    def note_deleted(self, ids: np.ndarray, rows: int) -> None:
        """Keeps `ids`."""
        if len(ids):
            self._deleted.add(self._stamp, ids, rows)

    def since(self, mark: int, rows: int) -> Changes | None:
        stamp = mark - self._origin
        if not 1 <= stamp <= self._stamp or (deleted := self._deleted.since(stamp)) is None:
            return None
        if (slots := self._written.since(stamp)) is None:
            slots = np.flatnonzero(self._stamps[:rows] >= stamp)
        return Changes(slots[: np.searchsorted(slots, rows)], deleted)
