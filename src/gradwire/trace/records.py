"""What one worker process records, and its file: JSON Lines, described in `docs/formats.md`.

Each line stands alone, so a file that a crash has cut short loses only its last line. Times of day are
seconds since 1970 by the worker's own clock.
"""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from gradwire.errors import UsageError

FORMAT_VERSION = 1
PHASES = ("data", "compute", "communication", "optimizer", "checkpoint", "recovery")


class Span(NamedTuple):
    name: str  # a phase, or "step"
    start: float
    seconds: float


@dataclass
class Window:
    """Some steps in a row, or the sum of any windows. `spans` show its first step in detail."""

    start: float = 0.0
    step: int = 0  # the number of its last one
    steps: int = 0
    samples: int = 0
    moved_bytes: int = 0
    transfer_s: float = 0.0
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))
    spans: Sequence[Span] = ()

    @property
    def duration_s(self) -> float:
        return sum(self.seconds.values())

    def __add__(self, later: "Window") -> "Window":
        first = self if self.steps else later
        return Window(
            first.start,
            later.step if later.steps else self.step,
            self.steps + later.steps,
            self.samples + later.samples,
            self.moved_bytes + later.moved_bytes,
            self.transfer_s + later.transfer_s,
            {phase: self.seconds[phase] + later.seconds[phase] for phase in PHASES},
            first.spans,
        )

    def pack(self) -> dict[str, Any]:
        return {
            "start": round(self.start, 6),
            "step": self.step,
            "steps": self.steps,
            "samples": self.samples,
            "moved_bytes": self.moved_bytes,
            "transfer_s": round(self.transfer_s, 6),
            "seconds": {phase: round(self.seconds[phase], 6) for phase in PHASES if self.seconds[phase] > 0},
            "spans": [
                [name, round(start - self.start, 6), round(seconds, 6)] for name, start, seconds in self.spans
            ],
        }

    @classmethod
    def unpack(cls, packed: Mapping[str, Any]) -> "Window":
        start = _finite(packed["start"])
        return cls(
            start,
            int(packed["step"]),
            int(packed["steps"]),
            int(packed["samples"]),
            int(packed["moved_bytes"]),
            _finite(packed["transfer_s"]),
            {phase: _finite(packed["seconds"].get(phase, 0)) for phase in PHASES},
            [Span(str(name), start + _finite(at), _finite(length)) for name, at, length in packed["spans"]],
        )


class Point(NamedTuple):
    """The mean of `weight` values of one metric, the last of which was logged at `step`."""

    step: int
    value: float
    weight: int = 1


@dataclass
class Recovery:
    start: float
    seconds: float
    step: int  # the last one before the failure
    cause: str


class TableCounts(NamedTuple):
    """A growing table's rows on all shards. Only a bounded one counts the other two, from its creation."""

    name: str
    rows: int
    admissions: int | None
    evictions: int | None


class Census(NamedTuple):
    """A job's growing tables at one time."""

    time: float
    tables: list[TableCounts]


@dataclass
class Header:
    rank: int
    workers: int
    host: str
    pid: int
    start: float
    command: str


@dataclass
class Records:
    """A whole file, or what is to be added to one."""

    header: Header | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    windows: list[Window] = field(default_factory=list)
    metrics: dict[str, list[Point]] = field(default_factory=dict)
    recoveries: list[Recovery] = field(default_factory=list)
    census: Census | None = None  # the latest

    def encode(self) -> bytes:
        return "".join(
            json.dumps(line, separators=(",", ":"), allow_nan=False) + "\n" for line in self._lines()
        ).encode()

    def _lines(self) -> Iterator[dict[str, Any]]:
        if self.header is not None:
            yield {"kind": "header", "version": FORMAT_VERSION, **asdict(self.header)}
        if self.facts:
            yield {"kind": "facts", "facts": self.facts}
        for recovery in self.recoveries:
            yield {"kind": "recovery", **asdict(recovery)}
        if self.census is not None:
            yield {"kind": "tables", **self.census._asdict()}
        for window in self.windows:
            yield {"kind": "window", **window.pack()}
        for name, points in self.metrics.items():
            # JSON has no NaN, and a loss that became one is what a reader looks for.
            packed = [[at, value if math.isfinite(value) else str(value), n] for at, value, n in points]
            yield {"kind": "metric", "name": name, "points": packed}

    @classmethod
    def read(cls, path: Path) -> "Records":
        """Skips lines that are damaged or of an unknown kind. Refuses a file of a later version."""
        records = cls()
        with path.open("rb") as file:
            for text in file:
                try:
                    line = json.loads(text)
                    if line["kind"] == "header" and line["version"] > FORMAT_VERSION:
                        break
                    records._take(line)
                except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
                    continue
            else:
                return records
        raise UsageError(
            f"{path} has version {line['version']} of the records' format, and this gradwire reads up to "
            f"{FORMAT_VERSION}: upgrade gradwire"
        )

    def _take(self, line: Mapping[str, Any]) -> None:
        kind = line["kind"]
        if kind == "header":
            rank, workers, pid = int(line["rank"]), int(line["workers"]), int(line["pid"])
            start = _finite(line["start"])
            self.header = Header(rank, workers, str(line["host"]), pid, start, str(line["command"]))
        elif kind == "facts":
            self.facts.update(line["facts"])
        elif kind == "window":
            self.windows.append(Window.unpack(line))
        elif kind == "recovery":
            start, seconds = _finite(line["start"]), _finite(line["seconds"])
            self.recoveries.append(Recovery(start, seconds, int(line["step"]), str(line["cause"])))
        elif kind == "tables":
            tables = [
                TableCounts(str(name), int(rows), *(None if n is None else int(n) for n in counts))
                for name, rows, *counts in line["tables"]
            ]
            self.census = Census(_finite(line["time"]), tables)
        elif kind == "metric":
            points = [Point(int(at), float(value), max(int(n), 1)) for at, value, n in line["points"]]
            self.metrics.setdefault(str(line["name"]), []).extend(points)


def merge_windows(windows: Iterable[Window], duration_s: float) -> list[Window]:
    """Joins neighbours until each is `duration_s` long. All sums stay what they were."""
    merged: list[Window] = []
    for window in windows:
        if merged and merged[-1].duration_s < duration_s:
            merged[-1] += window
        else:
            merged.append(window)
    return merged


def merge_points(points: Iterable[Point], weight: int) -> list[Point]:
    """Averages neighbours until each stands for `weight` values."""
    merged: list[Point] = []
    total, count, step = 0.0, 0, 0
    for step, value, own_weight in points:
        total, count = total + value * own_weight, count + own_weight
        if count >= weight:
            merged.append(Point(step, value if count == own_weight else total / count, count))
            total, count = 0.0, 0
    if count:
        merged.append(Point(step, total / count, count))
    return merged


def _finite(value: Any) -> float:
    if not math.isfinite(number := float(value)):
        raise ValueError(value)
    return number
