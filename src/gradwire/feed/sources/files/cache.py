"""The folder in which the processes of a host share indexes and blocks of records.

A block's file is its records, and then a table with three integers for each: where it starts, where it stops,
and its place as a user would look for it. If the records can be read where they are, it is the table alone.

All that is here can be made again. Files appear by renaming, and equal keys mean equal content, so locks only
spare work: whoever tires of waiting for one may go ahead. An evicted block is cut to no bytes, which frees
the disk although others hold it open, and tells them that it has gone.
"""

import fcntl
import json
import os
import secrets
import struct
import time
import zlib
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from gradwire.errors import UsageError
from gradwire.job.variables import Variables
from gradwire.storage.cache import try_lock
from gradwire.storage.local import translated

ROW = struct.Struct("=3Q")

Beat = Callable[[int], None]  # to be called now and then during long work, with the bytes just read

_LAYOUT = "feed-v1"
_DEFAULT_MB = 32 << 10
_LOCKS = 1024
_POLL_S = 0.01
_PATIENCE_S = 20.0  # with the holder of a lock who shows no progress
_ABANDONED_S = 600.0
_WRITE_BYTES = 1 << 20
_PAGE_BYTES = 4096
_PARTIAL = ".partial"


class Cache:
    """Holds no lock or descriptor between calls, so any thread or forked child may use it."""

    def __init__(self) -> None:
        variables = Variables(os.environ)
        self.limit_bytes = variables.count("GRADWIRE_CACHE_MB", _DEFAULT_MB, minimum=1) << 20
        root = os.path.expanduser(variables.text("GRADWIRE_CACHE_DIR", "~/.cache/gradwire"))
        self.folder = os.path.join(os.path.abspath(root), f"{_LAYOUT}-{os.geteuid()}")
        with self.writing():
            os.makedirs(self.folder, 0o700, exist_ok=True)
            # Blocks hold pickles, which nobody else may be able to plant.
            if os.stat(self.folder).st_uid != os.geteuid():
                raise UsageError(f"{self.folder} belongs to another user: set GRADWIRE_CACHE_DIR elsewhere")
            for part in ("indexes", "blocks", "locks"):
                os.makedirs(os.path.join(self.folder, part), exist_ok=True)

    def writing(self) -> Any:
        return translated("write the feed's cache (GRADWIRE_CACHE_DIR, GRADWIRE_CACHE_MB) in", self.folder)

    def index(self, key: str) -> Any:
        """What `keep_index` was given, or None."""
        try:
            with open(f"{self.folder}/indexes/{key}", "rb") as file:
                return json.load(file)
        except (OSError, ValueError):
            return None

    def keep_index(self, key: str, index: Any) -> None:
        path = f"{self.folder}/indexes/{key}"
        partial = f"{path}.{secrets.token_hex(8)}{_PARTIAL}"
        with self.writing():
            with open(partial, "w") as file:
                json.dump(index, file)
            os.replace(partial, path)

    def forget_index(self, key: str) -> None:
        with suppress(OSError):
            os.unlink(f"{self.folder}/indexes/{key}")

    def block_path(self, key: str) -> str:
        return f"{self.folder}/blocks/{key}"

    def touch(self, key: str) -> bool:
        """Whether the block is here. It is then the last to be evicted."""
        try:
            os.utime(self.block_path(key))
        except FileNotFoundError:
            return False
        return True

    def once(self, key: str, is_done: Callable[[], object], do: Callable[[Beat], object], wait: bool) -> None:
        """Does the work unless it is done, or unless another is at it and we are not to `wait`."""
        with self._lock(str(zlib.crc32(key.encode()) % _LOCKS), wait, is_done) as descriptor:
            if descriptor is not None and not is_done():
                do(lambda _: os.utime(descriptor))

    def reserve(self, nbytes: int) -> None:
        """Counts bytes that are about to be written, and makes room for them."""
        with self._lock("usage", True, lambda: False) as descriptor, self.writing():
            assert descriptor is not None
            stored = os.pread(descriptor, 8, 0)
            used = int.from_bytes(stored, "little") if stored else self.limit_bytes
            if used + nbytes > self.limit_bytes:
                used = self._evict(self.limit_bytes * 9 // 10 - nbytes)
            os.pwrite(descriptor, (used + nbytes).to_bytes(8, "little"), 0)

    def _evict(self, keep_bytes: int) -> int:
        """Removes the blocks that were used longest ago. Returns the bytes that remain."""
        found = []
        for entry in os.scandir(f"{self.folder}/blocks"):
            with suppress(FileNotFoundError):
                status = entry.stat()
                found.append((status.st_mtime, max(status.st_size, _PAGE_BYTES), entry.path))
        used = sum(size for _, size, _ in found)
        for used_at, size, path in sorted(found):
            if used <= keep_bytes:
                break
            if not path.endswith(_PARTIAL) or time.time() - used_at > _ABANDONED_S:
                with suppress(FileNotFoundError), open(path, "r+b") as file:
                    os.unlink(path)
                    file.truncate(0)
                used -= size
        return used

    @contextmanager
    def _lock(self, name: str, wait: bool, is_done: Callable[[], object]) -> Iterator[int | None]:
        """Polls, since a holder may be frozen, and since a feeder that never wakes counts as hung."""
        with self.writing():
            descriptor = os.open(f"{self.folder}/locks/{name}", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            progress, deadline = None, 0.0
            while not try_lock(descriptor):
                if not wait or is_done():
                    yield None
                    return
                if progress != (latest := os.fstat(descriptor).st_mtime_ns):
                    progress, deadline = latest, time.monotonic() + _PATIENCE_S
                elif time.monotonic() > deadline:
                    break
                time.sleep(_POLL_S)
            yield descriptor
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough if a forked child holds the file
            os.close(descriptor)


class BlockWriter:
    """Use it in a `with` block, at whose end the block appears."""

    def __init__(self, cache: Cache, key: str, *, is_in_place: bool = False) -> None:
        self._cache, self._is_in_place = cache, is_in_place
        self._path = cache.block_path(key)
        self._partial = f"{self._path}.{secrets.token_hex(8)}{_PARTIAL}"
        self._table = array("Q")
        self._unwritten: list[bytes] = []
        self._written = self._end = 0

    def add(self, record: bytes, place: int, offset: int = 0) -> None:
        """`offset` is that of a record that stays in its own file."""
        if self._is_in_place:
            self._table.extend((offset, offset + len(record), place))
            return
        start, self._end = self._end, self._end + len(record)
        self._table.extend((start, self._end, place))
        self._unwritten.append(record)
        if self._end - self._written >= _WRITE_BYTES:
            self._flush()

    def __enter__(self) -> "BlockWriter":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                self._unwritten.append(self._table.tobytes())
                self._flush()
                with self._cache.writing():
                    os.replace(self._partial, self._path)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(self._partial)

    def _flush(self) -> None:
        data, self._unwritten = b"".join(self._unwritten), []
        self._cache.reserve(max(len(data), _PAGE_BYTES))
        with self._cache.writing(), open(self._partial, "ab") as file:
            file.write(data)
        self._written += len(data)
