"""Reads single records from the cache's blocks, and has blocks made when they are needed, or soon will be."""

import logging
import os
import resource
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Protocol

from gradwire.feed.sampling.seeding import generators_preserved
from gradwire.feed.sources.files.cache import ROW, Beat, Cache
from gradwire.feed.sources.files.listing import File
from gradwire.runtime.context import Stage, context
from gradwire.runtime.threads import Background
from gradwire.storage.errors import StorageError
from gradwire.storage.local import translated
from gradwire.storage.ranges import check_unchanged

_FETCHING_THREADS = 4
_TRIES = 8
_MAX_OPEN = 4096
_EXIT_PATIENCE_S = 10.0

_log = logging.getLogger("gradwire.feed")


class Blocks(Protocol):
    """Blocks by number, as a `BlockReader` needs to know them."""

    counts: Sequence[int]

    def key(self, number: int) -> str: ...

    def home(self, number: int) -> File | None:
        """The local file that holds its records, unless the cache does."""

    def fill(self, number: int, beat: Beat) -> None:
        """Writes it to the cache."""


class _OpenBlock:
    """Its descriptors close with the last reference, so no thread reads from one that another has closed."""

    table = data = -1

    def __init__(self, path: str, count: int, home: File | None) -> None:
        """Raises FileNotFoundError if the cache lacks it, or a power cut has left it short."""
        self.home = home
        self.table = self.data = os.open(path, os.O_RDONLY)
        os.utime(self.table)
        self.table_start = os.fstat(self.table).st_size - count * ROW.size
        last = os.pread(self.table, ROW.size, max(self.table_start + (count - 1) * ROW.size, 0))
        if len(last) < ROW.size or self.table_start != (0 if home else ROW.unpack(last)[1]):
            os.unlink(path)
            raise FileNotFoundError(path)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        for descriptor in {self.table, self.data} - {-1}:
            close(descriptor)


class _Readers(weakref.WeakSet["BlockReader"]):
    """The process's own, which share a quarter of its file descriptors."""


class BlockReader:
    """Reads with `pread` and maps nothing, so its memory does not grow with the data."""

    def __init__(self, cache: Cache, blocks: Blocks) -> None:
        self._cache, self._blocks = cache, blocks
        self._open: dict[int, _OpenBlock] = {}
        self._wanted: deque[int] = deque()
        self._threads: list[Background[None]] = []
        self._is_exiting = False
        self._has_fetched: set[int] = set()
        self._refetched = self._reads = 0  # both in records
        self._has_warned = False
        self._descriptors = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4, _MAX_OPEN)
        context.part(_Readers).add(self)

    def read(self, number: int, offset: int, count: int = 1) -> list[bytes]:
        """Consecutive records of one block."""
        self._reads += count
        for _ in range(_TRIES):
            block = self._open.get(number) or self._opened(number)
            table = os.pread(block.table, count * ROW.size, block.table_start + offset * ROW.size)
            if len(table) == count * ROW.size:
                spans = list(ROW.iter_unpack(table))
                first, size = spans[0][0], spans[-1][1] - spans[0][0]
                data = os.pread(block.data, size, first)
                if block.home:
                    check_unchanged(block.data, block.home.location, block.home.entry)
                if len(data) == size:
                    return [data] if count == 1 else [data[a - first : b - first] for a, b, _ in spans]
            self._open.pop(number, None)
        raise self._too_small()

    def gather(self, numbers: list[int], offsets: list[int]) -> list[bytes]:
        """One record from each of these places. It is `read`, with the usual case written out for speed."""
        find, pread, unpack, size = self._open.get, os.pread, ROW.unpack, ROW.size
        records = []
        for number, offset in zip(numbers, offsets, strict=True):
            block = find(number)
            if (
                block
                and not block.home
                and (row := pread(block.table, size, block.table_start + offset * size))
            ):
                start, stop, _ = unpack(row)
                if len(record := pread(block.data, stop - start, start)) == stop - start:
                    records.append(record)
                    continue
            records += self.read(number, offset)
        self._reads += len(records)
        return records

    def place(self, number: int, offset: int) -> int | None:
        """Fetches nothing."""
        if (block := self._open.get(number)) is None:
            return None
        row = os.pread(block.table, ROW.size, block.table_start + offset * ROW.size)
        return ROW.unpack(row)[2] if len(row) == ROW.size else None

    def fetch_ahead(self, numbers: list[int]) -> None:
        """Has threads make those that the cache lacks, in place of any that were wanted before."""
        self._wanted.clear()
        self._wanted.extend(number for number in numbers if not self._cache.touch(self._blocks.key(number)))
        self._threads = [thread for thread in self._threads if thread.is_running]
        for _ in range(min(_FETCHING_THREADS, len(self._wanted)) - len(self._threads)):
            context.on_exit(Stage.FEEDS, _stop_fetching)
            self._threads.append(Background("feed-fetch", self._fetch_wanted))

    def stop_fetching(self) -> None:
        """An exit would abort if it found a thread in pyarrow's code."""
        self._is_exiting = True
        for thread in self._threads:
            thread.join(_EXIT_PATIENCE_S)

    def _fetch_wanted(self) -> None:
        # A failure is left for the read that needs the block, which can say which sample it spoils.
        while self._wanted and not self._is_exiting:
            with suppress(Exception):
                self._fetch(self._wanted.popleft(), wait=False)

    def _fetch(self, number: int, wait: bool) -> None:
        def fill(beat: Beat) -> None:
            def beat_or_stop(nbytes: int) -> None:
                if self._is_exiting and not wait:
                    raise StorageError("the process is exiting")
                beat(nbytes)

            self._blocks.fill(number, beat_or_stop)
            if wait:
                self._note_miss(number)

        key = self._blocks.key(number)
        self._cache.once(key, lambda: self._cache.touch(key), fill, wait)

    def _opened(self, number: int) -> _OpenBlock:
        path, home = self._cache.block_path(self._blocks.key(number)), self._blocks.home(number)
        for _ in range(_TRIES):
            try:
                block = _OpenBlock(path, self._blocks.counts[number], home)
                break
            except FileNotFoundError:
                pass
            # Which sample causes the fetch depends on the number of feeders, so that sample must not notice.
            with generators_preserved():
                self._fetch(number, wait=True)
        else:
            raise self._too_small()
        if home:
            with translated("read", str(home)):
                block.data = os.open(home.location.url, os.O_RDONLY)
        if len(self._open) * (2 if home else 1) * len(context.part(_Readers)) > self._descriptors:
            self._open.pop(next(iter(self._open)), None)
        self._open[number] = block
        return block

    def _note_miss(self, number: int) -> None:
        if number in self._has_fetched:
            self._refetched += self._blocks.counts[number]
        self._has_fetched.add(number)
        if self._refetched > 32 * (self._reads + self._blocks.counts[number]) and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "the feed fetches the same data again and again, since it reads more at a time than its "
                "cache of %d MB holds. A sampler or Subset reads all files at once. Raise GRADWIRE_CACHE_MB",
                self._cache.limit_bytes >> 20,
            )

    def _too_small(self) -> StorageError:
        return StorageError(
            f"blocks leave the feed's cache in {self._cache.folder} before they can be read: "
            f"raise GRADWIRE_CACHE_MB from {self._cache.limit_bytes >> 20}"
        )


def _stop_fetching() -> None:
    for reader in list(context.part(_Readers)):
        reader.stop_fetching()
