"""The contract that local paths, S3 keys and other URLs all fulfil."""

from __future__ import annotations

import io
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from gradwire.storage.errors import ConflictError, StorageError
from gradwire.storage.progress import ProgressBar

_CONFLICT_RETRIES = 4


def until_no_conflict(write: Callable[[], object]) -> None:
    """Call `write`, which starts afresh each time, until no other request crosses it."""
    for _ in range(_CONFLICT_RETRIES):
        with suppress(ConflictError):
            write()
            return
    write()


class Entry(NamedTuple):
    """A file in a listing."""

    name: str  # relative to the folder that was listed, with "/" between levels
    size: int
    revision: str  # changes when the content does


class Writer(io.BufferedIOBase):
    """A file that appears, whole, when it is closed.

    An exception in its `with` block, a failed write or being dropped unclosed publishes nothing.
    """

    def __init__(self, url: str, progress: ProgressBar | None) -> None:
        self.name = url
        self._progress = progress
        self._position = 0
        self._failed = False
        self._pid = os.getpid()

    @abstractmethod
    def _append(self, data: memoryview) -> None:
        """Take `data`, which the caller may reuse afterwards."""

    @abstractmethod
    def _publish(self) -> None:
        """Make the file visible and durable."""

    @abstractmethod
    def _clean_up(self) -> None:
        """Remove what was written so far. Never raises a storage error."""

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def write(self, data: Any) -> int:
        if self.closed:
            raise ValueError(f"write to closed file {self.name}")
        view = memoryview(data)
        if not view.nbytes:
            return 0
        view = view.cast("B")
        try:
            self._append(view)
        except BaseException:
            self._failed = True
            raise
        self._position += len(view)
        if self._progress:
            self._progress.advance(len(view))
        return len(view)

    def close(self) -> None:
        if self.closed:
            return
        try:
            if self._failed:
                raise StorageError(f"{self.name} was not published, because an earlier write to it failed")
            self._publish()
        except BaseException:
            self.discard()
            raise
        super().close()

    def discard(self) -> None:
        """Close without publishing."""
        if not self.closed:
            super().close()
            if self._pid == os.getpid():  # a forked child must not undo its parent's write
                self._clean_up()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self.discard()

    def __del__(self) -> None:
        if not self.closed and getattr(self, "_pid", None) == os.getpid():
            self.discard()
            message = f"{self.name} was never closed, so it was not published: write it in a `with` block"
            warnings.warn(message, RuntimeWarning, stacklevel=2)


class Location(ABC):
    """A file or a folder, which need not exist. Every method raises only `gw.Error`s."""

    url: str
    chunk_bytes: int  # the size of read or write at which this kind of storage is fastest

    def __str__(self) -> str:
        return self.url

    @property
    def name(self) -> str:
        return self.url.rstrip("/").rpartition("/")[2]

    @abstractmethod
    def __truediv__(self, name: str) -> Location:
        """The location of `name` inside this folder."""

    @abstractmethod
    def absolute(self) -> Location:
        """The same place, spelled so that it does not depend on the working directory."""

    @abstractmethod
    def stat(self) -> Entry | None:
        """This file's entry, or None if nothing or a folder is here."""

    @abstractmethod
    def walk(self, prefix: str = "") -> Iterator[Entry]:
        """The files at any depth below this folder whose relative names start with `prefix`, in no order."""

    @abstractmethod
    def reader(self, progress: ProgressBar | None = None) -> io.RawIOBase:
        """An unbuffered, seekable stream over one revision of this file."""

    @abstractmethod
    def writer(self, *, exclusive: bool = False, progress: ProgressBar | None = None) -> Writer:
        """Start to replace this file or, if `exclusive`, to create it. Folders are made as needed."""

    @abstractmethod
    def delete(self) -> None:
        """Delete this file if it exists."""

    @abstractmethod
    def delete_files(self, names: Iterable[str]) -> None:
        """Delete those of these files in this folder that exist, and the folder if that empties it."""

    @abstractmethod
    def delete_folder(self) -> None:
        """Delete everything below this folder."""

    @abstractmethod
    def discard_unpublished(self) -> None:
        """Remove, as far as permitted, what killed writers left in this folder."""

    def copy_to(
        self, destination: Location, size: int, progress: ProgressBar, *, exclusive: bool = False
    ) -> None:
        def copy() -> None:
            with destination.writer(exclusive=exclusive, progress=progress) as sink:
                self._send_to(sink, size)

        until_no_conflict(copy)

    def _send_to(self, sink: Writer, size: int) -> None:
        buffer = memoryview(bytearray(min(max(size, 1 << 16), self.chunk_bytes)))
        with self.reader() as source:
            while count := source.readinto(buffer):
                sink.write(buffer[:count])

    def touch(self) -> None:
        """Create an empty file, in one step that a kill cannot leave half done."""
        self.write_bytes(b"")

    def read_bytes(self) -> bytes:
        with self.reader() as source:
            return source.readall()

    def write_bytes(self, data: bytes, *, exclusive: bool = False) -> None:
        def write() -> None:
            with self.writer(exclusive=exclusive) as sink:
                sink.write(data)

        until_no_conflict(write)
