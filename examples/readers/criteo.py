"""Criteo's click logs in their raw, DeepCTR, Kaggle and PaddleRec forms, and synthetic rows like them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from .decimals import Numbers
from .files import DataError, files_in
from .table import Block, count_values, read_blocks

DENSE_FIELDS = 13
CATEGORY_FIELDS = 26
TABLE_ROWS = 1_000_001

_FEATURES = [f"i{n + 1}" for n in range(DENSE_FIELDS)] + [f"c{n + 1}" for n in range(CATEGORY_FIELDS)]
_PADDLE_SLOTS = ["click", *["dense_feature"] * DENSE_FIELDS, *(str(n + 1) for n in range(CATEGORY_FIELDS))]
_MISSING_CATEGORY = 1 << 32


class Rows(NamedTuple):
    labels: np.ndarray | None  # float32; Criteo's test file has none
    dense: np.ndarray  # float32, on a log scale; missing is 0
    ids: np.ndarray  # int64; each field has its own

    def take(self, index: np.ndarray | slice) -> "Rows":
        return Rows(None if self.labels is None else self.labels[index], self.dense[index], self.ids[index])


def read(path: Path) -> Iterator[Rows]:
    """All rows of a file, or of a folder of parts, in order and a block at a time."""
    count = 0
    for part in files_in(path):
        decimals = Numbers()
        for block in read_blocks(part, {"id", "label", *_FEATURES}, _is_row):
            rows = (_paddle_rows if block.text[0].as_py().startswith("click:") else _rows)(block, decimals)
            count += len(rows.ids)
            yield rows
    if not count:
        raise DataError(f"{path} holds no rows")


def _is_row(fields: Sequence[str]) -> bool:
    return 2 * count_values(fields) > len(fields)


def _rows(block: Block, decimals: Numbers) -> Rows:
    label, features = _named_columns(block, block.header) if block.header else _unnamed_columns(block)
    if label is not None:
        block = block.without_empty_rows()
    counts = block.select(features[:DENSE_FIELDS])
    values = np.nan_to_num(decimals.read(counts))
    counts.require(values == np.round(values), "a whole number")
    categories = block.select(features[DENSE_FIELDS:])
    labels = None if label is None else _labels(block.select([label]), decimals)
    return Rows(labels, _scaled(values), np.ascontiguousarray(_hexadecimal(categories), np.int64))


def _named_columns(block: Block, header: list[str]) -> tuple[int | None, Sequence[int]]:
    for name in _FEATURES:
        if header.count(name) != 1:
            raise DataError(
                f"{block.path}: the header has {header.count(name)} columns {name.upper()}, not one"
            )
    return header.index("label") if "label" in header else None, [header.index(name) for name in _FEATURES]


def _unnamed_columns(block: Block) -> tuple[int | None, Sequence[int]]:
    width, count = len(block.columns), len(_FEATURES)
    if width == count + 2 and not block.select([0]).matches("^[01]?$").all():
        return 1, range(2, width)  # Kaggle's form, whose later parts lack the header
    if width < count or not block.is_empty()[:, count + 1 :].all():
        raise DataError(
            f"{block.path}, line {block.lines[0]}: {width} fields, where Criteo's rows have "
            f"a label, {DENSE_FIELDS} integers and {CATEGORY_FIELDS} categories"
        )
    return (None, range(count)) if width == count else (0, range(1, count + 1))


def _paddle_rows(block: Block, decimals: Numbers) -> Rows:
    """This form is scaled and mapped to ids already."""
    if len(block.columns) != len(_PADDLE_SLOTS):
        raise DataError(
            f"{block.path}, line {block.lines[0]}: {len(block.columns)} slots, not {len(_PADDLE_SLOTS)}"
        )
    for position, slot in enumerate(_PADDLE_SLOTS):
        cells = block.select([position])
        cells.require(cells.matches(f"^{slot}:"), f"{slot}:VALUE")
    block = replace(block, text=pc.list_element(pc.split_pattern(block.text, ":", max_splits=1), 1))
    dense, ids = block.select(slice(1, 1 + DENSE_FIELDS)), block.select(slice(1 + DENSE_FIELDS, None))
    values = decimals.read(ids)
    ids.require(
        (values >= 0) & (values < TABLE_ROWS) & (values == np.round(values)), f"an id below {TABLE_ROWS}"
    )
    scaled = np.nan_to_num(decimals.read(dense)).astype(np.float32)
    return Rows(_labels(block.select([0]), decimals), scaled, values.astype(np.int64))


def _labels(cells: Block, decimals: Numbers) -> np.ndarray:
    values = decimals.read(cells)
    cells.require((values == 0) | (values == 1), "a label of 0 or 1")
    return values[:, 0].astype(np.float32)


def _hexadecimal(cells: Block) -> np.ndarray:
    """By value, so that case and lost leading zeros make no difference."""
    missing = cells.is_missing()
    is_short = cells.matrix(pc.binary_length(cells.text)) <= 8
    padded = pc.ascii_lpad(pc.if_else((is_short & ~missing).ravel(), cells.text, ""), 8, "0")
    characters = np.frombuffer(padded.buffers()[2] or b"", np.uint8, 8 * len(padded))
    digit_values = np.full(256, 16, np.uint8)
    digit_values[list(b"0123456789abcdefABCDEF")] = [*range(16), *range(10, 16)]
    digits = digit_values[characters]
    cells.require(
        is_short & cells.matrix((digits & 16).view(np.uint64) == 0), "up to eight hexadecimal digits"
    )
    values = cells.matrix((digits[::2] << 4 | digits[1::2]).view(">u4"))
    return np.where(missing, np.int64(_MISSING_CATEGORY), values)


def _scaled(counts: np.ndarray) -> np.ndarray:
    return (np.sign(counts) * np.log1p(np.abs(counts))).astype(np.float32, order="C")


def _hashed(categories: np.ndarray) -> np.ndarray:
    """A value means something else in each field, so the field is hashed with it."""
    mixed = categories.astype(np.uint64) + (np.arange(CATEGORY_FIELDS, dtype=np.uint64) << np.uint64(33))
    for _ in range(2):
        mixed *= np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(32)
    return (mixed % np.uint64(TABLE_ROWS)).astype(np.int64, order="C")


def synthetic(count: int, seed: int) -> Rows:
    """Skewed categories and about a quarter of clicks, from one hidden logistic model for every seed."""
    model, draws = np.random.default_rng(0), np.random.default_rng([1, seed])
    effects, slopes = model.normal(0, 0.35, TABLE_ROWS), model.normal(0, 0.15, DENSE_FIELDS)
    sizes = np.geomspace(4, 1e6, CATEGORY_FIELDS).astype(np.int64)
    ids = draws.zipf(1.2, (count, CATEGORY_FIELDS)) % sizes
    dense = _scaled(np.floor(draws.lognormal(1, 1.5, (count, DENSE_FIELDS))))
    logits = effects[_hashed(ids)].sum(1) + dense @ slopes
    clicks = logits - logits.mean() - 1.6 > draws.logistic(size=count)
    return Rows(clicks.astype(np.float32), dense, ids)
