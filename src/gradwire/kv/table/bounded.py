"""A growing table that chooses which ids have a row.

Only an update admits or evicts, and it sees the ids of all workers at once. Lookups change nothing: an id
without a row reads as the first value that its row would have. Time is the count of updates, and ties go by
id. So the rows do not depend on prefetching, on the order in which requests arrive, or on slots.
"""

import logging
from collections.abc import Sequence

import numpy as np

from gradwire.errors import UsageError
from gradwire.kv.kernels import eviction
from gradwire.kv.kernels.eviction import TIME_BITS, TIME_MASK
from gradwire.kv.placement import KeyPlacement
from gradwire.kv.table.table import MAX_GROWN_ROWS, GrowingTable, Tally

_ONE_USE = 1 << TIME_BITS
_MOST_USES = (1 << 63 - TIME_BITS) - 1
# The bits of a row's history by which each policy ranks it.
_PRIORITY_MASKS = {"lru": TIME_MASK, "lfu": (1 << 63) - 1}
_LEAST_CANDIDATES = 1 << 16
_CANDIDATES_WITHOUT_MAX_ROWS = 1 << 22

_log = logging.getLogger("gradwire")


class BoundedTable(GrowingTable):
    """Update n happens at time 2n, and a load of rows after it at 2n + 1.

    The ids that wait for admission are the rows of a second table, which has no width and forgets the least
    recent. So their counts are exact and bounded, and they are undone, tracked and saved as rows are.
    """

    def __init__(self, placement: KeyPlacement, part: int) -> None:
        spec = placement.spec
        self._share = min((spec.max_rows + placement.parts - 1 - part) // placement.parts, MAX_GROWN_ROWS)
        self._mask = _PRIORITY_MASKS[spec.evict]
        self._has_warned = False
        super().__init__(placement, part)
        if spec.admit_after > 1:
            count = (
                max(2 * spec.max_rows, _LEAST_CANDIDATES) if spec.max_rows else _CANDIDATES_WITHOUT_MAX_ROWS
            )
            waiting = spec._replace(shape=(0, 0), max_rows=count, evict="lru", admit_after=1)
            self.candidates = BoundedTable(KeyPlacement(waiting, placement.parts), part)

    def clear(self, normal: tuple[float, ...]) -> None:
        super().clear(normal)
        self.history = np.zeros(len(self.weight), np.int64)
        self.labels.append(self.history)
        self.tally = Tally()
        self._heap: np.ndarray | None = None  # a cache, made at the first eviction
        if self.candidates:
            self.candidates.clear(normal)

    def read_rows(self, ids: np.ndarray, out: np.ndarray, state_arrays: int | None) -> None:
        super().read_rows(ids, out, None)

    def slots(self, ids: np.ndarray, state_arrays: int = 0) -> np.ndarray:
        """For rows that are loaded. They skip admission, and evict any but each other."""
        now = 2 * self.tally.updates + 1
        slots = self.find(ids)
        self._use(slots[slots >= 0], now)
        self._admit(np.unique(ids[slots < 0]), now)
        return self.find(ids)

    def add_saved(self, ids: np.ndarray, history: np.ndarray | None) -> None:
        """Saved by other shards, rows may be too many for this one. It keeps those it would evict last."""
        history = np.zeros(len(ids), np.int64) if history is None else history
        self._heap = None
        slots = self.find(ids)
        is_new = slots < 0
        self.before_write(slots[~is_new])
        self.history[slots[~is_new]] = history[~is_new]
        ids, history, count = ids[is_new], history[is_new], self.count
        if self.placement.spec.max_rows and (excess := count + len(ids) - self._share) > 0:
            priorities = np.concatenate((self.history[:count], history)) & self._mask
            lowest = np.lexsort((np.concatenate((self.ids(0, count), ids)), priorities))[:excess]
            self._remove(lowest[lowest < count])
            ids, history = (np.delete(own, lowest[lowest >= count] - count) for own in (ids, history))
            self.tally = self.tally._replace(evicted=self.tally.evicted + excess)
        self.history[self._append(ids)] = history

    def require_room(self, rows: int, state_arrays: int) -> None:
        if not self.placement.spec.max_rows:
            super().require_room(rows, state_arrays)
        elif rows > self._share:
            raise self._overflow(f"{rows} are needed")

    def _require_room_for(self, ids: np.ndarray, state_arrays: int) -> None:
        """Only the update knows which of them it admits."""

    def _slots_to_update(self, places: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ids = places
        self.tally = self.tally._replace(updates=self.tally.updates + 1)
        now = 2 * self.tally.updates
        slots = self.find(ids)
        self._use(slots[slots >= 0], now)
        new = np.flatnonzero(slots < 0)
        room = self._share - (len(ids) - len(new))
        if self.candidates:
            new = new[self.candidates.count_sightings(ids[new], now) >= self.placement.spec.admit_after]
        if self.placement.spec.max_rows and len(new) > room:
            self._warn_of_overflow()
            new = new[np.argsort(ids[new])[:room]]
        slots[new] = self._admit(ids[new], now)
        if self.candidates:
            self.candidates.reset_sightings(ids[new])
        kept = np.flatnonzero(slots >= 0)
        return (slots, rows) if len(kept) == len(slots) else (slots[kept], rows.take(kept, axis=0))

    # As the candidates of another table

    def count_sightings(self, ids: np.ndarray, now: int) -> np.ndarray:
        """Counts one more for each of the distinct `ids`, and gives the totals."""
        slots, totals = self.find(ids), np.ones(len(ids), np.int64)
        known, new = slots[slots >= 0], ids[slots < 0]
        self._use(known, now)
        totals[slots >= 0] = self.history[known] >> TIME_BITS
        room = self._share - len(known)
        self._admit(new if len(new) <= room else np.sort(new)[:room], now)
        return totals

    def reset_sightings(self, ids: np.ndarray) -> None:
        """The ids stay until they are the least recent: removing them would cost the heap."""
        slots = self.find(ids)
        self.before_write(slots)
        self.history[slots] &= TIME_MASK

    # Slots

    def _use(self, slots: np.ndarray, now: int) -> None:
        """Counts once for each time, so it does not matter how many workers load the same rows."""
        self.before_write(slots)
        history = self.history[slots]
        uses = np.minimum((history >> TIME_BITS) + (history & TIME_MASK != now), _MOST_USES)
        self.history[slots] = uses << TIME_BITS | now

    def _admit(self, ids: np.ndarray, now: int) -> np.ndarray:
        """Gives each new, distinct id a slot: a free one, or else that of a row which was not used `now`."""
        free = self._share - self.count if self.placement.spec.max_rows else len(ids)
        slots, evicting = self._append(ids[:free]), ids[free:]
        self.history[slots] = _ONE_USE | now
        self.tally = self.tally._replace(admitted=self.tally.admitted + len(slots))
        return np.concatenate((slots, self._evict_for(evicting, now))) if len(evicting) else slots

    def _evict_for(self, ids: np.ndarray, now: int) -> np.ndarray:
        if self._heap is None:
            self._heap = np.stack((self.history & self._mask, self._ids), axis=1)
            eviction.heapify(self._heap)
        slots, first = np.empty(len(ids), np.int64), _ONE_USE | now
        if not eviction.replace_lowest(
            self._heap, self._index, self._ids, self.history, self._mask, ids, first, slots
        ):
            raise self._overflow("more have been loaded since its last update")
        self.before_write(slots)
        self._vacate(slots)
        self._occupy(slots, ids)
        self.history[slots] = first
        updates, admitted, evicted = self.tally
        self.tally = Tally(updates, admitted + len(ids), evicted + len(ids))
        return slots

    def _remove(self, slots: np.ndarray) -> None:
        if len(slots):
            self._heap = None
        super()._remove(slots)

    def restore_rows(self, saved: Sequence[tuple[np.ndarray, ...]], count: int) -> None:
        self._heap = None
        super().restore_rows(saved, count)

    def _capacity(self, state_arrays: int) -> int:
        return self._share if self.placement.spec.max_rows else super()._capacity(state_arrays)

    def _overflow(self, problem: str) -> UsageError:
        return UsageError(
            f"table {self.key!r} is full: a shard's share of max_rows={self.placement.spec.max_rows} is "
            f"{self._share} rows, and {problem}; raise max_rows"
        )

    def _warn_of_overflow(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            problem = "one update has more ids than that, so some of them get no row and do not learn"
            _log.warning("gradwire: %s.", self._overflow(problem))
