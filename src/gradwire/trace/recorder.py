"""Takes a worker's records off the training thread: to its file, to TensorBoard and to the launcher."""

import contextlib
import logging
import os
import queue
import secrets
import shlex
import sys
import threading
import time
from collections import Counter, deque
from pathlib import Path
from typing import TYPE_CHECKING

from gradwire.errors import Error
from gradwire.job.recording import RecordingOptions
from gradwire.runtime.context import Stage, context
from gradwire.runtime.threads import Background
from gradwire.trace import runs
from gradwire.trace.meter import meter
from gradwire.trace.metrics import Metrics
from gradwire.trace.progress import KEY_PREFIX, Progress
from gradwire.trace.record_file import RecordFile
from gradwire.trace.records import Census, Header, Point, Records, Recovery, TableCounts, Window, merge_points
from gradwire.trace.tensorboard import EventFile, require_tensorboard
from gradwire.trace.torch_hooks import TorchHooks

if TYPE_CHECKING:
    from gradwire.membership import Member

_WRITE_INTERVAL_S = 0.5
_CLOSE_TIMEOUT_S = 5.0
_CRASH_TIMEOUT_S = 0.5  # the peers hear of the crash only afterwards
_NAME_TIMEOUT_S = 10.0
_MAX_UNWRITTEN = 4096
# A metric keeps this many values one by one. After n times as many, it keeps means of n + 1.
_EXACT_POINTS = 4096
_SHOWN_METRICS = 4

_log = logging.getLogger("gradwire")


