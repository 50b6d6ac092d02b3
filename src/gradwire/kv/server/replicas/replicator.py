"""A shard's side of replication: it keeps the copies up to date, and comes back from them."""

from collections.abc import Mapping
from contextlib import ExitStack

from gradwire.kv.placement import Key, KeyPlacement
from gradwire.kv.protocol import StoreId
from gradwire.kv.server.replicas.copies import blank_table
from gradwire.kv.server.replicas.deltas import Applied, Delta, Place
from gradwire.kv.server.replicas.keeper import Keeper
from gradwire.kv.server.replicas.links import KeeperLink, KeeperLinks
from gradwire.kv.table import contents
from gradwire.kv.table.table import Table
from gradwire.kv.table.undo import Journal


class Replicator:
    """Of one shard, in one generation. Expects the shard's lock. `keeper` is that of the same process."""

    def __init__(self, store: StoreId, place: Place, keeper: Keeper, links: KeeperLinks) -> None:
        # The tables' marks at the last two commits. They pass to the next generation with the tables.
        self.marks: dict[int, Mapping[Key, int]] = {}
        self._store, self._place, self._keeper, self._links = store, place, keeper, links
        self._last: int | None = None  # the last commit
        self._up_to_date: list[KeeperLink] = []  # the keepers that have it
        self._has_returned = False

    def commit(self, number: int, tables: Mapping[Key, Table], applied: Applied) -> None:
        """Returns once every copy has this commit."""
        last, self._last = self._last, number
        before: Mapping[Key, int] = {}
        if last is not None:
            self._keeper.drop_outdated(self._store, last)
            before = self.marks.get(last, {})
        self.marks = {number: contents.mark(tables)} | ({} if last is None else {last: before})
        deltas: dict[int | None, Delta] = {}
        with self._links.own() as links:
            for link in links:
                follows = last if link in self._up_to_date else None
                if follows not in deltas:
                    deltas[follows] = Delta.of(tables, applied, {} if follows is None else before)
                outline, arrays = deltas[follows]
                link.send(["keep", self._store, number, self._place, follows, outline], [*arrays.values()])
            for link in links:
                link.receive()
        self._up_to_date = links

    def return_to(
        self, number: int | None, tables: dict[Key, Table], applied: Applied, journal: Journal
    ) -> bool:
        """As the journal's, but what that lacks is filled in from copies. Only the first call can succeed."""
        if self._has_returned:
            return False
        self._keeper.return_to(self._store, number)
        is_held = journal.return_to(number)
        if not is_held and number is not None and (holders := self._find(number)):
            found, found_applied = self._read(holders, number)
            journal.forget()
            tables.clear()
            tables.update(found)
            applied.clear()
            applied.update(found_applied)
            journal.mark(number)
            self.marks, is_held = {number: contents.mark(tables)}, True
        if is_held:
            with self._links.own() as links:
                self._up_to_date = [link for link in links if self._place in self._offer(link, number)]
        self._last, self._has_returned = number, True
        return is_held

    def _offer(self, link: KeeperLink, number: int | None) -> list[Place]:
        link.send(["offer", self._store, number])
        return [Place(*fields) for fields in link.receive()]

    def _find(self, number: int) -> dict[Place, int] | None:
        """Who has a copy of this shard, or else one of each shard from when there were more or fewer."""
        holders: dict[Place, int] = {}
        for rank in range(self._place.shards):
            with self._links.visit(rank) as link:
                holders |= dict.fromkeys(self._offer(link, number), rank)
        counts = sorted({place.shards for place in holders})
        for places in [[self._place], *([Place(shard, count) for shard in range(count)] for count in counts)]:
            if all(place in holders for place in places):
                return {place: holders[place] for place in places}
        return None

    def _read(self, holders: Mapping[Place, int], number: int) -> tuple[dict[Key, Table], Applied]:
        """Takes the rows that belong here, as the load of a checkpoint does."""
        with ExitStack() as stack:
            links = [stack.enter_context(self._links.visit(rank)) for rank in holders.values()]
            for place, link in zip(holders, links, strict=True):
                link.send(["fetch", self._store, number, place])
            shards = [link.receive_shard() for link in links]
            specs = {spec.key: spec for outline, _ in shards for spec in outline.specs}
            tables = {
                key: blank_table(spec, self._place)
                for key, spec in specs.items()
                if self._place.shard in KeyPlacement(spec, self._place.shards).shards
            }
            contents.prepare(tables, [entry for outline, _ in shards for entry in outline.entries])
            applied: Applied = {}
            for outline, arrays in shards:
                contents.absorb(tables, outline.entries, arrays)
                applied |= outline.last_applied()
        return tables, applied
