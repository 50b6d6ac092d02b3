"""What a key is, and which shard holds which of its rows."""

import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gradwire.errors import ProtocolError, UsageError
from gradwire.kv.kernels import copies
from gradwire.kv.kernels import rows as row_kernels

Key = int | str

# Raise this with any change to which shard holds a row: checkpoints rely on it to skip files.
PLACEMENT_VERSION = 1
# A key with fewer elements lives whole on one shard.
SPLIT_ELEMENTS = 1 << 17
# Up to this size, a value costs less to send than to describe, so it may travel inside a request's header.
_SMALL_BYTES = 16 << 10

EVICTIONS = ("lru", "lfu")

# The dtype in which shards keep, and the wire carries, each dtype of the user's.
STORED_DTYPES = {
    "float16": "float32",
    "bfloat16": "float32",
    **{name: name for name in ("float32", "float64", "int8", "int16", "int32", "int64", "uint8")},
}


class KeySpec(NamedTuple):
    """All that workers must agree on about a key."""

    key: Key
    shape: tuple[int, ...]  # (0, dim) for a growing table
    dtype: str
    split: bool
    max_bytes: int = 0  # not zero for a growing table, whose rows appear at first use
    normal: tuple[int, float] | None = None  # seed and standard deviation, if shards draw the first values
    max_rows: int = 0  # if not zero, a growing table evicts, and `max_bytes` is no limit
    evict: str = "lru"
    admit_after: int = 1

    @property
    def is_bounded(self) -> bool:
        return self.max_rows > 0 or self.admit_after > 1

    @classmethod
    def of(cls, key: Key, shape: tuple[int, ...], dtype: str) -> "KeySpec":
        return cls(key, shape, dtype, math.prod(shape) >= SPLIT_ELEMENTS)

    @classmethod
    def parse(cls, fields: Any) -> "KeySpec":
        key, shape, dtype, split, max_bytes, normal, max_rows, evict, admit_after = fields
        sizes = (*shape, max_bytes, max_rows, admit_after)
        sizes_are_valid = all(isinstance(size, int) and size >= 0 for size in sizes)
        if not (isinstance(key, int | str) and sizes_are_valid and dtype in STORED_DTYPES):
            raise ProtocolError(f"{fields!r} describes no key")
        if (max_bytes and not normal) or (normal and (len(shape), dtype) != (2, "float32")):
            raise ProtocolError(f"{fields!r} describes no table")
        if evict not in EVICTIONS or ((max_rows or admit_after != 1) and not (max_bytes and split)):
            raise ProtocolError(f"{fields!r} describes no bounded table")
        normal = (int(normal[0]), float(normal[1])) if normal else None
        return cls(key, tuple(shape), dtype, bool(split), max_bytes, normal, max_rows, evict, admit_after)

    def describe(self) -> str:
        if self.max_bytes:
            limit = f"{self.max_rows} rows, by {self.evict}" if self.max_rows else f"{self.max_bytes} bytes"
            text = f"a growing table of width {self.shape[1]} and at most {limit}"
            text += f", with admit_after={self.admit_after}" * (self.admit_after > 1)
        else:
            text = f"{self.dtype} of shape {self.shape}"
        return f"{text}, drawn with std {self.normal[1]:g}" if self.normal else text


class Selection(NamedTuple):
    """Some rows of a contiguous matrix, as a request's input or output. It spares a copy."""

    matrix: np.ndarray
    rows: np.ndarray

    @property
    def nbytes(self) -> int:
        return int(len(self.rows) * self.matrix.shape[1] * self.matrix.itemsize)

    def gather(self, raw: np.ndarray | None = None) -> np.ndarray:
        out = self._shaped(np.empty(self.nbytes, np.uint8) if raw is None else raw)
        copies.gather(self.matrix, self.rows, out)
        return out

    def scatter(self, raw: np.ndarray) -> None:
        copies.scatter(self.matrix, self.rows, self._shaped(raw))

    def _shaped(self, raw: np.ndarray) -> np.ndarray:
        return raw.view(self.matrix.dtype).reshape(len(self.rows), self.matrix.shape[1])


Payload = np.ndarray | Selection
Payloads = Sequence[Payload]


class KeyPlacement:
    """Sees a key as a matrix, and divides its rows into parts: part `p` lives on shard `shards[p]`.

    A 2-D key keeps its rows, and they are dealt out so that skewed ids load all shards alike. Any other key
    is one column, cut into ranges. A row's position within its part is its slot.
    """

    def __init__(self, spec: KeySpec, shard_count: int) -> None:
        self.spec = spec
        self.dtype = np.dtype(STORED_DTYPES[spec.dtype])
        self.rows, self.width = spec.shape if len(spec.shape) == 2 else (math.prod(spec.shape), 1)
        self.home = zlib.crc32(repr(spec.key).encode()) % shard_count
        self.shards = list(range(shard_count)) if spec.split else [self.home]
        self.parts = len(self.shards)
        self.is_dealt = self.parts > 1 and len(spec.shape) == 2
        is_plain = self.parts == 1 and not spec.max_bytes and STORED_DTYPES[spec.dtype] == spec.dtype
        self.is_small = is_plain and 0 < self.rows * self.width * self.dtype.itemsize <= _SMALL_BYTES
        self._all_ids: dict[int, np.ndarray] = {}

    def start(self, part: int) -> int:
        """The first row of a part, unless the rows are dealt out."""
        return self.rows * part // self.parts

    def count(self, part: int) -> int:
        if not self.is_dealt:
            return self.start(part + 1) - self.start(part)
        blocks = self.rows // self.parts
        return blocks + int(self.ids(part, blocks, 1)[0] < self.rows)

    def ids(self, part: int, first_slot: int, count: int) -> np.ndarray:
        return self.ids_at(part, np.arange(first_slot, first_slot + count))

    def ids_at(self, part: int, slots: np.ndarray) -> np.ndarray:
        return row_kernels.owned_ids(part, self.parts, slots) if self.is_dealt else slots + self.start(part)

    def positions(self, ids: np.ndarray) -> list[np.ndarray]:
        """For each part, where its rows are in `ids`."""
        if self.is_dealt:
            owners = row_kernels.owners(ids, self.parts)
        else:
            owners = np.searchsorted([self.start(part) for part in range(1, self.parts)], ids, side="right")
        return [np.flatnonzero(owners == part) for part in range(self.parts)]

    def slots(self, part: int, ids: np.ndarray) -> np.ndarray:
        if not self.is_dealt:
            return ids - self.start(part)
        row_kernels.find_blocks(ids, self.parts, blocks := np.empty(len(ids), np.int64))
        return blocks

    def select(self, array: np.ndarray, part: int) -> Payload:
        """A part of a whole, contiguous value, without a copy."""
        if self.parts == 1:
            return array
        matrix = array.reshape(self.rows, self.width)
        if not self.is_dealt:
            return matrix[self.start(part) : self.start(part + 1)]
        if part not in self._all_ids:
            self._all_ids[part] = self.ids(part, 0, self.count(part))
        return Selection(matrix, self._all_ids[part])

    def require_ids(self, ids: np.ndarray) -> None:
        """Raises for the first id that is no row of this key."""
        if not self.spec.max_bytes and not row_kernels.all_below(ids, self.rows):
            stray = ids[(ids < 0) | (ids >= self.rows)][0]
            raise UsageError(f"id {stray} is out of range for key {self.spec.key!r} of {self.rows} rows")
