"""A shard's own side of a checkpoint: it writes one file, and reads any number."""

import json
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from gradwire.errors import UsageError
from gradwire.kv.placement import PLACEMENT_VERSION, Key
from gradwire.kv.table import contents
from gradwire.kv.table.table import GrowingTable, Table
from gradwire.runtime.threads import Background
from gradwire.storage.shards import ShardFile, read_shard, read_shard_metadata, verify_shard, write_shard

FORMAT = "gradwire-kv-shard"
VERSION = 1


class ShardFiles:
    """Workers are idle during each operation, except `finish_save` after a background save.

    `renames` gives the present key for each saved one that has changed.
    """

    OPERATIONS = frozenset({"start_save", "finish_save", "verify", "check_room"})

    def __init__(self, tables: dict[Key, Table], lock: threading.Condition, index: int, count: int) -> None:
        self._tables = tables
        self._lock = lock
        self._index = index
        self._count = count
        self._saves: dict[str, Background[ShardFile]] = {}

    def start_save(self, prefix: str, background: bool) -> None:
        with self._lock:
            entries, arrays = contents.export(self._tables)
            if background:
                arrays = {name: array.copy() for name, array in arrays.items()}
        url = f"{prefix}.shard-{self._index}.safetensors"
        metadata = encode_metadata(FORMAT, VERSION, entries=entries, layout=self._layout())
        self._saves[prefix] = Background("kv-save", write_shard, url, arrays, metadata, awaits_result=True)

    def finish_save(self, prefix: str) -> ShardFile:
        return self._saves.pop(prefix).result()

    def verify(self, files: Sequence[Any], renames: Mapping[Key, Key]) -> list[contents.Entry]:
        """Checks this shard's share of the files, and returns what they hold."""
        entries = []
        for file in [ShardFile(*fields) for fields in files][self._index :: self._count]:
            verify_shard(file)
            entries += _read_header(file, renames)["entries"]
        return entries

    def check_room(self, files: Sequence[Any], renames: Mapping[Key, Key]) -> None:
        """Raises unless the rows that `load` would give each growing table here fit under its cap."""
        growing = {key: table for key, table in self._tables.items() if isinstance(table, GrowingTable)}
        rows: Counter[Key] = Counter()
        for file in [ShardFile(*fields) for fields in files] if growing else ():
            entries = _read_header(file, renames)["entries"]
            wanted = {f"{i}.ids": entry for i, entry in enumerate(entries) if entry["key"] in growing}
            for name, ids in read_shard(file):
                if entry := wanted.pop(name, None):
                    table = growing[entry["key"]]
                    rows[table.key] += len(table.placement.positions(ids)[table.part])
                    contents.require_room(table, entry, rows[table.key])
                if not wanted:
                    break

    def load(self, files: Sequence[Any], renames: Mapping[Key, Key]) -> None:
        saved = [ShardFile(*fields) for fields in files]
        headers = [_read_header(file, renames) for file in saved]
        with self._lock:
            contents.prepare(self._tables, [entry for header in headers for entry in header["entries"]])
            alike = [number for number, header in enumerate(headers) if header["layout"] == self._layout()]
            # A key's shard depends on its name, so a renamed one may be in any file.
            for number in alike if alike and not renames else range(len(saved)):
                contents.absorb(self._tables, headers[number]["entries"], read_shard(saved[number]))

    def _layout(self) -> list[Any]:
        """Equal for two shards that hold the same rows. A shard need read no other file than its twin's."""
        splits = sorted([repr(key), table.placement.parts] for key, table in self._tables.items())
        return [PLACEMENT_VERSION, self._index, self._count, splits]


def _read_header(file: ShardFile, renames: Mapping[Key, Key]) -> dict[str, Any]:
    header = decode_metadata(read_shard_metadata(file), file.url, FORMAT, VERSION)
    return header | {"entries": contents.renamed(header["entries"], renames)}


def encode_metadata(name: str, version: int, **fields: Any) -> dict[str, str]:
    return {"format": name, "version": str(version)} | {
        key: json.dumps(value) for key, value in fields.items()
    }


def decode_metadata(metadata: dict[str, str] | None, url: str, name: str, version: int) -> dict[str, Any]:
    """Checks a file's format and version, and decodes the other fields of its metadata."""
    fields = dict(metadata or {})
    if fields.pop("format", None) != name:
        raise UsageError(f"{url} is no {name} file")
    if (found := fields.pop("version", None)) != str(version):
        raise UsageError(
            f"{url} has version {found} of its format, and this gradwire reads {version}; upgrade"
        )
    return {field: json.loads(text) for field, text in fields.items()}
