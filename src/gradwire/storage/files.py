"""open, list, exists, copy and delete, for local paths and URLs alike.

`client` is a boto3 S3 client to use in place of the one that the standard AWS settings give.
"""

from __future__ import annotations

import builtins
import io
from collections.abc import Sequence
from typing import IO, Any, cast

from gradwire.errors import UsageError
from gradwire.storage.errors import MissingKeyError, StorageError
from gradwire.storage.location import Entry, Location, Writer
from gradwire.storage.progress import ProgressBar
from gradwire.storage.tasks import parallel_map
from gradwire.storage.urls import Url, locate

_MODES = ("r", "rt", "rb", "w", "wt", "wb", "x", "xt", "xb")
_PARALLEL_FILES = 4


class _TextWriter(io.TextIOWrapper):
    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            cast(Writer, self.buffer).discard()

    def __del__(self) -> None:
        """Unlike the base class, do not close, which would publish. The buffer discards itself and warns."""


def open(
    url: Url, mode: str = "r", *, encoding: str | None = None, newline: str | None = None, client: Any = None
) -> IO[Any]:
    """Open a file to read (`r`), replace (`w`) or create (`x`), as text (UTF-8 by default) or bytes (`b`).

    A reader can seek. A written file appears, whole, when it is closed; after an exception in its `with`
    block nothing appears. With `x`, closing raises `ExistsError` if another writer came first.
    """
    if mode not in _MODES:
        raise UsageError(
            f"mode {mode!r} is not one of {', '.join(_MODES)}: objects cannot be changed in place"
        )
    if "b" in mode and (encoding is not None or newline is not None):
        raise UsageError(f"mode {mode!r} is binary, so it takes no encoding or newline")
    location = locate(url, client)
    if "r" in mode:
        reader = io.BufferedReader(location.reader())
        return reader if "b" in mode else io.TextIOWrapper(reader, encoding or "utf-8-sig", newline=newline)
    writer = cast(IO[bytes], location.writer(exclusive="x" in mode))
    return writer if "b" in mode else _TextWriter(writer, encoding or "utf-8", newline=newline)


def list(url: Url, *, client: Any = None) -> builtins.list[str]:
    """The sorted URLs of all files below a folder, at any depth. A file lists itself; nothing lists empty."""
    location = locate(url, client)
    urls = sorted((location / entry.name).url for entry in location.walk())
    return urls or ([location.url] if location.stat() else [])


def exists(url: Url, *, client: Any = None) -> bool:
    """Whether `url` is a file, or a folder with a file in it. A missing bucket is an error."""
    location = locate(url, client)
    return location.stat() is not None or any(location.walk())


def copy(source: Url, destination: Url, *, client: Any = None) -> None:
    """Copy a file to a file's name, or all files below a folder to the same names below another.

    Each file appears whole or not at all. A destination that ends in `/` is a folder to put the file in.
    """
    origin, target = locate(source, client), locate(destination, client)
    entry = origin.stat()
    if entry is None:
        copy_files(origin, [*origin.walk()], target)
        return
    with ProgressBar(origin.name, entry.size) as progress:
        origin.copy_to(target / origin.name if target.url.endswith("/") else target, entry.size, progress)


def copy_files(origin: Location, entries: Sequence[Entry], target: Location) -> None:
    """Copy the listed files of one folder to another."""
    if not entries:
        raise MissingKeyError(f"cannot copy {origin}: there is no such file, and no file below it")
    for entry in entries:
        if entry.name.startswith("/") or ".." in entry.name.split("/"):
            raise StorageError(f"cannot copy {origin / entry.name}: its name leads outside {target}")

    def copy_one(entry: Entry) -> None:
        (origin / entry.name).copy_to(target / entry.name, entry.size, progress)

    with ProgressBar(origin.name, sum(entry.size for entry in entries)) as progress:
        parallel_map(copy_one, entries, _PARALLEL_FILES)


def delete(url: Url, *, recursive: bool = False, client: Any = None) -> None:
    """Delete a file or, with `recursive=True`, a folder. It is no error if nothing is there."""
    location = locate(url, client)
    if location.stat() is not None:
        location.delete()
    elif recursive:
        location.delete_folder()
    elif any(location.walk()):
        raise UsageError(f"{location} is a folder: pass recursive=True to delete everything in it")
