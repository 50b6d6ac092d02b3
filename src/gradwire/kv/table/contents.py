"""A shard's tables as named arrays and plain entries, which say nothing of how rows were placed.

Entry `i` describes the arrays `i.weight`, `i.state0`, ... and, unless its rows run on from `start`, `i.ids`.
A bounded table adds `i.history`, and the ids that wait for admission as `i.candidate_ids` and
`i.candidate_history`.

An entry that is a `delta` has only the rows that changed since a mark, and the ids in `i.deleted` have lost
theirs. It is by id too, so it can be applied to tables that are divided in another way.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from typing import Any

import numpy as np

from gradwire.errors import ProtocolError, UsageError
from gradwire.kv.kernels import copies
from gradwire.kv.kernels import rows as row_kernels
from gradwire.kv.placement import Key, KeySpec
from gradwire.kv.rule import wide_states
from gradwire.kv.table.bounded import BoundedTable
from gradwire.kv.table.table import GrowingTable, Table, Tally

Entry = dict[str, Any]
Marks = Mapping[Key, int]
_Located = tuple[np.ndarray, np.ndarray]
_CHUNK_ROWS = 1 << 18
_CANDIDATE = "candidate_"
_NO_IDS = np.empty(0, np.int64)


def identify(spec: KeySpec) -> Entry:
    return {"key": spec.key, "shape": list(spec.shape), "dtype": spec.dtype, "growing": bool(spec.max_bytes)}


def renamed(entries: Iterable[Entry], renames: Mapping[Key, Key | None]) -> list[Entry]:
    return [entry | {"key": renames.get(entry["key"], entry["key"])} for entry in entries]


def require_fit(entry: Entry, spec: KeySpec | None) -> None:
    if spec is None:
        raise UsageError(f"key {entry['key']!r} was saved, but this store lacks it; init it before loading")
    if any(entry[field] != value for field, value in identify(spec).items()):
        raise UsageError(
            f"key {spec.key!r} was saved as {'growing, ' * entry['growing']}{entry['dtype']} of shape "
            f"{tuple(entry['shape'])}, but is {spec.describe()} now; build the model as it was saved"
        )


def require_same_keys(entries: Iterable[Entry], specs: Mapping[Key, KeySpec]) -> None:
    unsaved = dict(specs)
    for entry in entries:
        require_fit(entry, specs.get(entry["key"]))
        unsaved.pop(entry["key"], None)
    if unsaved:
        raise UsageError(f"key {next(iter(unsaved))!r} is not in the checkpoint; init new keys after loading")


def require_room(table: Table, entry: Entry, rows: int) -> None:
    """A table that was bounded as tightly when it was saved always fits, by evicting."""
    if isinstance(table, GrowingTable) and not 0 < entry.get("max_rows", 0) <= table.placement.spec.max_rows:
        table.require_room(rows, wide_states(entry["kernel"]))


def mark(tables: Mapping[Key, Table]) -> dict[Key, int]:
    return {key: table.mark() for key, table in tables.items()}


def export(
    tables: Mapping[Key, Table], without_weights: Container[Key] = (), *, since: Marks | None = None
) -> tuple[list[Entry], dict[str, np.ndarray]]:
    """A table that knows its changes `since` its mark gives a delta, in copies. Any other gives views."""
    entries, arrays = [], {}
    for i, table in enumerate(tables.values()):
        entry, own = _export(table, since.get(table.key) if since else None)
        if table.key in without_weights:
            del own["weight"]
        entries.append(entry)
        arrays.update({f"{i}.{field}": array for field, array in own.items()})
    return entries, arrays


def _export(table: Table, since: int | None) -> tuple[Entry, dict[str, np.ndarray]]:
    placement = table.placement
    entry = identify(placement.spec) | {"kernel": table.kernel, "steps": table.steps, "normal": None}
    entry |= {"start": None, "rows": table.count}
    arrays: dict[str, np.ndarray] = {}
    changes = table.changed_since(since)

    def take(column: np.ndarray) -> np.ndarray:
        if changes is None:
            return column[: table.count]
        rows = np.empty((len(changes.slots), column.shape[1]), column.dtype)
        copies.gather(column, changes.slots, rows)
        return rows

    if changes is not None:
        entry["delta"] = True
        arrays |= {"deleted": changes.deleted_ids, "ids": table.ids_at(changes.slots)}
    elif placement.is_dealt or isinstance(table, GrowingTable):
        arrays["ids"] = table.ids(0, table.count)
    else:
        entry["start"] = placement.start(table.part)
    if isinstance(table, GrowingTable):
        entry |= {"normal": table.normal, "part": [table.part, placement.parts]}
    if isinstance(table, BoundedTable):
        entry |= {"max_rows": placement.spec.max_rows, "tally": list(table.tally)}
        arrays["history"] = table.history[: table.count] if changes is None else table.history[changes.slots]
    if table.candidates:
        waiting, theirs = _export(table.candidates, since)
        entry[f"{_CANDIDATE}delta"] = "delta" in waiting
        arrays |= {_CANDIDATE + field: array for field, array in theirs.items() if field != "weight"}
    arrays["weight"] = take(table.weight)
    return entry, arrays | {f"state{k}": take(state) for k, state in enumerate(table.state)}


def prepare(tables: Mapping[Key, Table], entries: Iterable[Entry]) -> None:
    """Empties the tables for `absorb`, beyond any undo. Takes the entries of all saved shards."""
    for table in tables.values():
        table.reset_state(None)
        if isinstance(table, GrowingTable):
            table.clear(table.normal)
    follow(tables, entries)


def follow(tables: Mapping[Key, Table], entries: Iterable[Entry]) -> None:
    """Readies the tables to `absorb` a later export than they hold. Takes the entries of all its shards."""
    by_key: dict[Key, list[Entry]] = defaultdict(list)
    for entry in entries:
        by_key[entry["key"]].append(entry)
    for key in tables.keys() & by_key.keys():
        table, latest = tables[key], max(by_key[key], key=lambda entry: entry["steps"])
        if table.kernel != latest["kernel"]:
            table.reset_state(latest["kernel"])
        table.steps = latest["steps"]
        if isinstance(table, GrowingTable):
            table.normal = tuple(latest["normal"])
            for entry in by_key[key]:
                _drop_replaced(table, entry, "")
        if isinstance(table, BoundedTable):
            table.tally = _share_of_tallies(table, [entry for entry in by_key[key] if "tally" in entry])


def _drop_replaced(table: GrowingTable, entry: Entry, prefix: str) -> None:
    """An entry that is no delta lists no deletions, so all that its shard owned must go."""
    if table.count and not entry.get(f"{prefix}delta"):
        (part, parts), held = entry["part"], table.ids(0, table.count)
        table.drop(held[row_kernels.owners(held, parts) == part])
    if table.candidates:
        _drop_replaced(table.candidates, entry, _CANDIDATE)


def _share_of_tallies(table: Table, entries: list[Entry]) -> Tally:
    """Each saved shard's counts go to one of the present ones, so their sums stay."""
    parts = table.placement.parts
    own = [Tally(*entry["tally"]) for entry in entries if entry["part"][0] % parts == table.part]
    updates = max((Tally(*entry["tally"]).updates for entry in entries), default=0)
    return Tally(updates, sum(tally.admitted for tally in own), sum(tally.evicted for tally in own))


