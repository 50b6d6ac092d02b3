"""The forms of a value that a worker sends, and each shard's share of it."""

import itertools
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import NamedTuple

import numpy as np

from gradwire.kv import protocol
from gradwire.kv.kernels import rows as row_kernels
from gradwire.kv.kernels import two_bit
from gradwire.kv.placement import KeyPlacement, Payload, Payloads, Selection


class Rows(NamedTuple):
    """A row-sparse value with distinct ids."""

    ids: np.ndarray
    rows: np.ndarray


class Codes(NamedTuple):
    """A compressed value, one code to a byte until it is sent."""

    codes: np.ndarray
    threshold: float


class Absent(Enum):
    STAGED = protocol.STAGED  # the shard has the value already
    NOTHING = protocol.NOTHING  # this worker adds nothing to the round


Value = np.ndarray | Rows | Codes | Absent


def divide(placement: KeyPlacement, value: Value) -> tuple[int, Sequence[Payloads]]:
    """The value's form on the wire, and the inputs for each part."""
    if isinstance(value, np.ndarray):
        return protocol.DENSE, [(placement.select(value, part),) for part in range(placement.parts)]
    if isinstance(value, Rows):
        return protocol.ROWS, list(divide_rows(placement, value))
    if isinstance(value, Codes):
        return protocol.PACKED, [(_pack(placement, value, part),) for part in range(placement.parts)]
    return value.value, [()] * placement.parts


def first_values(
    placement: KeyPlacement, part: int, value: np.ndarray | None
) -> Iterator[tuple[int, Payload]]:
    """A part of an initial value, in pieces that fit a frame, each with its first slot."""
    if value is None or not value.size or not placement.count(part):
        yield 0, np.empty(0, np.uint8)
        return
    share = placement.select(value.reshape(placement.rows, placement.width), part)
    step = max(protocol.BATCH_BYTES // (placement.width * value.itemsize), 1)
    for first in range(0, placement.count(part), step):
        rows = slice(first, first + step)
        chunk = share._replace(rows=share.rows[rows]) if isinstance(share, Selection) else share[rows]
        yield first, chunk


def divide_rows(placement: KeyPlacement, value: Rows) -> Iterator[tuple[np.ndarray, Payload]]:
    if placement.parts == 1:
        yield value
    elif placement.is_dealt:
        starts = np.zeros(placement.parts + 2, np.int64)
        positions, ids = np.empty(len(value.ids), np.int64), np.empty(len(value.ids), np.int64)
        row_kernels.deal(value.ids, starts, positions, ids)
        for start, stop in itertools.pairwise(starts.tolist()[:-1]):
            yield ids[start:stop], Selection(value.rows, positions[start:stop])
    else:
        for positions in placement.positions(value.ids):
            yield value.ids[positions], Selection(value.rows, positions)


def _pack(placement: KeyPlacement, value: Codes, part: int) -> np.ndarray:
    share = placement.select(value.codes, part)
    return two_bit.pack((share.gather() if isinstance(share, Selection) else share).reshape(-1))
