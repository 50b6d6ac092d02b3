"""Appends to one process's file of records, and keeps it small."""

import math
import os
from pathlib import Path

from gradwire.trace.records import Header, Records, merge_points, merge_windows

MAX_BYTES = 4 << 20
_MAX_ENTRIES = 2048


class RecordFile:
    """For one thread. Every method may raise `OSError`.

    A file that passes `MAX_BYTES` is replaced, in one rename, by a coarser one of at most half that size.
    So a long run loses resolution, evenly, but neither its beginning nor its totals.
    """

    def __init__(self, path: Path, header: Header) -> None:
        self.path = path
        opening = Records(header).encode()
        with path.open("xb") as file:
            file.write(opening)
        self._size = len(opening)

    def append(self, records: Records) -> None:
        data = records.encode()
        with self.path.open("ab") as file:
            file.write(data)
        self._size += len(data)
        if self._size > MAX_BYTES:
            self._shrink()

    def _shrink(self) -> None:
        records, entries = Records.read(self.path), _MAX_ENTRIES
        while len(data := _coarsened(records, entries).encode()) > MAX_BYTES // 2 and entries > 1:
            entries //= 2
        draft = self.path.with_suffix(".draft")
        draft.write_bytes(data)
        os.replace(draft, self.path)
        self._size = len(data)


def _coarsened(records: Records, entries: int) -> Records:
    """With about `entries` windows and points of each metric, at most."""
    windows = records.windows
    if len(windows) > entries:
        windows = merge_windows(windows, sum(window.duration_s for window in windows) / entries)
    metrics = {
        name: merge_points(points, math.ceil(sum(point.weight for point in points) / entries))
        for name, points in records.metrics.items()
    }
    return Records(
        records.header, records.facts, windows, metrics, records.recoveries[-entries:], records.census
    )
