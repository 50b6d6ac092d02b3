"""Parquet, on pyarrow.

A shuffle reads single rows, and Parquet stores compressed columns. So a block's row groups are decoded once,
and cached row by row: each is a pickled tuple, in which a list of numbers is its raw bytes.
"""

import pickle
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import numpy as np
import xxhash

from gradwire.errors import Error, UsageError
from gradwire.feed.sources.files.cache import ROW, Beat, BlockWriter
from gradwire.feed.sources.files.dataset import WINDOW_BYTES, Files, FileSource, Transform
from gradwire.feed.sources.files.format import (
    BLOCKS_PER_WINDOW,
    Block,
    Decode,
    FileIndex,
    Format,
    NewBlock,
    RangeFile,
    Record,
)
from gradwire.feed.sources.files.listing import File, is_local
from gradwire.feed.sources.files.streams import import_pyarrow
from gradwire.storage.errors import DamagedError

_MAGIC = b"PAR1"
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_WIDTH_BY_TYPE = {"INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 12}
_READ_BYTES = 1 << 20
_MAX_HELD_BYTES = 32 << 20
_MAX_ROWS_AT_ONCE = 8192
_LIST = "*"  # before the dtype of a column whose values are lists


class Parquet(FileSource):
    """A source for `gw.Feed`: each row of `files` is a dict of its `columns`, for `transform(record)`.

    Lists of numbers are NumPy arrays. `files` is a folder, a glob or a list, of paths or URLs. Shuffling
    mixes `window_bytes` of them at a time. See `docs/sources.md`.
    """

    def __init__(
        self,
        files: Files,
        *,
        columns: Iterable[str] | None = None,
        transform: Transform | None = None,
        window_bytes: int = WINDOW_BYTES,
    ) -> None:
        names = None
        if columns is not None:
            names = sorted(columns) if isinstance(columns, (set, frozenset)) else list(dict.fromkeys(columns))
            if isinstance(columns, str) or not names or not all(isinstance(name, str) for name in names):
                raise UsageError(f"gw.feed.Parquet needs a list of names as columns, not {columns!r}")
        super().__init__(files, _ParquetFormat(names), transform, window_bytes)


class _ParquetFormat(Format):
    """A block's `start` and `stop` count row groups. `details` maps each column to its NumPy dtype, or ""."""

    name = "parquet"
    suffix = re.compile(r"(?i)\.(parquet|parq|pq)(\.(gz|gzip|snappy|zst|zstd|br|lz4))?$")
    place_unit = "row"

    def __init__(self, columns: list[str] | None) -> None:
        self.selection = self._columns = columns

    def index(self, file: File, window_bytes: int, new_block: NewBlock, beat: Beat) -> FileIndex:
        footer = _footer(file, beat)
        with _blamed(file, "its footer"):
            metadata = _parsed(footer)
            dtypes = {field.name: _dtype_of(field.type) for field in metadata.schema.to_arrow_schema()}
        blocks: list[Block] = []
        start = rows = nbytes = first_row = 0
        for number in range(metadata.num_row_groups):
            group = metadata.row_group(number)
            rows, nbytes = rows + group.num_rows, nbytes + _decoded_bytes(group)
            if rows and (
                nbytes >= window_bytes // BLOCKS_PER_WINDOW or number + 1 == metadata.num_row_groups
            ):
                blocks.append(Block(start, number + 1, rows, nbytes, first_row))
                start, rows, nbytes, first_row = number + 1, 0, 0, first_row + rows
        # Values can change under an equal footer. Reading a remote file just to hash it would cost too much.
        content = xxhash.xxh3_128(footer)
        if is_local(file):
            for data in iter(partial(RangeFile(file, beat).read, _READ_BYTES), b""):
                content.update(data)
        else:
            content.update(file.entry.revision.encode())
        return FileIndex(blocks, content.hexdigest(), dtypes)

    def fill(self, file: File, index: FileIndex, block: Block, writer: BlockWriter, beat: Beat) -> None:
        from pyarrow import parquet

        metadata, names, row = _parsed(_footer(file, beat)), self._names(index), block.place
        groups, source = range(block.start, block.stop), RangeFile(file, beat)
        if not is_local(file) and (span := _dense_span(metadata, groups, names)):
            source.hold(*span)
        at_once = max(1, min(_MAX_ROWS_AT_ONCE, 4 * _READ_BYTES * block.records // block.nbytes))
        options = {"buffer_size": _READ_BYTES, "pre_buffer": False, "page_checksum_verification": True}
        for group in groups:
            with _blamed(file, f"row group {group}, which starts at row {row}"):
                reader = parquet.ParquetFile(source, metadata=metadata, **options)
                for batch in reader.iter_batches(at_once, [group], names, use_threads=False):
                    columns = [_plain(batch.column(name), index.details[name]) for name in names]
                    for values in zip(*columns, strict=True) if names else [()] * batch.num_rows:
                        writer.add(pickle.dumps(values, 3), row)  # later protocols add a frame to each
                        row += 1
                    beat(0)
        if row != block.place + block.records:
            raise DamagedError(f"{file} is damaged: row groups {block.start}:{block.stop} lack rows")

    def decoders(self, files: Sequence[File], indexes: Sequence[FileIndex]) -> list[Decode]:
        present = [[*self._names(index), *file.partition] for file, index in zip(files, indexes, strict=True)]
        everywhere = self._columns or list(dict.fromkeys(name for names in present for name in names))
        for file, index, names in zip(files, indexes, present, strict=True):
            if lacking := [name for name in everywhere if name not in names]:
                own = ", ".join([*index.details, *file.partition])
                raise UsageError(
                    f"{file} has no column {lacking[0]!r}, only {own}: pass as columns= those that all have"
                )
        return [_decoder(tuple((name, each.details[name]) for name in self._names(each))) for each in indexes]

    def selected(self, file: File) -> File:
        wanted = file.partition if self._columns is None else self._columns
        return file._replace(partition={key: file.partition[key] for key in wanted if key in file.partition})

    def _names(self, index: FileIndex) -> list[str]:
        if self._columns is None:
            return [name for name in index.details if not _PANDAS_INDEX.fullmatch(name)]
        return [name for name in self._columns if name in index.details]


@contextmanager
def _blamed(file: File, place: str) -> Iterator[None]:
    pyarrow = import_pyarrow("Parquet")
    try:
        yield
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        if isinstance(error, (Error, MemoryError)):
            raise
        raise DamagedError(f"cannot read {file} in {place}: {error}") from None


def _footer(file: File, beat: Beat) -> bytes:
    """pyarrow would fetch 64 KB for it, which may be most of a small file."""
    source, size = RangeFile(file, beat), file.entry.size
    source.seek(max(size - 8, 0))
    tail = source.read()
    length = int.from_bytes(tail[:4], "little")
    if tail[4:] != _MAGIC or length + 12 > size:
        raise DamagedError(
            f"{file} ends at byte {size} with no footer: it is cut short, or is no Parquet file"
        )
    source.seek(size - 8 - length)
    return source.read(length) + tail


def _parsed(footer: bytes) -> Any:
    pyarrow = import_pyarrow("Parquet")
    from pyarrow import parquet

    return parquet.read_metadata(pyarrow.BufferReader(_MAGIC + footer))


def _decoded_bytes(group: Any) -> int:
    """An estimate, from the footer alone. Saved cursors point into an order that depends on it."""
    total = group.num_rows * ROW.size
    for chunk in map(group.column, range(group.num_columns)):
        total += max(
            chunk.total_uncompressed_size, chunk.num_values * _WIDTH_BY_TYPE.get(chunk.physical_type, 8)
        )
    return total


def _dense_span(metadata: Any, groups: range, names: list[str]) -> tuple[int, int] | None:
    """The one range that holds these columns, unless it is large or holds much else."""
    spans = []
    for group in map(metadata.row_group, groups):
        for chunk in map(group.column, range(group.num_columns)) if group.num_rows else ():
            if any(f"{chunk.path_in_schema}.".startswith(f"{name}.") for name in names):
                start = min(filter(None, [chunk.dictionary_page_offset, chunk.data_page_offset]), default=0)
                spans.append((start, start + chunk.total_compressed_size))
    if not spans:
        return None
    start, stop = min(spans)[0], max(end for _, end in spans)
    return (start, stop) if stop - start <= min(_MAX_HELD_BYTES, 1.1 * sum(b - a for a, b in spans)) else None


def _dtype_of(kind: Any) -> str:
    """For the columns that Python's own types would hold badly."""
    from pyarrow import types

    kind = getattr(kind, "storage_type", kind)
    is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
    item = kind.value_type if is_list else kind
    if types.is_floating(item) and (is_list or item.bit_width < 64):  # a float would collate as 64 bits
        return f"{_LIST * is_list}f{item.bit_width // 8}"
    if types.is_integer(item) and is_list:
        return f"{_LIST}{'i' if types.is_signed_integer(item) else 'u'}{item.bit_width // 8}"
    return ""


def _plain(column: Any, dtype: str) -> list[Any]:
    """A column's values as Python's."""
    from pyarrow import types

    column = getattr(column, "storage", column)
    if column.null_count == 0 and (types.is_integer(column.type) or types.is_floating(column.type)):
        return column.to_numpy().tolist()
    if not dtype.startswith(_LIST):
        return column.to_pylist()
    items = column.flatten()
    if column.null_count or items.null_count:
        rows = column.to_pylist()
        return [row if row is None or None in row else np.array(row, dtype[1:]).tobytes() for row in rows]
    data, width = items.to_numpy().tobytes(), int(dtype[2:])
    if types.is_fixed_size_list(column.type):
        offsets = np.arange(len(column) + 1) * column.type.list_size
    else:
        offsets = column.offsets.to_numpy().astype(np.int64)
    edges = ((offsets - offsets[0]) * width).tolist()
    return list(map(data.__getitem__, map(slice, edges, edges[1:])))


@lru_cache(maxsize=256)
def _decoder(columns: tuple[tuple[str, str], ...]) -> Decode:
    names = [name for name, _ in columns]
    arrays = [(name, np.dtype(dtype[1:])) for name, dtype in columns if dtype.startswith(_LIST)]
    floats = [(name, np.dtype(dtype).type) for name, dtype in columns if dtype.startswith("f")]

    def decode(data: bytes) -> Record:
        record = dict(zip(names, pickle.loads(data)))  # noqa: B905  (`strict` would cost a third of the time)
        for name, dtype in arrays:
            if type(value := record[name]) is bytes:
                record[name] = np.frombuffer(bytearray(value), dtype)
        for name, kind in floats:
            if (value := record[name]) is not None:
                record[name] = kind(value)
        return record

    return decode
