"""One shard's last two commits, in a process that does not serve it."""

from typing import NamedTuple

from gradwire.kv.placement import Key, KeyPlacement, KeySpec
from gradwire.kv.server.replicas.deltas import Applied, Delta, Place
from gradwire.kv.table import contents
from gradwire.kv.table.factory import new_table
from gradwire.kv.table.table import Table
from gradwire.kv.table.undo import Journal


class FormerShard(NamedTuple):
    """A shard that its worker no longer serves, because the worker's rank or the job's size has changed."""

    tables: dict[Key, Table]
    journal: Journal


class ShardCopy:
    """Tables as of one commit, and the delta to the next. That needs no undo log. Not thread-safe."""

    def __init__(self, place: Place, former: FormerShard | None = None) -> None:
        """With `former`, call `return_to` before anything else."""
        self.tables: dict[Key, Table] = former.tables if former else {}
        self.applied: Applied = {}
        self._journal = former.journal if former else None
        self.newest: int | None = None
        self._place = place
        self._number: int | None = None  # of the commit that the tables show
        self._deltas: dict[int, Delta] = {}

    def add(self, number: int, delta: Delta) -> None:
        self._deltas[number], self.newest = delta, number

    def catch_up(self) -> None:
        """Applies all but the newest delta. Its arrival shows that the commit before it is confirmed."""
        for number in list(self._deltas)[:-1]:
            self._apply(number)

    def return_to(self, number: int | None) -> bool:
        """Forgets any later commit. After False, the copy is of no use."""
        if journal := self._journal:
            self._journal, self._number = None, number if journal.return_to(number) else None
            journal.forget()
        self.catch_up()
        if number in self._deltas:
            self._apply(number)
        self._deltas.clear()
        self.newest = self._number
        return number is not None and number == self._number

    def _apply(self, number: int) -> None:
        outline, arrays = self._deltas.pop(number)
        self._number = None
        self.tables = {
            spec.key: self.tables.get(spec.key) or blank_table(spec, self._place) for spec in outline.specs
        }
        contents.apply(self.tables, outline.entries, arrays)
        self._number, self.applied = number, outline.last_applied()


def blank_table(spec: KeySpec, place: Place) -> Table:
    placement = KeyPlacement(spec, place.shards)
    return new_table(placement, placement.shards.index(place.shard), draw=False)
