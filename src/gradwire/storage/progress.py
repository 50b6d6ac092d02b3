"""A progress bar that appears only when a transfer turns out to be long."""

from __future__ import annotations

import sys
import threading
import time
from typing import Any

QUIET_S = 2.0


class ProgressBar:
    """Counts the bytes of one transfer, from any thread, and shows them if standard error is a terminal."""

    def __init__(self, label: str, total: int | None = None) -> None:
        self.total = total
        self._label = label
        self._done = 0
        self._show_at = time.monotonic() + QUIET_S if sys.stderr and sys.stderr.isatty() else float("inf")
        self._lock = threading.Lock()
        self._bar: Any = None

    def advance(self, count: int) -> None:
        with self._lock:
            self._done += count
            if self._bar is None and time.monotonic() >= self._show_at:
                self._bar = _start_bar(self._label)
            if self._bar is not None:
                self._bar.update(self._bar.task_ids[0], completed=self._done, total=self.total)

    def __enter__(self) -> ProgressBar:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._show_at = float("inf")
            if self._bar is not None:
                self._bar.stop()
                self._bar = None


def _start_bar(label: str) -> Any:
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        redirect_stdout=False,
        redirect_stderr=False,
        transient=True,
    )
    bar.add_task(label, total=None)
    bar.start()
    return bar
