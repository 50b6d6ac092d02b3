"""Tables of text. Each line is a row, a header, a title, a comment or blank, or else an error names it."""

import csv
import logging
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .files import DataError, read_lines

BLOCK_CELLS = 1 << 18
# How much each mark counts: a comma may be a decimal mark, and a space padding. csv.Sniffer confuses those.
_SEPARATORS = {"\t": 3, ";": 3, "|": 3, ",": 1, " ": 0.001}
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "\\n")
_BLANK = " \t\x1a\xa0\ufeff"
_VALUE = re.compile(r"([\w.]+:)?[-+]?[0-9a-fA-F.,]*[0-9][0-9a-fA-F.,]*([-+]\d+)?")
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?])")  # but not a spreadsheet's error, such as #DIV/0!
_log = logging.getLogger(__name__)


@dataclass
class Block:
    """Some rows and columns of one file. Its methods give a value for each cell, as rows by columns."""

    path: Path
    header: list[str] | None  # in lower case, with hyphens between words
    lines: np.ndarray  # each row's line in the file
    columns: np.ndarray  # each column's place in the file
    text: pa.StringArray  # trimmed, row after row

    def select(self, columns: Sequence[int] | slice, rows: np.ndarray | slice = slice(None)) -> "Block":
        cells = np.arange(len(self.text)).reshape(-1, len(self.columns))[rows][:, columns].ravel()
        return replace(
            self, lines=self.lines[rows], columns=self.columns[columns], text=self.text.take(cells)
        )

    def without_empty_rows(self) -> "Block":
        """Spreadsheets write a blank row as a line of separators."""
        filled = ~self.is_empty().all(axis=1)
        return self if filled.all() else self.select(slice(None), filled)

    def matrix(self, values: pa.Array | np.ndarray) -> np.ndarray:
        return np.asarray(values).reshape(-1, len(self.columns))

    def matches(self, pattern: str) -> np.ndarray:
        return self.matrix(pc.match_substring_regex(self.text, pattern))

    def is_empty(self) -> np.ndarray:
        return self.matrix(pc.equal(self.text, ""))

    def is_missing(self) -> np.ndarray:
        return self.matrix(pc.is_in(pc.ascii_lower(self.text), pa.array(_MISSING)))

    def fault(self, valid: np.ndarray, wanted: str) -> DataError | None:
        """Names the first cell that is not valid."""
        if valid.all():
            return None
        row, position = np.argwhere(~valid)[0]
        column, found = self.columns[position], self.text[row * len(self.columns) + position].as_py()
        field = f"field {column + 1}" + (f" ({self.header[column]})" if self.header else "")
        return DataError(
            f"{self.path}, line {self.lines[row]}: {field} should be {wanted}, but is {found!r:.60}"
        )

    def require(self, valid: np.ndarray, wanted: str) -> None:
        if fault := self.fault(valid, wanted):
            raise fault


def count_values(fields: Sequence[str]) -> int:
    """How many are numbers, or stand for missing ones."""
    return sum(field in _MISSING or bool(_VALUE.fullmatch(field)) for field in fields)


def read_blocks(
    path: Path, names: Collection[str], is_row: Callable[[Sequence[str]], bool]
) -> Iterator[Block]:
    """The table in one file. A line is its header if most fields are among `names`, spelt as in a `Block`.

    Lines above the first whose filled fields satisfy `is_row` are titles, and each is logged.
    """

    def take_block() -> Block:
        text = pc.utf8_trim(pa.array(cells, pa.string()), _BLANK)
        block = Block(path, header, np.array(lines), np.arange(width), text)
        lines.clear()
        cells.clear()
        return block

    header, header_line, width, lines, cells = None, None, 0, [], []
    for number, line in read_lines(path):
        # Header lines recur where parts were concatenated. A line of tabs may be a row of missing values.
        if line == header_line or _COMMENT.match(line) or not (line.strip(_BLANK) or "\t" in line):
            continue
        if not width:
            separator = max(_SEPARATORS, key=lambda mark: _SEPARATORS[mark] * line.count(mark))
        try:
            [fields] = csv.reader([" ".join(line.split()) if separator == " " else line], delimiter=separator)
        except csv.Error as error:
            raise DataError(f"{path}, line {number}: {error}") from None
        if len(fields) != width and not line.strip(_BLANK + separator):
            continue
        if not width:
            words = [field.strip(_BLANK).lower() for field in fields]
            filled, spelt = list(filter(None, words)), [re.sub(r"[\s_.]+", "-", word) for word in words]
            if len(filled) > 1 and 2 * sum(name in names for name in spelt) > len(filled):
                header, header_line, width = spelt, line, len(fields)
                continue
            if not (filled and is_row(filled)):
                _log.warning("%s, line %d: skipping the title %.60r", path, number, line.strip())
                continue
            width = len(fields)
        if len(fields) != width:
            cause = f"{len(fields)} fields, where the table began with {width}"
            raise DataError(
                f"{path}, line {number}: " + ("a quote is not closed" if line.count('"') % 2 else cause)
            )
        lines.append(number)
        cells += fields
        if len(cells) >= BLOCK_CELLS:
            yield take_block()
    if lines:
        yield take_block()
