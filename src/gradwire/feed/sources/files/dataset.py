"""Files of any format as a map-style dataset."""

import bisect
import itertools
import logging
import operator
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from gradwire.errors import UsageError
from gradwire.feed.sampling.plan import Task
from gradwire.feed.sampling.windows import Windows
from gradwire.feed.sources.base import OrderedDataset, Source, digest
from gradwire.feed.sources.files.blocks import BlockReader
from gradwire.feed.sources.files.cache import Beat, BlockWriter, Cache
from gradwire.feed.sources.files.format import Block, FileIndex, Format, Record
from gradwire.feed.sources.files.listing import File, find_files
from gradwire.storage.cache import address_of
from gradwire.storage.errors import DamagedError
from gradwire.storage.progress import ProgressBar
from gradwire.storage.tasks import parallel_map
from gradwire.storage.urls import Url, locate

Files = Url | Iterable[Url]
Transform = Callable[[Record], Any]

WINDOW_BYTES = 4 << 30

_INDEXING_THREADS = 8
_REPORT_EVERY_S = 30.0
# The one being read, the next, and the last, which a slower worker may still be in.
_WINDOWS_CACHED = 3

_log = logging.getLogger("gradwire.feed")


class FileSource(Source):
    """Also a map-style dataset, which lists and indexes its files when it is first used as one."""

    def __init__(self, files: Files, form: Format, transform: Transform | None, window_bytes: int) -> None:
        name = f"gw.feed.{type(self).__name__}"
        if isinstance(files, (str, bytes, os.PathLike)) or not isinstance(files, Iterable):
            files = [files]
        # A set, or what Path.glob gives, has an order that differs between hosts.
        urls = list(files) if isinstance(files, Sequence) else sorted(files, key=str)
        for url in urls:
            locate(url)
        if not urls:
            raise UsageError(f"{name} was given an empty list of files")
        if transform is not None and not callable(transform):
            raise UsageError(f"{name} needs a function as transform, not {transform!r}")
        if isinstance(window_bytes, bool) or not isinstance(window_bytes, int) or window_bytes < 1:
            raise UsageError(f"{name} needs a positive integer as window_bytes, not {window_bytes!r}")
        self._arguments = [os.fspath(url) for url in urls], form, transform, window_bytes
        self._dataset: FileDataset | None = None

    def __dataset__(self) -> "FileDataset":
        if self._dataset is None:
            self._dataset = FileDataset(*self._arguments)
        return self._dataset

    def __len__(self) -> int:
        return len(self.__dataset__())

    def __getitem__(self, index: int) -> Any:
        dataset, index = self.__dataset__(), operator.index(index)
        if not -len(dataset) <= index < len(dataset):
            raise IndexError(f"there is no record {index} among {len(dataset)}")
        return dataset[index % len(dataset)]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_dataset": None}  # the index belongs to one host


class FileDataset(OrderedDataset):
    """An index counts records through the files as they were listed."""

    def __init__(self, patterns: list[str], form: Format, transform: Transform | None, window: int) -> None:
        self.transform, self.window_bytes, self.is_random = transform, window, transform is not None
        self.cache = Cache()
        blocks = self.blocks = FileBlocks(find_files(patterns, form.suffix), form, window, self.cache)
        self._decoders = [
            partial(_with_partition, decode, file.partition) if file.partition else decode
            for file, decode in zip(blocks.files, form.decoders(blocks.files, blocks.indexes), strict=True)
        ]
        self._decoders = [self._decoders[number] for number in blocks.file_numbers]  # by block
        self._place_unit = form.place_unit
        self.reader = BlockReader(self.cache, blocks)
        self._windows = Windows(blocks.counts, blocks.sizes, window)
        self.firsts = [0, *itertools.accumulate(blocks.counts)]
        self._firsts_array = np.array(self.firsts)
        self._announced: deque[tuple[Any, ...]] = deque(maxlen=_WINDOWS_CACHED)
        contents = [
            (index.digest, file.partition) for file, index in zip(blocks.files, blocks.indexes, strict=True)
        ]
        self.fingerprint = digest(contents, window if self._windows.count > 1 else 0)
        if (needed := min(blocks.cached_bytes, _WINDOWS_CACHED * window)) > self.cache.limit_bytes:
            raise UsageError(
                f"these files need {-(-needed >> 20)} MB of the feed's cache, which holds "
                f"{self.cache.limit_bytes >> 20}: raise GRADWIRE_CACHE_MB, or cut window_bytes to a third"
            )

    def __len__(self) -> int:
        return self.firsts[-1]

    def __getitem__(self, index: int) -> Any:
        number = bisect.bisect_right(self.firsts, index) - 1
        return self.samples(number, index - self.firsts[number], 1)[0]

    def samples(self, number: int, offset: int, count: int) -> list[Any]:
        """Consecutive ones, of one block."""
        samples: list[Any] = []
        for data in self.reader.read(number, offset, count):
            try:
                record = self._decoders[number](data)
            except ValueError as error:
                place = self.describe(self.firsts[number] + offset + len(samples))
                raise DamagedError(f"cannot read {place}: {error}") from None
            samples.append(record if self.transform is None else self.transform(record))
        return samples

    def load(self, indices: list[int]) -> list[Any]:
        found = self._firsts_array.searchsorted(indices, "right") - 1
        numbers, decoders = found.tolist(), self._decoders
        records = self.reader.gather(numbers, (indices - self._firsts_array[found]).tolist())
        return [decoders[number](data) for number, data in zip(numbers, records, strict=True)]

    def indices(self, task: Task) -> NDArray[np.int64]:
        self.fetch_ahead(self._windows, task)
        return self._windows.indices(task)

    def fetch_ahead(self, windows: Windows, task: Task) -> None:
        """`windows` is ours, or another over the same blocks."""
        order = (task.shuffle, task.seed, task.epoch, windows.window_of(task)) if windows.count > 1 else ()
        if (announcement := (os.getpid(), *order)) not in self._announced:
            self._announced.append(announcement)
            self.reader.fetch_ahead(windows.blocks_from(task))

    def describe(self, index: int) -> str:
        number = bisect.bisect_right(self.firsts, index) - 1
        file = self.blocks.files[self.blocks.file_numbers[number]]
        place = self.reader.place(number, index - self.firsts[number])
        return f"a record of {file}" if place is None else f"{self._place_unit} {place} of {file}"


