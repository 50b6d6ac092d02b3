"""A shard's own side of a checkpoint: it writes one file, and reads any number.

A file may hold a table as a delta, over the same shard's file of the checkpoint before. The files that one
saved shard needs are its *chain*, and the lists of files here have each chain in order from new to old.
"""

import json
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from gradwire.errors import UsageError
from gradwire.kv.placement import PLACEMENT_VERSION, Key
from gradwire.kv.rule import ROW_WISE
from gradwire.kv.table import contents
from gradwire.kv.table.table import GrowingTable, Table
from gradwire.runtime.context import context
from gradwire.runtime.threads import SerialExecutor
from gradwire.storage.shards import ShardFile, read_shard, read_shard_metadata, verify_shard, write_shard

FORMAT = "gradwire-kv-shard"
VERSION = 2  # a file has version 1 unless it needs more, so that older releases read all that they can

_WRITERS = 4
_REMEMBERED_SAVES = 16

Renames = Mapping[Key, Key | None]  # the present key for each saved one that has changed, or None to skip it


class _Writers:
    """A process may hold the shards of hundreds of stores. A save queues at most one file for each."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._executors: list[SerialExecutor] = []

    def write(self, url: str, arrays: dict[str, np.ndarray], metadata: dict[str, str]) -> Future[ShardFile]:
        with self._lock:
            context.on_fork(self._forget)
            is_full = len(self._executors) == _WRITERS
            self._executors.append(self._executors.pop(0) if is_full else SerialExecutor("kv-save"))
            return self._executors[-1].submit(write_shard, url, arrays, metadata)

    def _forget(self) -> None:
        self._lock, self._executors = threading.Lock(), []


class _Saved(NamedTuple):
    """A file to be read. The entries that are skipped, or that a later file replaces, have the key None."""

    file: ShardFile
    layout: list[Any]
    entries: list[contents.Entry]


class ShardFiles:
    """Workers are idle during each operation, except `finish_save` after a background save."""

    OPERATIONS = frozenset({"start_save", "finish_save", "verify", "check_room"})

    def __init__(self, tables: dict[Key, Table], lock: threading.Lock, index: int, count: int) -> None:
        self._tables = tables
        self._lock = lock
        self._index = index
        self._count = count
        self._saves: dict[str, Future[ShardFile]] = {}
        # By a file's URL, which is never used twice: marks of when the tables were as its chain says.
        self._marks: dict[str, contents.Marks] = {}

    def start_save(self, prefix: str, background: bool, base_urls: Sequence[str] = ()) -> bool:
        """Tells whether the file needs this shard's chain in `base_urls`, the files of a published save."""
        url = prefix + shard_suffix(self._index)
        base = next((each for each in base_urls if each.endswith(shard_suffix(self._index))), "")
        with self._lock:
            entries, arrays = contents.export(self._tables, since=self._marks.get(base))
            self._remember(url, contents.mark(self._tables))
            if background:
                arrays = {name: each if each.flags.owndata else each.copy() for name, each in arrays.items()}
        metadata = encode_metadata(FORMAT, _version_of(entries), entries=entries, layout=self._layout())
        self._saves[prefix] = context.part(_Writers).write(url, arrays, metadata)
        return any(map(_needs_earlier, entries))

    def finish_save(self, prefix: str) -> ShardFile:
        return self._saves.pop(prefix).result()

    def verify(self, files: Sequence[Any]) -> list[contents.Entry]:
        """Checks this shard's share of the chains, and returns the entries of their newest files."""
        entries = []
        for chain in _chains(files)[self._index :: self._count]:
            for file in chain:
                verify_shard(file)
            entries += _read_header(chain[0])["entries"]
        return entries

    def check_room(self, files: Sequence[Any], renames: Renames) -> None:
        """Raises unless each growing table here stays under its cap all through `load`."""
        growing = {key: table for key, table in self._tables.items() if isinstance(table, GrowingTable)}
        held: dict[Key, dict[int, np.ndarray]] = defaultdict(dict)  # the ids from each saved shard
        if not growing:
            return
        chains = [_read_chain(chain, renames) for chain in _chains(files)]
        twin = self._twin(chains, renames)
        for link in _links([twin] if twin else chains):
            for saved in link:
                entries = {i: entry for i, entry in enumerate(saved.entries) if entry["key"] in growing}
                for entry in entries.values() if twin else ():
                    contents.require_room(growing[entry["key"]], entry, entry["rows"])
                for entry, ids, deleted in () if twin else _read_ids(saved.file, entries):
                    table, by_shard, shard = growing[entry["key"]], held[entry["key"]], saved.layout[1]
                    own = ids[table.placement.positions(ids)[table.part]]
                    if deleted is not None:
                        stays = np.isin(by_shard[shard], np.concatenate((deleted, own)), invert=True)
                        own = np.concatenate((by_shard[shard][stays], own))
                    by_shard[shard] = own
                    contents.require_room(table, entry, sum(map(len, by_shard.values())))

    def load(self, files: Sequence[Any], renames: Renames) -> None:
        """A table that the files lack stays as it is, and so do a longer table's further rows."""
        chains = [_read_chain(chain, renames) for chain in _chains(files)]
        twin, links = self._twin(chains, renames), _links(chains)
        keys = {entry["key"] for saved in links[-1] for entry in saved.entries}
        with self._lock:
            tables = {key: table for key, table in self._tables.items() if key in keys}
            for link in links:
                ready = contents.prepare if link is links[0] else contents.follow
                ready(tables, [entry for saved in link for entry in saved.entries])
                for saved in link:
                    if (not twin or saved in twin) and any(each["key"] in tables for each in saved.entries):
                        contents.absorb(tables, saved.entries, read_shard(saved.file))
            if twin:
                self._continue_chain(twin[0], tables)

    def _continue_chain(self, saved: _Saved, tables: dict[Key, Table]) -> None:
        """Lets the next save build on what was loaded, for the tables that are just as they were saved."""
        marks = contents.mark(tables)
        before = set(map(_description, saved.entries))
        entries = contents.export(tables, since=marks)[0]
        self._remember(
            saved.file.url,
            {each["key"]: marks[each["key"]] for each in entries if _description(each) in before},
        )

    def _remember(self, url: str, marks: contents.Marks) -> None:
        self._marks.pop(url, None)
        self._marks = dict([*self._marks.items(), (url, marks)][-_REMEMBERED_SAVES:])

    def _twin(self, chains: list[list[_Saved]], renames: Renames) -> list[_Saved] | None:
        """A key's shard depends on its name, so a renamed one may be in any file."""
        layout = self._layout()
        return None if renames else next((chain for chain in chains if chain[0].layout == layout), None)

    def _layout(self) -> list[Any]:
        """Equal for two shards that hold the same rows. A shard need read no other file than its twin's."""
        splits = sorted([repr(key), table.placement.parts] for key, table in self._tables.items())
        return [PLACEMENT_VERSION, self._index, self._count, splits]