def absorb(
    tables: Mapping[Key, Table], entries: list[Entry], arrays: Iterable[tuple[str, np.ndarray]]
) -> None:
    """Takes from one saved shard what belongs here. Only the ids in `deleted` lose their rows.

    An entry's weights, and then its state, must follow its other arrays. Keys that `tables` lacks are
    skipped, and so is the state of another kernel than a table's.
    """
    labels: dict[int, dict[str, np.ndarray]] = defaultdict(dict)
    located: dict[int, list[_Located]] = defaultdict(list)
    for name, array in arrays:
        text, _, field = name.partition(".")
        entry, own, known = entries[int(text)], labels[int(text)], located[int(text)]
        if (table := tables.get(entry["key"])) is None:
            continue
        if field == "weight":
            if isinstance(table, GrowingTable):
                _arrange(table, entry, own, "")
            _copy_rows(table, entry, own.get("ids", _NO_IDS), known, array, table.weight)
        elif not field.startswith("state"):
            own[field] = array
        elif entry["kernel"] == table.kernel:
            state = table.state[int(field[len("state") :])]
            _copy_rows(table, entry, own.get("ids", _NO_IDS), known, array, state)


def apply(tables: Mapping[Key, Table], entries: list[Entry], arrays: Mapping[str, np.ndarray]) -> None:
    """Brings a copy of a shard up to that shard's next export. A rollback can undo it."""
    follow(tables, entries)
    absorb(tables, entries, _in_order(arrays))