def _with_partition(decode: Callable[[bytes], Record], partition: Record, data: bytes) -> Record:
    record = decode(data)
    for key, value in partition.items():
        record.setdefault(key, value)
    return record


class FileBlocks:
    """The blocks of all files that have records, by number. Building it indexes the files that need it."""

    def __init__(self, files: list[File], form: Format, window_bytes: int, cache: Cache) -> None:
        self._format, self._window_bytes, self._cache = form, window_bytes, cache
        self._selection = f"{digest(form.selection):x}"
        keys = [self._key_of(file) for file in files]
        indexed = [
            each for each in zip(files, keys, self._indexes(files, keys), strict=True) if each[2].blocks
        ]
        self.files = [form.selected(file) for file, _, _ in indexed]
        self._keys = [key for _, key, _ in indexed]
        self.indexes = [index for _, _, index in indexed]
        self.file_numbers = [number for number, index in enumerate(self.indexes) for _ in index.blocks]
        self._first_blocks = [0, *itertools.accumulate(len(index.blocks) for index in self.indexes)]
        self.counts: Sequence[int] = [block.records for index in self.indexes for block in index.blocks]
        self.sizes = [block.nbytes for index in self.indexes for block in index.blocks]
        self.cached_bytes = sum(size for number, size in enumerate(self.sizes) if not self.home(number))

    def key(self, number: int) -> str:
        file_number = self.file_numbers[number]
        return self._block_key(self._keys[file_number], number - self._first_blocks[file_number])

    def home(self, number: int) -> File | None:
        file, index = self.files[self.file_numbers[number]], self.indexes[self.file_numbers[number]]
        return file if self._format.stays_in_place(file, index) else None

    def fill(self, number: int, beat: Beat) -> None:
        file_number = self.file_numbers[number]
        index = self.indexes[file_number]
        block = index.blocks[number - self._first_blocks[file_number]]
        with BlockWriter(self._cache, self.key(number), is_in_place=bool(self.home(number))) as writer:
            self._format.fill(self.files[file_number], index, block, writer, beat)

    def _key_of(self, file: File) -> str:
        identity = self._format.name, address_of(file.location), file.entry[1:], self._window_bytes
        return xxhash.xxh3_128_hexdigest(ascii(identity).encode())

    def _block_key(self, file_key: str, number: int) -> str:
        return f"{file_key}-{self._selection}-{number}"

    def _indexes(self, files: list[File], keys: list[str]) -> list[FileIndex]:
        kept = {key: self._cache.index(key) for key in keys}
        if missing := {key: file for key, file in zip(keys, files, strict=True) if kept[key] is None}:
            sizes = {key: file.entry.size for key, file in missing.items()}
            with Progress(f"indexing {len(missing)} files", sizes) as progress:
                # The processes of a host first take the files that no other has, and then wait for the rest.
                for wait in (False, True):
                    index = partial(self._index, kept=kept, progress=progress, wait=wait)
                    parallel_map(
                        index, [item for item in missing.items() if not kept[item[0]]], _INDEXING_THREADS
                    )
        return [FileIndex([Block(*block) for block in kept[key][0]], *kept[key][1:]) for key in keys]

    def _index(self, item: tuple[str, File], kept: dict[str, Any], progress: "Progress", wait: bool) -> None:
        key, file = item

        def new_block(number: int, is_in_place: bool) -> BlockWriter:
            return BlockWriter(self._cache, self._block_key(key, number), is_in_place=is_in_place)

        def is_done() -> bool:
            kept[key] = self._cache.index(key)
            return kept[key] is not None

        def scan(beat: Beat) -> None:
            def on_read(nbytes: int) -> None:
                beat(nbytes)
                progress.advance_part(key, nbytes)

            kept[key] = self._format.index(file, self._window_bytes, new_block, on_read)
            self._cache.keep_index(key, kept[key])

        self._cache.once(key, is_done, scan, wait)
        if kept[key] is not None:
            progress.advance_part(key, file.entry.size)


class Progress(ProgressBar):
    """A bar on a terminal, and otherwise a line in the log now and then."""

    def __init__(self, label: str, sizes: dict[str, int]) -> None:
        self._unread = sizes
        super().__init__(label, sum(self._unread.values()))
        is_terminal = sys.stderr and sys.stderr.isatty()
        self._report_at = float("inf") if is_terminal else time.monotonic() + _REPORT_EVERY_S

    def __enter__(self) -> "Progress":
        return self

    def advance_part(self, key: str, nbytes: int) -> None:
        nbytes = min(nbytes, self._unread[key])
        self._unread[key] -= nbytes
        self.advance(nbytes)
        if time.monotonic() > self._report_at:
            self._report_at = time.monotonic() + _REPORT_EVERY_S
            _log.warning("%s, once for this host: %.0f%%", self._label, 100 * self._done / (self.total or 1))
