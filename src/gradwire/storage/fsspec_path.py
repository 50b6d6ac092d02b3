"""Files behind `gs://`, `az://`, `hf://` and `https://` URLs, which fsspec reaches."""

from __future__ import annotations

import errno
import io
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from gradwire.errors import Error, UsageError
from gradwire.storage import errors
from gradwire.storage.local import translated
from gradwire.storage.location import Entry, Location, Writer
from gradwire.storage.progress import ProgressBar

Result = TypeVar("Result")

PACKAGE_BY_SCHEME = {
    "gs": "gcsfs",
    "gcs": "gcsfs",
    "az": "adlfs",
    "abfs": "adlfs",
    "abfss": "adlfs",
    "hf": "huggingface_hub",
    "http": "aiohttp",
    "https": "aiohttp",
}
RETRY_PAUSES_S = (0.1, 0.4, 1.0, 2.5)

_READ_ONLY = ("hf", "http", "https")
# What each service calls the thing that changes with a file's content. Hashes come before times.
_REVISION_FIELDS = ("crc32c", "md5Hash", "blob_id", "etag", "ETag", "Last-Modified", "last_modified", "mtime")
_SECRETS = re.compile(r"(?<=://)[^/\s'\"]+@|\?[^\s'\"]*")
_READ_AHEAD_BYTES = 1 << 20


class FsspecPath(Location):
    """It holds no connection: fsspec keeps one file system for each process, so this may cross a fork."""

    chunk_bytes = 8 << 20

    def __init__(self, url: str, scheme: str) -> None:
        self.url = f"{scheme}://{url.partition('://')[2]}"
        self._scheme = scheme
        self.is_web = scheme in ("http", "https")

    def __str__(self) -> str:
        return self._redacted(self.url)

    @property
    def name(self) -> str:
        return str(self).rstrip("/").rpartition("/")[2]

    def __truediv__(self, name: str) -> FsspecPath:
        return FsspecPath(f"{self.url.rstrip('/')}/{name}", self._scheme)

    def absolute(self) -> FsspecPath:
        return self if self.is_web else FsspecPath(self.url.rstrip("/"), self._scheme)

    def stat(self) -> Entry | None:
        try:
            info = self.call("look up", lambda system, path: system.info(path))
        except errors.MissingKeyError:
            return None
        if info["type"] == "directory":
            return None
        if info.get("size") is None:
            raise errors.StorageError(f"cannot read {self}: the server does not tell its size; download it")
        return _entry(self.name, info)

    def walk(self, prefix: str = "") -> Iterator[Entry]:
        if self.is_web:  # fsspec would guess at a folder from the links of a page
            return

        def find(system: Any, path: str) -> list[Entry]:
            folder = f"{path.rstrip('/')}/"
            found = system.find(path, detail=True).items()
            return [_entry(name[len(folder) :], info) for name, info in found if name.startswith(folder)]

        with suppress(errors.MissingKeyError):
            for entry in self.call("list", find):
                if entry.name and entry.name.startswith(prefix) and not entry.name.endswith("/"):
                    yield entry

    def reader(self, progress: ProgressBar | None = None) -> io.RawIOBase:
        if (entry := self.stat()) is None:
            raise errors.MissingKeyError(f"cannot read {self}: there is no such file")
        if progress and progress.total is None:
            progress.total = entry.size
        return _Reader(self, entry, progress)

    def read_range(self, entry: Entry, start: int, stop: int) -> bytes:
        """fsspec has no conditional read, so the revision is looked at after the bytes have come."""

        def read(system: Any, path: str) -> bytes:
            if not self.is_web:
                return system.cat_file(path, start=start, end=stop)
            # Unlike `cat_file`, this notices a server that ignores the range.
            with system.open(path, "rb", cache_type="none", size=entry.size) as file:
                file.seek(start)
                return file.read(stop - start)

        data = self.call("read", read)
        if (now := self.stat()) is None or now[1:] != entry[1:]:
            raise errors.StorageError(f"{self} was replaced while it was being read: open it again")
        if len(data) != stop - start:
            raise errors.StorageError(f"cannot read {self}: bytes {start}:{stop} came as {len(data)} bytes")
        return data

    def writer(self, *, exclusive: bool = False, progress: ProgressBar | None = None) -> Writer:
        self._check_writable("write")
        if exclusive:
            raise UsageError(
                f"cannot create {self} exclusively: fsspec cannot tell which of two writers came first. "
                "Write to a path or an s3:// URL, and copy the result"
            )
        if self.url.endswith("/"):
            raise UsageError(f"cannot write {self}: it is a folder; name a file in it")
        return _Writer(self, progress)

    def delete(self) -> None:
        self._check_writable("delete")
        with suppress(errors.MissingKeyError):
            self.call("delete", lambda system, path: system.rm_file(path))

    def delete_files(self, names: Iterable[str]) -> None:
        for name in names:
            (self / name).delete()

    def delete_folder(self) -> None:
        self._check_writable("delete")
        self.delete_files([entry.name for entry in self.walk()])

    def discard_unpublished(self) -> None:
        """The services drop unfinished uploads by themselves."""

    def call(self, verb: str, request: Callable[[Any, str], Result]) -> Result:
        """`request(file system, path)`, with retries. `verb` completes "cannot ... URL" in an error."""
        pauses_s = iter(RETRY_PAUSES_S)
        while True:
            try:
                system, path = self._resolve()
                system.invalidate_cache()  # listings are kept, and would hide what others have written
                return request(system, path)
            except Error:
                raise
            except Exception as error:
                kind, reason = _classify(error)
            if kind is not errors.UnreachableError or (pause_s := next(pauses_s, None)) is None:
                raise kind(f"cannot {verb} {self}: {self._redacted(reason)}")
            time.sleep(pause_s)

    def _resolve(self) -> tuple[Any, str]:
        try:
            from fsspec.core import url_to_fs

            return url_to_fs(self.url)
        except ImportError:
            package = PACKAGE_BY_SCHEME[self._scheme]
            raise UsageError(f"{self._scheme}:// URLs need {package}: run `pip install {package}`") from None

    def _check_writable(self, verb: str) -> None:
        if self._scheme in _READ_ONLY:
            raise UsageError(f"cannot {verb} {self}: {self._scheme}:// URLs are for reading only")

    def _redacted(self, text: str) -> str:
        """A web URL's query and user part may hold a signature or a password."""
        return _SECRETS.sub("", text) if self.is_web else text


