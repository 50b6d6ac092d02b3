"""Finds and opens data files, compressed or not."""

import bz2
import contextlib
import gzip
import io
import lzma
import math
import zlib
from collections.abc import Iterator
from pathlib import Path

import charset_normalizer

_OPENERS = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
# The first that fits is taken. The wide ones need their byte order mark, and the last takes any bytes.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "cp850"]
_SAMPLE_BYTES = 1 << 16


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


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line, without its ending, and its number. A file may be larger than memory."""
    with open_bytes(path) as stream:
        sample = bytearray(stream.read(_SAMPLE_BYTES))
        while sample[-1:] >= b"\x80" and (more := stream.read(4)):  # so as not to end within a character
            sample += more
        matches = charset_normalizer.from_bytes(
            sample, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
        )
        match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
        if match is None or "\0" in str(match).partition("\n")[0]:
            raise DataError(f"{path} is not text; unpack an archive first, or save it as plain text in UTF-8")
        stream.seek(0)
        for number, line in enumerate(io.TextIOWrapper(stream, match.encoding, errors="replace"), 1):
            yield number, line.lstrip("\ufeff").rstrip("\n\x1a")  # any part of a joined file may have these
