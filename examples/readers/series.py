"""Multivariate time series: a line for each time step, and a column for each series."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from .delimited import Block, as_numpy, count_values, read_blocks
from .files import DataError

_DATE, _WHOLE = r"^\d{1,4}[-./ ]\w{1,9}[-./ ]\d{1,4}([Tt ].*)?$", r"^\d+$"
_log = logging.getLogger(__name__)


def read(path: Path) -> np.ndarray:
    """Steps by series, in the file's order. A gap is an error, since any filling would change the task."""
    parts, ignored = [], None
    for block in map(Block.without_empty_rows, read_blocks(path, (), _is_row)):
        if not len(block):
            continue
        ignored = _other_columns(block) if ignored is None else ignored
        for column, pattern in ignored.items():  # so that a row of totals cannot pass for a step
            cells = block.cells([column])
            cells.require(as_numpy(pc.match_substring_regex(cells.text, pattern)), "like those above it")
        cells = block.cells([column for column in range(len(block.columns)) if column not in ignored])
        values = cells.numbers()
        cells.require(~np.isnan(values), "a number (fill gaps first)")
        parts.append(cells.matrix(values))
    if not parts:
        raise DataError(f"{path} holds no rows")
    return np.concatenate(parts)


def _is_row(fields: Sequence[str]) -> bool:
    if len(fields) > 2 and list(fields) == [str(n) for n in range(len(fields))]:
        return False  # the header that pandas writes for unnamed columns
    values = [field for field in fields if not re.match(_DATE, field)]
    return 2 * count_values(values) >= len(values) > 0


def _other_columns(block: Block) -> dict[int, str]:
    """The columns that hold no series, each with the pattern of its cells."""
    found = {}
    for index, column in enumerate(block.columns):
        top = column[:100].to_pylist()
        if re.match(_DATE, top[0]):
            found[index] = _DATE
        elif index == 0 and len(block.columns) > 1 and _counts_steps(top):
            found[index] = _WHOLE
        elif column.unique().to_pylist() == [""]:
            found[index] = "^$"
        if index in found:
            _log.warning(
                "%s: column %d is empty or tells the time, so it is no series", block.path, index + 1
            )
    if len(found) == len(block.columns):
        raise DataError(f"{block.path}, line {block.lines[0]}: there is no series")
    return found


def _counts_steps(cells: list[str]) -> bool:
    """Row numbers, or a spreadsheet's day numbers, which may skip a long weekend."""
    numbers = [int(cell) for cell in cells if re.match(_WHOLE, cell)]
    return len(numbers) >= max(len(cells) - 1, 3) and set(np.diff(numbers)) <= {1, 2, 3, 4}
