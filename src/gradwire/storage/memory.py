"""Large buffers, on the kind of page that comes fastest. Getting pages costs more than filling them."""

from __future__ import annotations

import ctypes
import mmap
import time
from contextlib import suppress

import numpy as np

from gradwire.runtime.context import context

ALIGNMENT = 64  # as torch aligns its own tensors
_SPAN_BYTES = 8 << 20
# Huge pages usually come five times as fast as small ones. They come slower when the kernel must compact
# memory first, or a hypervisor has taken the free ones back. So they are timed, and dropped while slow.
_SLOW_BYTES_PER_S = 1e9
_SMALL_SPANS_AFTER_A_SLOW_ONE = 32


class _PageChoice:
    small_spans_left = 0  # threads may miscount, which costs only time


def aligned_block(size: int) -> np.ndarray:
    """Bytes from the heap, aligned as torch's own are, since some kernels round differently otherwise."""
    block = np.empty(size + ALIGNMENT, np.uint8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(block.data)) % ALIGNMENT
    return block[start : start + size]


def allocate(size: int) -> np.ndarray:
    """Aligned bytes of any content. Large ones go back to the system when they are freed."""
    if size < _SPAN_BYTES // 2:
        return aligned_block(size)
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError, AttributeError):  # where there are no transparent huge pages
        for start in range(0, size, _SPAN_BYTES):
            _choose_pages(mapping, start, min(_SPAN_BYTES, size - start))
    return np.frombuffer(mapping, np.uint8)


def _choose_pages(mapping: mmap.mmap, start: int, length: int) -> None:
    choice = context.part(_PageChoice)
    if choice.small_spans_left > 0:
        choice.small_spans_left -= 1
        mapping.madvise(mmap.MADV_NOHUGEPAGE, start, length)
        return
    mapping.madvise(mmap.MADV_HUGEPAGE, start, length)
    started = time.perf_counter()
    np.frombuffer(mapping, np.uint8, length, start)[:: mmap.PAGESIZE] = 0
    if length < _SLOW_BYTES_PER_S * (time.perf_counter() - started):
        choice.small_spans_left = _SMALL_SPANS_AFTER_A_SLOW_ONE
