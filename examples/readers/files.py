"""Finds and opens data files, compressed or not."""

import bz2
import contextlib
import gzip
import io
import lzma
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

_OPENERS = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}


class DataError(ValueError):
    """Names the file, the line and the cause."""


def files_in(path: Path) -> list[Path]:
    """A file, or the parts in a folder, without hidden files and markers such as `_SUCCESS`."""
    if not path.is_dir():
        return [path]
    return sorted(
        part
        for part in path.rglob("*")
        if part.is_file()
        and not any(name.lower().startswith((".", "_", "readme")) for name in part.relative_to(path).parts)
    )


def find(folder: Path, pattern: str, remedy: str) -> list[Path]:
    """The matches nearest to the top of `folder`, since archives unpack into folders of their own."""
    for depth in range(4):
        if matches := sorted(folder.glob("*/" * depth + pattern)):
            if len(places := sorted({str(match.parent) for match in matches})) > 1:
                raise DataError(f"{folder} has {pattern} in {' and '.join(places)}; name one of those")
            return matches
    raise DataError(f"{folder} has no {pattern}; {remedy}")


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    try:
        with path.open("rb") as file:
            start = file.read(8)
        opener = next((opener for magic, opener in _OPENERS.items() if start.startswith(magic)), open)
        with opener(path, "rb") as stream:
            yield stream
    except (OSError, EOFError, UnicodeError, lzma.LZMAError, zlib.error) as error:
        raise DataError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    with open_bytes(path) as stream:
        is_wide = stream.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff")
        # These data sets are ASCII but for titles, so a legacy encoding does no harm.
        yield io.TextIOWrapper(stream, "utf-16" if is_wide else "utf-8-sig", errors="replace")
