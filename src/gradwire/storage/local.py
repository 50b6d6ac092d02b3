"""Files on a mounted file system: written under a hidden name, synced, then renamed."""

from __future__ import annotations

import errno
import io
import os
import re
import secrets
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from gradwire.errors import Error, UsageError
from gradwire.storage.errors import CredentialsError, ExistsError, MissingKeyError, StorageError
from gradwire.storage.location import Entry, Location, Writer
from gradwire.storage.progress import ProgressBar

_UNPUBLISHED = re.compile(r"\.gradwire-[0-9a-f]{16}\.partial")
_ERROR_BY_ERRNO = {
    errno.ENOENT: MissingKeyError,
    errno.EEXIST: ExistsError,
    errno.EACCES: CredentialsError,
    errno.EPERM: CredentialsError,
}
_NOT_SUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EPERM)


@contextmanager
def translated(operation: str, path: str) -> Iterator[None]:
    """Turn an `OSError` into the storage error of the same meaning, keeping its `errno`."""
    try:
        yield
    except Error:
        raise
    except OSError as error:
        remedy = (
            ": free some space, or write elsewhere" if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
        )
        kind = _ERROR_BY_ERRNO.get(error.errno or 0, StorageError)
        replacement = kind(f"cannot {operation} {path}: {error.strerror or error}{remedy}")
        replacement.errno = error.errno
        raise replacement from None


def unpublished_name() -> str:
    """A name for work in progress, which listings leave out."""
    return f".gradwire-{secrets.token_hex(8)}.partial"


def sync_folder(path: str) -> None:
    """Make the folder's entries survive a power cut, where the file system can."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (*_NOT_SUPPORTED, errno.EACCES):
            raise


def _make_folders(path: str) -> None:
    if not os.path.exists(path):
        parent = os.path.dirname(path)
        _make_folders(parent)
        with suppress(FileExistsError):  # other ranks make the same folders
            os.mkdir(path)
        sync_folder(parent)


class LocalPath(Location):
    chunk_bytes = 1 << 20  # stays in the cache between being copied and being checksummed

    def __init__(self, path: str) -> None:
        self.url = path

    def __truediv__(self, name: str) -> LocalPath:
        return LocalPath(os.path.join(self.url, name))

    def absolute(self) -> LocalPath:
        return LocalPath(os.path.realpath(self.url))

    def stat(self) -> Entry | None:
        with translated("look up", self.url):
            try:
                status = os.stat(self.url)
            except (FileNotFoundError, NotADirectoryError):
                return None
        return None if stat.S_ISDIR(status.st_mode) else file_entry(self.name, status)

    def walk(self, prefix: str = "") -> Iterator[Entry]:
        with translated("list", self.url):
            yield from _walk(self.url, "", prefix, frozenset())

    def reader(self, progress: ProgressBar | None = None) -> io.RawIOBase:
        with translated("read", self.url):
            try:
                return _LocalReader(self.url)
            except (IsADirectoryError, NotADirectoryError) as error:
                raise MissingKeyError(f"cannot read {self.url}: {error.strerror}") from None

    def writer(self, *, exclusive: bool = False, progress: ProgressBar | None = None) -> Writer:
        with translated("write", self.url):
            path = os.path.realpath(self.url)  # write through a symbolic link, as `open` does
            if self.url.endswith("/") or (os.path.exists(path) and not os.path.isfile(path)):
                raise UsageError(f"cannot write {self.url}: it is a folder or a device; name a regular file")
            _make_folders(os.path.dirname(path))
            temporary = os.path.join(os.path.dirname(path), unpublished_name())
            return _LocalWriter(self.url, path, open(temporary, "xb"), exclusive, progress)

    def touch(self) -> None:
        folder = os.path.dirname(os.path.abspath(self.url))
        with translated("write", self.url):
            _make_folders(folder)
            open(self.url, "ab").close()
            sync_folder(folder)

    def delete(self) -> None:
        with translated("delete", self.url), suppress(FileNotFoundError, NotADirectoryError):
            os.unlink(self.url)

    def delete_files(self, names: Iterable[str]) -> None:
        for name in names:
            (self / name).delete()
        with suppress(OSError):
            os.rmdir(self.url)

    def delete_folder(self) -> None:
        with translated("delete", self.url), suppress(FileNotFoundError):
            if os.path.islink(self.url.rstrip("/")):
                os.unlink(self.url.rstrip("/"))
            elif os.path.isdir(self.url):
                shutil.rmtree(self.url)

    def discard_unpublished(self) -> None:
        with suppress(OSError):
            for name in filter(_UNPUBLISHED.fullmatch, os.listdir(self.url)):
                os.unlink(os.path.join(self.url, name))


def file_entry(name: str, status: os.stat_result) -> Entry:
    return Entry(name, status.st_size, f"{status.st_ino}-{status.st_mtime_ns}")


def _walk(folder: str, relative: str, prefix: str, ancestors: frozenset[tuple[int, int]]) -> Iterator[Entry]:
    try:
        here = os.stat(folder)
        names = os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return
    if (here.st_dev, here.st_ino) in ancestors:  # a symbolic link that leads back up
        return
    for name in names:
        if not name.startswith(prefix) or _UNPUBLISHED.fullmatch(name):
            continue
        path = os.path.join(folder, name)
        try:
            status = os.stat(path)
        except FileNotFoundError:  # deleted meanwhile, or a dangling link
            continue
        if stat.S_ISDIR(status.st_mode):
            yield from _walk(path, f"{relative}{name}/", "", ancestors | {(here.st_dev, here.st_ino)})
        else:
            yield file_entry(relative + name, status)


class _LocalReader(io.FileIO):
    def readinto(self, buffer: Any) -> int:
        with translated("read", str(self.name)):
            return super().readinto(buffer) or 0

    def readall(self) -> bytes:
        with translated("read", str(self.name)):
            return super().readall()


class _LocalWriter(Writer):
    def __init__(
        self, url: str, path: str, file: io.BufferedWriter, exclusive: bool, progress: ProgressBar | None
    ) -> None:
        super().__init__(url, progress)
        self._path = path
        self._file = file
        self._exclusive = exclusive

    def _append(self, data: memoryview) -> None:
        with translated("write", self.name):
            self._file.write(data)
            self._file.flush()  # a forked child would write buffered bytes a second time

    def _publish(self) -> None:
        with translated("write", self.name):
            with suppress(OSError):  # a replaced file keeps its permissions
                shutil.copymode(self._path, self._file.name)
            os.fsync(self._file.fileno())
            self._file.close()
            if self._exclusive:
                self._create()
            else:
                os.replace(self._file.name, self._path)
            sync_folder(os.path.dirname(self._path))

    def _create(self) -> None:
        try:
            os.link(self._file.name, self._path)
        except OSError as error:
            if error.errno not in _NOT_SUPPORTED:
                raise
            # Without hard links, claim the name first. It is empty for the instant before the rename.
            os.close(os.open(self._path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666))
            os.replace(self._file.name, self._path)
        else:
            os.unlink(self._file.name)

    def _clean_up(self) -> None:
        with suppress(OSError):
            self._file.close()
        with suppress(OSError):
            os.unlink(self._file.name)