def _in_order(arrays: Mapping[str, Any]) -> list[tuple[str, np.ndarray]]:
    names = sorted(arrays, key=lambda name: (".state" in name, name.endswith(".weight")))
    return [(name, np.asarray(arrays[name])) for name in names]


def _arrange(table: GrowingTable, entry: Entry, labels: Mapping[str, np.ndarray], prefix: str) -> None:
    """Deletes first, so that a shard like the saved one never needs more room than that had."""
    ids, history = labels.get(f"{prefix}ids", _NO_IDS), labels.get(f"{prefix}history")
    if len(deleted := labels.get(f"{prefix}deleted", _NO_IDS)):
        table.drop(deleted)
    own = table.placement.positions(ids)[table.part]
    table.add_saved(ids[own], None if history is None else history[own])
    if table.candidates:
        _arrange(table.candidates, entry, labels, _CANDIDATE)


def _copy_rows(
    table: Table,
    entry: Entry,
    ids: np.ndarray,
    known: list[_Located],
    array: np.ndarray,
    destination: np.ndarray,
) -> None:
    """If the ids are one chunk, as a commit's mostly are, `known` keeps their slots for the next array."""
    is_short = entry["start"] is None and len(ids) != len(array)
    if is_short or (array.shape[1:], array.dtype) != (destination.shape[1:], destination.dtype):
        raise ProtocolError(f"the saved arrays of key {table.key!r} do not fit it, or each other")
    if entry["start"] is not None and not table.placement.is_dealt:
        table.before_write(None)
        _copy_overlap(array, entry["start"], destination, table.placement.start(table.part))
        return
    for first in range(0, len(array), _CHUNK_ROWS):
        rows = array[first : first + _CHUNK_ROWS]
        if entry["start"] is None:
            chunk = ids[first : first + _CHUNK_ROWS]
        else:
            chunk = np.arange(len(rows)) + (entry["start"] + first)
        if not known or len(rows) != len(ids):
            known[:] = [_locate(table, chunk)]
        own, slots = known[0]
        table.before_write(slots)
        copies.scatter(destination, slots, np.ascontiguousarray(rows) if len(own) == len(rows) else rows[own])


def _locate(table: Table, ids: np.ndarray) -> _Located:
    """Where in `ids` the table's own rows are, and their slots."""
    if isinstance(table, GrowingTable):
        slots = table.find(ids)
        own = np.flatnonzero(slots >= 0)
        return own, slots[own]
    own = table.placement.positions(ids)[table.part]
    return own, table.slots(ids[own])


def dump(tables: Mapping[Key, Table], without_weights: Container[Key] = ()) -> dict[str, Any]:
    """`export` for a store's only shard, as a part of its worker's state."""
    entries, arrays = export(tables, without_weights)
    return {"entries": entries, "arrays": arrays}


def restore(tables: Mapping[Key, Table], dumped: dict[str, Any], *, strict: bool = True) -> None:
    """Unless `strict`, the caller has paired the keys, and has given None to the entries that do not fit."""
    entries = dumped["entries"]
    if strict:
        require_same_keys(entries, {key: table.placement.spec for key, table in tables.items()})
    paired = [entry for entry in entries if entry["key"] is not None]
    for entry in paired:
        require_room(tables[entry["key"]], entry, entry["rows"])
    tables = {entry["key"]: tables[entry["key"]] for entry in paired}
    prepare(tables, entries)
    absorb(tables, entries, _in_order(dumped["arrays"]))


def _copy_overlap(source: np.ndarray, source_start: int, destination: np.ndarray, start: int) -> None:
    low, high = max(source_start, start), min(source_start + len(source), start + len(destination))
    if low < high:
        destination[low - start : high - start] = source[low - source_start : high - source_start]
