"""Streams delimited text as blocks of string columns that remember their line numbers.

A file may be compressed, have a BOM, any line ending, any common separator, quotes, a header or none, title
lines, comments and blank lines. Every other line becomes a row or an error.
"""

import csv
import itertools
import logging
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from .files import DataError, open_text

BLOCK_CHARACTERS = 16 << 20
# How much each mark counts as evidence: a comma may be a decimal mark, and a space padding.
_SEPARATORS = {"\t": 3, ";": 3, "|": 3, ",": 1, " ": 0.001}
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "\\n")
_BLANK = " \t\n\x1a\xa0\ufeff"
_VALUE = re.compile(r"([\w.]+:)?[-+]?[0-9a-fA-F.,]*[0-9][0-9a-fA-F.,]*([-+]\d+)?")
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?])")  # but not a spreadsheet's error, such as #DIV/0!
_log = logging.getLogger(__name__)


@dataclass
class Block:
    path: Path
    header: list[str] | None  # in lower case, with hyphens between words
    columns: list[pa.StringArray]  # trimmed
    lines: np.ndarray

    def __len__(self) -> int:
        return len(self.lines)

    def cells(self, columns: Sequence[int]) -> "Cells":
        return Cells(self, columns, pa.concat_arrays([self.columns[column] for column in columns]))

    def without_empty_rows(self) -> "Block":
        """Spreadsheets write a blank row as a line of separators."""
        filled = sum(pc.binary_length(column).to_numpy() for column in self.columns) > 0
        if filled.all():
            return self
        return Block(self.path, self.header, [c.filter(filled) for c in self.columns], self.lines[filled])


@dataclass
class Cells:
    """Some columns of a block, one after another, so that each conversion runs once for all of them."""

    block: Block
    columns: Sequence[int]
    text: pa.StringArray

    def require(self, valid: np.ndarray, wanted: str) -> None:
        if not valid.all():
            row, position = np.argwhere(~self.matrix(valid))[0]
            column = self.columns[position]
            name = f" ({self.block.header[column]})" if self.block.header else ""
            found = self.block.columns[column][row].as_py()
            raise DataError(
                f"{self.block.path}, line {self.block.lines[row]}: "
                f"field {column + 1}{name} should be {wanted}, but is {found!r:.60}"
            )

    def matrix(self, values: np.ndarray) -> np.ndarray:
        """One value for each cell, as rows by columns."""
        return values.reshape(len(self.columns), len(self.block)).T

    def is_missing(self) -> np.ndarray:
        return as_numpy(pc.is_in(pc.ascii_lower(self.text), pa.array(_MISSING)))

    def numbers(self) -> np.ndarray:
        """As float64, with NaN for a missing value."""
        missing = self.is_missing()
        text = pc.if_else(missing, None, self.text)
        try:
            values = as_numpy(text.cast(pa.float64()))
        except pa.ArrowInvalid:
            # A comma before exactly three digits could also group thousands, so it stays an error.
            text = pc.replace_substring_regex(text, r"^([-+]?\d+),(\d{1,2}|\d{4,})$", r"\1.\2")
            is_number = pc.match_substring_regex(text, r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$")
            values = as_numpy(pc.if_else(is_number, text, None).cast(pa.float64()))
        self.require(missing | np.isfinite(values), "a plain number")
        return values


def as_numpy(array: pa.Array) -> np.ndarray:
    return array.to_numpy(zero_copy_only=False)


def count_values(fields: Sequence[str]) -> int:
    """How many are numbers, or stand for missing ones."""
    return sum(field in _MISSING or bool(_VALUE.fullmatch(field)) for field in fields)


def _mostly_values(fields: Sequence[str]) -> bool:
    return 2 * count_values(fields) > len(fields)


def read_blocks(
    path: Path, names: Collection[str], is_row: Callable[[Sequence[str]], bool] = _mostly_values
) -> Iterator[Block]:
    """The table in one file. A line is its header if most fields are among `names`, spelt as in a `Block`.

    Lines above the first whose filled fields satisfy `is_row` are titles, and each is logged.
    """
    chunks = _numbered_lines(path)
    for lines, numbers in chunks:
        for position, line in enumerate(lines):
            separator = max(_SEPARATORS, key=lambda mark: _SEPARATORS[mark] * line.count(mark))
            fields = [field.strip(_BLANK).lower() for field in _split(line, separator)]
            if not (filled := [field for field in fields if field]):
                continue
            header = [re.sub(r"[\s_.]+", "-", field) for field in fields]
            if len(filled) > 1 and 2 * sum(name in names for name in header) > len(filled):
                table = _Table(path, separator, header, line)
            elif is_row(filled):
                table = _Table(path, separator, None, None)
            else:
                _log.warning("%s, line %d: skipping the title %.60r", path, numbers[position], line.strip())
                continue
            for chunk in itertools.chain([(lines[position:], numbers[position:])], chunks):
                if block := table.parse(*chunk):
                    yield block
            return


def _split(line: str, separator: str) -> list[str]:
    if separator == " ":
        return line.split()
    try:
        return next(csv.reader([line], delimiter=separator))
    except csv.Error:
        return [line]


def _numbered_lines(path: Path) -> Iterator[tuple[list[str], list[int]]]:
    """Leaves out comments and lines of spaces. A line of tabs may be a row of missing values, and stays."""
    count = 0
    with open_text(path) as file:
        while lines := file.readlines(BLOCK_CHARACTERS):
            if "\0" in lines[0]:
                raise DataError(f"{path} is not text; unpack an archive first, or convert it to CSV")
            kept = [
                i
                for i, line in enumerate(lines)
                if not _COMMENT.match(line) and (line.strip(_BLANK) or "\t" in line)
            ]
            yield [lines[i] for i in kept], [count + 1 + i for i in kept]
            count += len(lines)


@dataclass
class _Table:
    path: Path
    separator: str
    header: list[str] | None
    header_line: str | None  # repeated where parts were concatenated
    width: int = 0

    def parse(self, lines: list[str], numbers: list[int]) -> Block | None:
        lines = [line.lstrip("\ufeff").rstrip("\n\x1a") for line in lines]
        if self.separator == " ":
            lines = [" ".join(line.split()) for line in lines]
        if lines and not self.width:
            self.width = len(_split(lines[0], self.separator))
            self.header_line = self.header_line and lines[0]
        blank = _BLANK + self.separator
        kept = [
            i
            for i, line in enumerate(lines)
            if line != self.header_line
            and (line.strip(blank) or line.count(self.separator) == self.width - 1)
        ]
        if not kept:
            return None
        lines, numbers = [lines[i] for i in kept], [numbers[i] for i in kept]
        data = "\n".join(lines).encode()
        names = [str(column) for column in range(self.width)]
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
                pyarrow.csv.ParseOptions(delimiter=self.separator),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )
        except pa.ArrowInvalid:
            table = None
        if table is None or len(table) != len(lines):
            raise self._first_fault(lines, numbers)
        columns = [pc.utf8_trim(column.combine_chunks(), _BLANK) for column in table.columns]
        return Block(self.path, self.header, columns, np.array(numbers))

    def _first_fault(self, lines: list[str], numbers: list[int]) -> DataError:
        for line, number in zip(lines, numbers, strict=True):
            if line.count('"') % 2:
                return DataError(f"{self.path}, line {number}: a quote is not closed")
            if (count := len(_split(line, self.separator))) != self.width:
                return DataError(
                    f"{self.path}, line {number}: {count} fields, where the table began with {self.width}"
                )
        return DataError(f"{self.path}, lines {numbers[0]} to {numbers[-1]}: these are no rows of one table")