def _entry(name: str, info: Mapping[str, Any]) -> Entry:
    revision = next((info[field] for field in _REVISION_FIELDS if info.get(field)), "")
    return Entry(name, int(info["size"]), str(revision).strip('"'))


def _classify(error: BaseException) -> tuple[type[errors.StorageError], str]:
    # Over HTTP, fsspec reports every failure of a look-up as a missing file, with the real one as its cause.
    if isinstance(error, FileNotFoundError) and error.__cause__ is not None:
        is_web = type(error.__cause__).__module__.startswith(("aiohttp", "asyncio"))
        error = error.__cause__ if is_web or isinstance(error.__cause__, TimeoutError) else error
    numbers = (getattr(error, name, None) for name in ("status", "status_code", "code"))
    status = next((number for number in numbers if isinstance(number, int)), 0)
    reason = f"{type(error).__name__}: {error}"
    if isinstance(error, FileNotFoundError) or status in (404, 410):
        return errors.MissingKeyError, "there is no such file"
    if isinstance(error, PermissionError) or status in (401, 403):
        return errors.CredentialsError, f"{reason}; check the credentials"
    names = " ".join(kind.__name__ for kind in type(error).__mro__)
    if status in (408, 429) or status >= 500 or re.search("Connect|Timeout|Payload", names):
        return errors.UnreachableError, f"{reason}, also when retried"
    return errors.StorageError, reason


class _Reader(io.RawIOBase):
    def __init__(self, source: FsspecPath, entry: Entry, progress: ProgressBar | None) -> None:
        self.name = str(source)
        self._source, self._entry, self._progress = source, entry, progress
        self._position = self._window_start = 0
        self._window = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._entry.size}[whence]
        if origin + offset < 0:
            raise errors.StorageError(errno.EINVAL, f"cannot seek to {origin + offset} in {self.name}")
        self._position = origin + offset
        return self._position

    def readall(self) -> bytes:
        data = bytearray(max(self._entry.size - self._position, 0))
        self.readinto(data)
        return bytes(data)

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(self._entry.size - self._position, 0)]
        filled = 0
        while filled < len(view):
            if not 0 <= self._position - self._window_start < len(self._window):
                wanted = min(max(len(view) - filled, _READ_AHEAD_BYTES), 8 * self._source.chunk_bytes)
                stop = min(self._position + wanted, self._entry.size)
                self._window = self._source.read_range(self._entry, self._position, stop)
                self._window_start = self._position
                if self._progress:
                    self._progress.advance(len(self._window))
            part = memoryview(self._window)[self._position - self._window_start :][: len(view) - filled]
            view[filled : filled + len(part)] = part
            filled += len(part)
            self._position += len(part)
        return filled


class _Writer(Writer):
    """Collects the file on the local disk. An object store shows an upload only once it is whole."""

    def __init__(self, target: FsspecPath, progress: ProgressBar | None) -> None:
        with translated("stage", str(target)):
            self._file = tempfile.NamedTemporaryFile(prefix="gradwire-", delete=False)  # noqa: SIM115
        super().__init__(str(target), progress)
        self._target = target

    def _append(self, data: memoryview) -> None:
        with translated(f"stage {self.name} in", self._file.name):
            self._file.write(data)
            self._file.flush()  # a forked child would write buffered bytes a second time

    def _publish(self) -> None:
        self._target.call("write", lambda system, path: system.put_file(self._file.name, path))
        self._clean_up()

    def _clean_up(self) -> None:
        with suppress(OSError):
            self._file.close()
        with suppress(OSError):
            os.unlink(self._file.name)
