"""Writes events in Chrome's trace format, which Perfetto and chrome://tracing open."""

import json
import logging
import os
import threading
import time
from collections.abc import Iterable, Sequence
from typing import Any

from gradwire.errors import UsageError

_log = logging.getLogger("gradwire")

FORMAT_VERSION = 1
# Unnamed calls could otherwise add rows without end. A forgotten row appears again under the same name.
_REMEMBERED_ROWS = 65536
_END = b"\n]\n"

# A name, a start and a stop, in the seconds of `time.monotonic`.
Phase = tuple[str, float, float]


class Timeline:
    """Replaces the file at `path`. Safe from any thread.

    Each write overwrites the closing bracket and ends with a new one, so the file is complete JSON between
    any two calls, and so also after a crash. A full disk ends the timeline with a warning, never the job.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._rows: dict[str, int] = {}
        self._row_count = 0
        self._origin = time.monotonic()
        opening = [
            _label(0, start_time_since_epoch_in_micros=time.time_ns() // 1000, version=FORMAT_VERSION),
        ]
        text = f"[\n{_lines(opening)}".encode()
        self._offset = len(text)
        try:
            with open(path, "wb") as file:
                file.write(text + _END)
            self._descriptor: int | None = os.open(path, os.O_WRONLY)
        except OSError as error:
            raise UsageError(
                f"cannot write the timeline {os.fspath(path)!r}: {error.strerror}; choose another path"
            ) from None

    def record(self, rows: Iterable[str], phases: Sequence[Phase]) -> None:
        """Shows the phases on each of the rows."""
        with self._lock:
            events = []
            for row in rows:
                if row not in self._rows:
                    if len(self._rows) >= _REMEMBERED_ROWS:
                        self._rows.clear()
                    self._row_count += 1
                    self._rows[row] = self._row_count
                    events.append(_label(self._row_count, name=row))
                for name, start, stop in phases:
                    begins = self._micros(start)
                    span = {"ts": begins, "dur": self._micros(stop) - begins}
                    events.append({"ph": "X", "name": name, "pid": self._rows[row], "tid": 0, **span})
            self._append(events)

    def mark(self, name: str, at: float) -> None:
        """Draws a line across all rows."""
        with self._lock:
            self._append([{"ph": "i", "name": name, "pid": 0, "tid": 0, "ts": self._micros(at), "s": "g"}])

    def close(self) -> None:
        """Later events are dropped."""
        with self._lock:
            self._release()

    def _micros(self, at: float) -> int:
        return max(0, round((at - self._origin) * 1e6))

    def _append(self, events: Sequence[dict[str, Any]]) -> None:
        if self._descriptor is None or not events:
            return
        text = f",\n{_lines(events)}".encode()
        try:
            if os.pwrite(self._descriptor, text + _END, self._offset) < len(text + _END):
                os.ftruncate(self._descriptor, self._offset + len(_END))
                os.pwrite(self._descriptor, _END, self._offset)
                raise OSError("the disk is full")
        except OSError as error:
            _log.warning("gradwire: the timeline %s ends here: %s", self._path, error)
            self._release()
        self._offset += len(text)

    def _release(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)


def _label(row: int, **details: Any) -> dict[str, Any]:
    return {"ph": "M", "name": "process_name", "pid": row, "args": {"name": "timeline", **details}}


def _lines(events: Iterable[dict[str, Any]]) -> str:
    return ",\n".join(map(json.dumps, events))
