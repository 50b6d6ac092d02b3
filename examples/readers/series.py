"""Multivariate time series: a line for each time step, and a column for each series."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from .decimals import Numbers
from .files import DataError
from .table import Block, count_values, read_blocks

# The middle is a month, a day or a month's name, so that neither 6.1e-01 nor 1.234.567 passes for a date.
_DATE = r"^\d{1,4}[-./ ](\d{1,2}|[A-Za-z]\w{2,8})[-./ ]\d{1,4}([Tt ].*)?$"
_WHOLE = r"^\d+$"
_log = logging.getLogger(__name__)


def read(path: Path) -> np.ndarray:
    """Steps by series, in the file's order. A gap is an error, since any filling would change the task."""
    parts, ignored, decimals = [], None, Numbers()
    for block in map(Block.without_empty_rows, read_blocks(path, (), _is_row)):
        if not len(block.lines):
            continue
        ignored = _other_columns(block) if ignored is None else ignored
        for column, pattern in ignored.items():  # so that a row of totals cannot pass for a step
            cells = block.select([column])
            cells.require(cells.matches(pattern), "like those above it")
        cells = block.select([column for column in range(len(block.columns)) if column not in ignored])
        values = decimals.read(cells)
        cells.require(~np.isnan(values), "a number (fill gaps first)")
        parts.append(values)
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
    found, is_empty = {}, block.is_empty().all(axis=0)
    for index, top in enumerate(block.matrix(block.text[: 100 * len(block.columns)]).T.tolist()):
        if re.match(_DATE, top[0]):
            found[index] = _DATE
        elif index == 0 and len(block.columns) > 1 and _counts_steps(top):
            found[index] = _WHOLE
        elif is_empty[index]:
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
