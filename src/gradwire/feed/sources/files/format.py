"""What a file format has to provide."""

import io
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gradwire.feed.sources.files.cache import Beat, BlockWriter
from gradwire.feed.sources.files.listing import File
from gradwire.storage.ranges import read_range

# A window mixes this many blocks. Saved cursors point into an order that depends on it.
BLOCKS_PER_WINDOW = 512

Record = dict[str, Any]
Decode = Callable[[bytes], Record]
# Gives the writer of a file's block, from its number and whether its records stay in the file.
NewBlock = Callable[[int, bool], BlockWriter]


class Block(NamedTuple):
    """Consecutive records of a file, at least one, that are fetched together."""

    start: int  # in the format's own unit
    stop: int
    records: int
    nbytes: int  # in the cache, or an estimate
    place: int  # of its first record


class FileIndex(NamedTuple):
    """All that is known of a file without reading it again. The cache keeps it as JSON."""

    blocks: list[Block]
    digest: str  # of its content
    details: Any  # the format's own


class Format(ABC):
    """Any thread may call its methods. Bad content raises `DamagedError`, naming the file and the place."""

    name: str
    suffix: re.Pattern[str]
    place_unit: str
    selection: object = None  # whatever changes the cached records, but not the index

    @abstractmethod
    def index(self, file: File, window_bytes: int, new_block: NewBlock, beat: Beat) -> FileIndex:
        """A format that has to read the records for this writes their blocks on the way."""

    @abstractmethod
    def fill(self, file: File, index: FileIndex, block: Block, writer: BlockWriter, beat: Beat) -> None: ...

    @abstractmethod
    def decoders(self, files: Sequence[File], indexes: Sequence[FileIndex]) -> list[Decode]:
        """One for each file. Raises `UsageError` if they do not go together."""

    def stays_in_place(self, file: File, index: FileIndex) -> bool:
        return False

    def selected(self, file: File) -> File:
        """The file, with only those of its partition's columns that are wanted."""
        return file


class RangeFile(io.RawIOBase):
    """A file, as far as `stop`, that fetches just what is read from it."""

    def __init__(self, file: File, beat: Beat, start: int = 0, stop: int | None = None) -> None:
        self._file, self._beat = file, beat
        self._position, self._stop = start, file.entry.size if stop is None else stop
        self._held_from, self._held = 0, b""

    def hold(self, start: int, stop: int) -> None:
        """Fetches that range now, in one request, for the reads that will fall within it."""
        self._held_from, self._held = start, self._fetch(start, stop)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = (
            offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._stop}[whence]
        )
        return self._position

    def read(self, size: int = -1) -> bytes:
        start = min(self._position, self._stop)
        stop = self._stop if size < 0 else min(start + size, self._stop)
        self._position = stop
        if self._held_from <= start and stop <= self._held_from + len(self._held):
            return self._held[start - self._held_from : stop - self._held_from]
        return self._fetch(start, stop)

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _fetch(self, start: int, stop: int) -> bytes:
        data = read_range(self._file.location, self._file.entry, start, stop)
        self._beat(len(data))
        return data
