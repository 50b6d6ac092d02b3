"""A shard's last two commits, to either of which it can return.

Two, because a process may die when some shards have marked a commit and others have not. The workers
confirm a commit only after all shards have marked it, and begin the next only after that. So the commit
that they choose to return to is always among the last two of every shard that has survived.
"""

from typing import NamedTuple

from gradwire.kv.placement import Key
from gradwire.kv.table.table import Table
from gradwire.kv.table.undo import Undo


class _Mark(NamedTuple):
    number: int
    undos: dict[Key, Undo | None]  # for each key that there was


class Journal:
    """Costs nothing before the first mark. Unless it `undoes`, a return only drops the keys made since."""

    def __init__(self, tables: dict[Key, Table], *, undoes: bool) -> None:
        self._tables = tables
        self._undoes = undoes
        self._marks: list[_Mark] = []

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

    def _begin(self, number: int, spares: dict[Key, Undo | None]) -> None:
        for key, table in self._tables.items() if self._undoes else ():
            table.undo = Undo(table, spares.get(key))
        self._marks.append(_Mark(number, {key: table.undo for key, table in self._tables.items()}))
