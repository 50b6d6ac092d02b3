"""A shard's tables as named arrays and plain entries, which say nothing of how rows were placed.

Entry `i` describes the arrays `i.weight`, `i.state0`, ... and, unless its rows run on from `start`, `i.ids`.
"""

from collections.abc import Container, Iterable, Mapping
from typing import Any

import numpy as np

from gradwire.errors import UsageError
from gradwire.kv.placement import Key, KeySpec
from gradwire.kv.rule import STATE_COUNTS
from gradwire.kv.table.table import GrowingTable, Table

Entry = dict[str, Any]
_CHUNK_ROWS = 1 << 18


def identify(spec: KeySpec) -> Entry:
    return {"key": spec.key, "shape": list(spec.shape), "dtype": spec.dtype, "growing": bool(spec.max_bytes)}


def renamed(entries: Iterable[Entry], renames: Mapping[Key, Key]) -> list[Entry]:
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
    if isinstance(table, GrowingTable):
        table.require_room(rows, STATE_COUNTS.get(entry["kernel"], 0))


def export(
    tables: Mapping[Key, Table], without_weights: Container[Key] = ()
) -> tuple[list[Entry], dict[str, np.ndarray]]:
    """The arrays are views of the tables."""
    entries, arrays = [], {}
    for i, table in enumerate(tables.values()):
        placement = table.placement
        scattered = placement.is_dealt or isinstance(table, GrowingTable)
        start = None if scattered else placement.start(table.part)
        normal = table.normal if isinstance(table, GrowingTable) else None
        progress = {"kernel": table.kernel, "steps": table.steps, "normal": normal}
        entries.append(identify(placement.spec) | progress | {"start": start, "rows": table.count})
        if scattered:
            arrays[f"{i}.ids"] = table.ids(0, table.count)
        if table.key not in without_weights:
            arrays[f"{i}.weight"] = table.weight[: table.count]
        arrays.update({f"{i}.state{k}": state[: table.count] for k, state in enumerate(table.state)})
    return entries, arrays


def prepare(tables: Mapping[Key, Table], entries: Iterable[Entry]) -> None:
    """Empties the tables for `absorb`. Takes the entries of all saved shards."""
    latest: dict[Key, Entry] = {}
    for entry in entries:
        latest[entry["key"]] = max(latest.get(entry["key"], entry), entry, key=lambda saved: saved["steps"])
    for key, table in tables.items():
        table.reset_state(latest[key]["kernel"], latest[key]["steps"])
        if isinstance(table, GrowingTable):
            table.clear(tuple(latest[key]["normal"]))


def absorb(
    tables: Mapping[Key, Table], entries: list[Entry], arrays: Iterable[tuple[str, np.ndarray]]
) -> None:
    """Copies from one saved shard the rows that belong here. An entry's ids must precede its rows."""
    saved_ids: dict[int, np.ndarray] = {}
    for name, array in arrays:
        number, _, field = name.partition(".")
        entry = entries[int(number)]
        table = tables.get(entry["key"])
        if table is None:
            continue
        if field == "ids":
            saved_ids[int(number)] = array
            continue
        destination = table.weight if field == "weight" else table.state[int(field.removeprefix("state"))]
        if entry["start"] is not None and not table.placement.is_dealt:
            _copy_overlap(array, entry["start"], destination, table.placement.start(table.part))
            continue
        for first in range(0, len(array), _CHUNK_ROWS):
            rows = array[first : first + _CHUNK_ROWS]
            if entry["start"] is None:
                ids = saved_ids[int(number)][first : first + _CHUNK_ROWS]
            else:
                ids = np.arange(len(rows)) + (entry["start"] + first)
            own = table.placement.positions(ids)[table.part]
            destination[table.slots(ids[own])] = rows[own]


def dump(tables: Mapping[Key, Table], without_weights: Container[Key] = ()) -> dict[str, Any]:
    """`export` for a store's only shard, as a part of its worker's state."""
    entries, arrays = export(tables, without_weights)
    return {"entries": entries, "arrays": arrays}


def restore(tables: Mapping[Key, Table], dumped: dict[str, Any]) -> None:
    entries = dumped["entries"]
    require_same_keys(entries, {key: table.placement.spec for key, table in tables.items()})
    for entry in entries:
        require_room(tables[entry["key"]], entry, entry["rows"])
    prepare(tables, entries)
    arrays = sorted(dumped["arrays"].items(), key=lambda item: not item[0].endswith(".ids"))
    absorb(tables, entries, ((name, np.asarray(array)) for name, array in arrays))


def _copy_overlap(source: np.ndarray, source_start: int, destination: np.ndarray, start: int) -> None:
    low, high = max(source_start, start), min(source_start + len(source), start + len(destination))
    if low < high:
        destination[low - start : high - start] = source[low - source_start : high - source_start]
