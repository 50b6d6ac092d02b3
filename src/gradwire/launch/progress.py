"""Shows a job's progress while it runs, and its breakdown and verdict when it has ended."""

import contextlib
import os
import shlex
import stat
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from rich.cells import set_cell_size

from gradwire.job.recording import RecordingOptions
from gradwire.launch.output import Console, ProcessOutput, terminal_size
from gradwire.runtime.threads import Background
from gradwire.trace.progress import KEY_PREFIX, Progress
from gradwire.trace.records import Window
from gradwire.trace.runs import new_run_name
from gradwire.trace.summary import duration, printable, rate, summarize
from gradwire.trace.verdict import Worker

_POLL_S = 0.25
# In a pipe, the pause between lines doubles from the first of these to the second.
_FIRST_LINE_S, _LONGEST_PAUSE_S = 5.0, 60.0
_RECENT_REPORTS = 8

# The values in the coordinator's store whose keys start with a prefix.
Peek = Callable[[str], Iterable[Any]]


class ProgressMonitor:
    """Writes only to stderr, and nothing for a job without optimizer steps.

    Leave its `with` block after the processes' last output, and before printing why a job failed.
    """

    def __init__(self, console: Console, environment: Mapping[str, str]) -> None:
        options = RecordingOptions.from_environment({**os.environ, **environment})
        self._options = replace(options, run_name=new_run_name())
        # For every worker, above the user's variables.
        self.environment = self._options.to_environment()
        self._console = console
        self._line = _StatusLine(console) if _has_terminal(console) else None
        self._peek: Peek = lambda prefix: ()
        self._thread: Background[None] | None = None
        self._ended = threading.Event()
        # The latest few reports of each process that there has been, and which of them hold a rank now.
        self._reports: dict[str, deque[Progress]] = {}
        self._present: list[deque[Progress]] = []

    def __enter__(self) -> "ProgressMonitor":
        return self

    def watch(self, peek: Peek) -> None:
        if self._options.record and self._options.progress:
            self._peek = peek
            self._thread = Background("progress", self._run)

    def __exit__(self, *exception: object) -> None:
        self._ended.set()
        if self._thread is not None:
            self._thread.join(5)
        self._poll()
        if self._line is not None:
            self._line.remove()
        for line in self._closing_lines():
            self._console.note(line)

    def _run(self) -> None:
        pause_s, due = _FIRST_LINE_S, None
        while not self._ended.wait(_POLL_S):
            is_news = self._poll()
            if not self._present:
                continue
            if self._line is not None:
                self._line.draw(f"gradwire: {self._status()}")
            elif due is None:
                due = time.monotonic() + pause_s
            elif is_news and time.monotonic() >= due:
                self._console.note(self._status())
                pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
                due = time.monotonic() + pause_s

    def _poll(self) -> bool:
        is_news, present = False, []
        for progress in sorted(map(Progress.unpack, self._peek(KEY_PREFIX)), key=lambda found: found.rank):
            if not progress.total.duration_s:
                continue
            reports = self._reports.setdefault(progress.identity, deque(maxlen=_RECENT_REPORTS))
            if reports and reports[-1].total.steps == progress.total.steps:
                reports[-1] = progress
            else:
                reports.append(progress)
                is_news = True
            present.append(reports)
        self._present = present or self._present  # the store is empty at the start of a generation
        return is_news

    def _status(self) -> str:
        recent = [_since(reports) for reports in self._present]
        whole, first = sum(recent, Window()), self._present[0][-1]
        parts = [f"step {first.total.step:,}", f"{duration(whole.duration_s / whole.steps)} each"]
        if whole.samples:
            parts.append(f"{rate(sum(own.samples / own.duration_s for own in recent))} samples/s")
        parts += [f"{printable(name)} {value:.4g}" for name, value in first.metrics.items()]
        return ", ".join(parts)

    def _closing_lines(self) -> list[str]:
        latest = [reports[-1] for reports in self._reports.values()]
        workers: dict[int, Worker] = {}
        facts: dict[str, Any] = {}
        for progress in latest:
            earlier = workers[progress.rank].total if progress.rank in workers else Window()
            workers[progress.rank] = Worker(progress.rank, progress.host, earlier + progress.total)
            facts.update(progress.facts)
        recoveries = max((progress.recoveries for progress in latest), default=0)
        lines = summarize(list(workers.values()), facts, recoveries)
        if folder := next((progress.folder for progress in latest if progress.folder), None):
            nearby = os.path.relpath(folder) if _is_below_here(folder) else folder
            lines.append(f"for plots and a trace: gradwire report {printable(shlex.quote(nearby))}")
        return lines


class _StatusLine(ProcessOutput):
    """The terminal's last line, for as long as worker 0 has no progress bar or prompt there."""

    def __init__(self, console: Console) -> None:
        super().__init__(console, "stderr", str, live=True, copy=None)
        self._text = ""

    def unfinished_line(self) -> bytes:
        # A line that wrapped could not be erased.
        columns = (terminal_size("stderr") or (0,))[0] or 80
        return set_cell_size(self._text, columns - 1).rstrip().encode(errors="replace")

    def draw(self, text: str) -> None:
        self._text = text
        self._console.offer(self)

    def remove(self) -> None:
        if self._text:
            self._console.write_lines(self, "stderr", b"")


def _since(reports: deque[Progress]) -> Window:
    """The steps, samples and time between a process's oldest kept report and its latest."""
    old, new = reports[0].total, reports[-1].total
    if new.duration_s <= old.duration_s:
        return new
    seconds = {phase: spent - old.seconds[phase] for phase, spent in new.seconds.items()}
    return Window(steps=new.steps - old.steps, samples=new.samples - old.samples, seconds=seconds)


def _has_terminal(console: Console) -> bool:
    """What goes through `| tee` reaches the terminal at a moment that we cannot know."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        if stat.S_ISFIFO(os.fstat(sys.stdout.fileno()).st_mode):
            return False
    return console.is_terminal("stderr") and os.environ.get("TERM") != "dumb"


def _is_below_here(folder: str) -> bool:
    with contextlib.suppress(OSError):
        return folder.startswith(os.getcwd() + os.sep)
    return False
