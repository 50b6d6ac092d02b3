"""What a commit changed in one shard, and its form on the wire."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from gradwire.errors import ProtocolError
from gradwire.kv.placement import Key, KeySpec
from gradwire.kv.table import contents
from gradwire.kv.table.table import Table
from gradwire.wire import Connection, Limits

# A whole shard is one frame, and only a process of this job can send one.
LIMITS = Limits(header_bytes=1 << 30, payload_count=1 << 24, payload_bytes=1 << 60)

# The last asynchronous push that a shard has applied, by key and sender.
Applied = dict[tuple[Key, int], int]


class Place(NamedTuple):
    """Which shard of a store, of how many."""

    shard: int
    shards: int


class Outline(NamedTuple):
    """A delta but for its arrays. It names every key of the shard, changed or not."""

    specs: list[KeySpec]
    entries: list[contents.Entry]
    applied: list[tuple[Key, int, int]]
    arrays: list[tuple[str, str, tuple[int, ...]]]  # name, dtype and shape

    @classmethod
    def parse(cls, fields: Any) -> "Outline":
        specs, *rest = fields
        return cls([KeySpec.parse(spec) for spec in specs], *rest)

    def last_applied(self) -> Applied:
        return {(key, sender): number for key, sender, number in self.applied}

    def receive_arrays(
        self, connection: Connection, sizes: tuple[int, ...]
    ) -> Iterator[tuple[str, np.ndarray]]:
        """One at a time, from the frame whose header held this outline."""
        if list(sizes) != [math.prod(shape) * np.dtype(dtype).itemsize for _, dtype, shape in self.arrays]:
            raise ProtocolError(f"{connection.peer} sent rows of other sizes than it announced")
        for name, dtype, shape in self.arrays:
            array = np.empty(shape, dtype)
            connection.receive_into(array)
            yield name, array


class Delta(NamedTuple):
    outline: Outline
    arrays: dict[str, np.ndarray]

    @classmethod
    def of(cls, tables: Mapping[Key, Table], applied: Applied, since: Mapping[Key, int]) -> "Delta":
        """A key with no mark in `since` goes whole, as views: it must not change until the delta is sent."""
        entries, arrays = contents.export(tables, since=since)
        outline = Outline(
            [table.placement.spec for table in tables.values()],
            entries,
            [(key, sender, number) for (key, sender), number in applied.items()],
            [(name, array.dtype.str, array.shape) for name, array in arrays.items()],
        )
        return cls(outline, arrays)
