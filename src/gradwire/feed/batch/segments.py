"""Shared memory that carries batches from a feeder to a reader on its host.

A segment has one owner at a time. The feeder owns it until it sends the segment's number in a batch, and
again once the reader has sent that number back. The socket orders those messages with the writes between
them, so neither side needs a lock or a fence.
"""

import itertools
import threading
import weakref
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np

from gradwire.feed.batch.codec import Classes, EncodedBatch, decode
from gradwire.wire import SharedMemory

# Below this, the socket itself is as fast.
SHARED_FROM_BYTES = 32 << 10
# Below this, a copy costs less than the bookkeeping of a loan.
_LENT_FROM_BYTES = 512 << 10
# Each segment costs file descriptors, and a script may keep every batch.
_MAX_LOANS = 32


class SegmentWriter:
    """A feeder's segments for one reader. Reusing them spares both sides their page faults."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._free: dict[int, SharedMemory] = {}
        self._sent: dict[int, SharedMemory] = {}
        self._dropped: list[int] = []

    def take_back(self, numbers: Iterable[int], spares: int) -> None:
        for number in numbers:
            self._free[number] = self._sent.pop(number)
        while len(self._free) > spares:
            self._drop(min(self._free, key=lambda number: self._free[number].nbytes))

    def write(self, encoded: EncodedBatch) -> tuple[int, list[int]]:
        """The number of the segment that now holds the batch, and its descriptor if the reader lacks it."""
        fitting = [number for number, segment in self._free.items() if segment.nbytes >= encoded.nbytes]
        if fitting:
            number, descriptors = fitting[-1], []  # the latest is likeliest to be in the cache
            segment = self._free.pop(number)
        else:
            if self._free:
                self._drop(next(iter(self._free)))
            # Pages that are never touched cost nothing, and the room lets batches vary in size.
            segment = SharedMemory.create(encoded.nbytes * 3 // 2, "batch")
            number, descriptors = next(self._numbers), [segment.descriptor]
        try:
            encoded.write(segment.view)
        except BaseException:
            segment.close()
            if not descriptors:
                self._dropped.append(number)
            raise
        self._sent[number] = segment
        return number, descriptors

    def dropped(self) -> list[int]:
        """The segments given up since the last call, for the reader to unmap."""
        dropped, self._dropped = self._dropped, []
        return dropped

    def _drop(self, number: int) -> None:
        self._free.pop(number).close()
        self._dropped.append(number)


class Loans:
    """Counts the batches of one feed that still live in a feeder's segments."""

    def __init__(self) -> None:
        self._room = threading.BoundedSemaphore(_MAX_LOANS)
        # A finalizer can interrupt any code, so it must take no lock.
        self.ended: deque[None] = deque()

    def grant(self) -> bool:
        try:
            self.ended.pop()
        except IndexError:
            return self._room.acquire(blocking=False)
        return True


class SegmentReader:
    """A reader's mappings of one feeder's segments."""

    def __init__(self, loans: Loans) -> None:
        self._loans = loans
        self._mapped: dict[int, SharedMemory] = {}
        self._returned: deque[int] = deque()

    def forget(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._mapped.pop(number).close()

    def read(self, number: int, nbytes: int, descriptors: list[int], outline: bytes, classes: Classes) -> Any:
        """The batch. A large one stays in its segment, which goes back when its last tensor is freed."""
        if number not in self._mapped:
            self._mapped[number] = SharedMemory(descriptors.pop(0))
        block = np.frombuffer(self._mapped[number].view, np.uint8, nbytes)
        if nbytes >= _LENT_FROM_BYTES and self._loans.grant():
            weakref.finalize(block, _end_loan, self._loans, self._returned, number).atexit = False
            return decode(outline, block, classes)
        batch = decode(outline, block, classes, copy=True)
        self._returned.append(number)
        return batch

    def returned(self) -> list[int]:
        """The segments freed since the last call, for the feeder to reuse."""
        return [self._returned.popleft() for _ in range(len(self._returned))]


def _end_loan(loans: Loans, returned: deque[int], number: int) -> None:
    returned.append(number)
    loans.ended.append(None)