def shard_suffix(index: int) -> str:
    return f".shard-{index}.safetensors"


def _chains(files: Sequence[Any]) -> list[list[ShardFile]]:
    by_shard = defaultdict(list)
    for file in (ShardFile(*fields) for fields in files):
        by_shard[file.url.rpartition(".shard-")[2]].append(file)
    return list(by_shard.values())


def _read_chain(files: list[ShardFile], renames: Renames) -> list[_Saved]:
    chain: list[_Saved] = []
    needed: set[Key] = set()
    for file in files:
        header = _read_header(file)
        entries = [
            each if not chain or each["key"] in needed else each | {"key": None} for each in header["entries"]
        ]
        needed = {entry["key"] for entry in entries if _needs_earlier(entry)}
        chain.append(_Saved(file, header["layout"], contents.renamed(entries, renames)))
    return chain


def _links(chains: list[list[_Saved]]) -> list[list[_Saved]]:
    """The files of each checkpoint, oldest first. All chains end in the same one."""
    ages = reversed(range(max(map(len, chains))))
    return [[chain[age] for chain in chains if age < len(chain)] for age in ages]


def _needs_earlier(entry: contents.Entry) -> bool:
    return bool(entry.get("delta") or entry.get("candidate_delta"))


def _version_of(entries: list[contents.Entry]) -> int:
    is_recent = any(_needs_earlier(each) or "tally" in each or each["kernel"] in ROW_WISE for each in entries)
    return VERSION if is_recent else 1


def _description(entry: contents.Entry) -> str:
    """What an entry says of its table, whichever of the rows it has."""
    fields = entry | {"start": None, "delta": None, "candidate_delta": "candidate_delta" in entry}
    return json.dumps(fields, sort_keys=True)


def _read_ids(
    file: ShardFile, entries: Mapping[int, contents.Entry]
) -> Iterator[tuple[contents.Entry, np.ndarray, np.ndarray | None]]:
    """Each entry with its ids, and a delta's deleted ones. They precede the rows, which are not read."""
    wanted = {f"{i}.ids": i for i in entries}
    deleted = {}
    for name, array in read_shard(file) if wanted else ():
        if name.endswith(".deleted"):
            deleted[name] = array
        elif (i := wanted.pop(name, None)) is not None:
            yield entries[i], array, deleted.pop(f"{i}.deleted", None)
            if not wanted:
                return


def _read_header(file: ShardFile) -> dict[str, Any]:
    return decode_metadata(read_shard_metadata(file), file.url, FORMAT, VERSION)


def encode_metadata(name: str, version: int, **fields: Any) -> dict[str, str]:
    return {"format": name, "version": str(version)} | {
        key: json.dumps(value) for key, value in fields.items()
    }


def decode_metadata(metadata: dict[str, str] | None, url: str, name: str, version: int) -> dict[str, Any]:
    """Checks a file's format and that it has at most that version, and decodes its other fields."""
    fields = dict(metadata or {})
    if fields.pop("format", None) != name:
        raise UsageError(f"{url} is no {name} file")
    if (found := fields.pop("version", None)) not in [str(each + 1) for each in range(version)]:
        raise UsageError(
            f"{url} has version {found} of its format, and this gradwire reads up to {version}; upgrade"
        )
    return {field: json.loads(text) for field, text in fields.items()}