class Recorder:
    """Makes no folder, and no thread, before the first step or metric.

    Nothing that goes wrong here reaches the script: an output that fails is given up with one warning.
    """

    def __init__(self, member: "Member", options: RecordingOptions) -> None:
        self.metrics = Metrics()
        self._member, self._options = member, options
        self._root = Path(options.runs_dir).expanduser().absolute()  # the script may change its folder later
        self._pid = os.getpid()
        self._unwritten: deque[Window | Recovery] = deque(maxlen=_MAX_UNWRITTEN)
        self._thread: Background[None] | None = None
        # An event to set after the next write, or None to end the thread.
        self._requests: queue.SimpleQueue[threading.Event | None] = queue.SimpleQueue()

        # Used only by the thread.
        self._run_name = options.run_name
        self._progress: Progress | None = None
        self._file: RecordFile | None = None
        self._events: EventFile | None = None
        self._logged: Counter[str] = Counter()
        self._tables: list[TableCounts] = []
        self._touched_at = 0.0

    def add(self, record: Window | Recovery) -> None:
        self._unwritten.append(record)
        self.metrics.collect()
        self.wake()

    def wake(self) -> None:
        if self._thread is None and self._pid == os.getpid():
            self._thread = Background("records", self._write_until_closed)

    def flush(self, timeout_s: float) -> None:
        """Writes all that there is, unless the GPU or the disk takes longer than this for its part."""
        if self._pid != os.getpid():
            return
        with contextlib.suppress(RuntimeError):  # a broken GPU must not cost the last steps
            self.metrics.drain(timeout_s)
        with contextlib.suppress(RuntimeError):  # from 3.12, no thread can start while Python ends
            meter.cut()
        if self._thread is not None and self._thread.is_running:
            self._requests.put(written := threading.Event())
            written.wait(timeout_s)
        else:
            self._write()

    def close(self) -> None:
        self.flush(_CLOSE_TIMEOUT_S)
        self._requests.put(None)

    def _write_until_closed(self) -> None:
        written: threading.Event | None = threading.Event()
        while written is not None:
            self._write()
            written.set()
            with contextlib.suppress(queue.Empty):
                written = self._requests.get(timeout=_WRITE_INTERVAL_S)

    def _write(self) -> None:
        records = self._take_unwritten()
        if not (records.windows or records.metrics or records.recoveries or records.census):
            self._touch_file()
            return
        progress = self._progress
        if progress is None or progress.rank != self._member.settings.rank:  # a resize may renumber us
            progress = self._progress = self._open()
        if (facts := self._facts()) != progress.facts:
            records.facts = progress.facts = facts
        progress.total = sum(records.windows, progress.total)
        progress.recoveries += len(records.recoveries)
        for name, points in records.metrics.items():
            shown = name.encode(errors="replace").decode()
            if shown in progress.metrics or len(progress.metrics) < _SHOWN_METRICS:
                progress.metrics[shown] = points[-1].value
        self._append(records)
        file = self._file
        progress.folder = None if file is None else os.fsencode(file.path.parent).decode(errors="replace")
        if self._member.settings.coordinator is not None:
            with contextlib.suppress(Error):
                self._member.put(f"{KEY_PREFIX}{progress.rank}", progress.pack())

    def _take_unwritten(self) -> Records:
        records, ready = Records(), self.metrics.ready
        for _ in range(len(self._unwritten)):
            record = self._unwritten.popleft()
            if isinstance(record, Window):
                records.windows.append(record)
            else:
                records.recoveries.append(record)
        for _ in range(len(ready)):
            name, step, value = ready.popleft()
            records.metrics.setdefault(name, []).append(Point(step, value))
        for name, points in records.metrics.items():
            exact = max(_EXACT_POINTS - self._logged[name], 0)
            self._logged[name] += len(points)
            points[exact:] = merge_points(points[exact:], 1 + self._logged[name] // _EXACT_POINTS)
        tables = list(meter.tables.copy().values())  # other threads write to it
        if tables != self._tables and self._thread is not None and self._member.settings.rank == 0:
            self._tables, records.census = tables, Census(time.time(), tables)
        return records

    def _facts(self) -> dict[str, object]:
        settings = self._member.settings
        return {
            "workers": settings.workers,
            "servers": settings.servers,
            "feeders": settings.feeders,
            "one_host": settings.local_size == settings.workers,
            **meter.facts,
        }

    def _open(self) -> Progress:
        settings = self._member.settings
        identity, self._file, self._events = secrets.token_hex(4), None, None
        self._run_name = self._run_name or self._agree_on_name()
        command = shlex.join(sys.argv)[:1000]
        header = Header(settings.rank, settings.workers, settings.host, self._pid, time.time(), command)
        try:
            folder = runs.make_run_folder(self._root, self._run_name)
            self._file = RecordFile(folder / f"worker-{settings.rank}-{identity}.jsonl", header)
            if settings.local_rank == 0 and self._options.keep_runs:
                runs.remove_old_runs(self._root, self._options.keep_runs)
            if self._options.tensorboard:
                self._events = EventFile(folder / runs.TENSORBOARD_FOLDER / f"worker-{settings.rank}")
        except (OSError, ImportError) as error:
            self._warn("records" if self._file is None else "TensorBoard file", error)
        return Progress(identity, settings.rank, settings.host)

    def _agree_on_name(self) -> str:
        """Where no launcher has named the run, the first worker to record anything does."""
        name = runs.new_run_name()
        with contextlib.suppress(Error):
            if self._member.add("records/namers", 1) == 1:
                self._member.put("records/name", name)
            return str(self._member.get("records/name", _NAME_TIMEOUT_S))
        return name

    def _append(self, records: Records) -> None:
        try:
            if self._file is not None:
                self._file.append(records)
        except OSError as error:
            self._file = None
            self._warn("records", error)
        try:
            if self._events is not None:
                self._events.append(records)
        except OSError as error:
            self._events = None
            self._warn("TensorBoard file", error)

    def _touch_file(self) -> None:
        """Keeps other runs from taking a stalled one for finished, and removing it."""
        if self._file is not None and time.monotonic() - self._touched_at > runs.QUIET_S / 10:
            self._touched_at = time.monotonic()
            with contextlib.suppress(OSError):
                os.utime(self._file.path)

    def _warn(self, what: str, error: Exception) -> None:
        _log.warning(
            "gradwire: %s trains on without its %s in %s: %s. GRADWIRE_RUNS_DIR chooses another folder",
            self._member.settings.label,
            what,
            self._root,
            getattr(error, "strerror", None) or error,
        )


def start(member: "Member") -> None:
    """Called by each `gw.init`. A process records one run, across all of them, until it exits."""
    if context.recorder is None and (options := RecordingOptions.from_environment()).record:
        if options.tensorboard:
            require_tensorboard()
        context.recorder = Recorder(member, options)
        meter.restart(context.recorder)
        context.part(TorchHooks).install()
        context.on_crash(Stage.RECORDS, _flush_on_crash)
        context.on_exit(Stage.RECORDS, stop)


def stop() -> None:
    recorder, context.recorder = context.recorder, None
    if recorder is not None:
        recorder.close()
        meter.restart(None)


def _flush_on_crash(error: BaseException) -> None:
    """The launcher may kill a worker as soon as it has reported an exception, and before it can exit."""
    if context.recorder is not None:
        context.recorder.flush(_CRASH_TIMEOUT_S)
