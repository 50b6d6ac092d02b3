"""The records of all of a run's workers, read from its folder."""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from gradwire.errors import UsageError
from gradwire.trace.records import Header, Point, Records, Recovery, TableCounts, Window
from gradwire.trace.runs import list_runs, record_files
from gradwire.trace.summary import summarize
from gradwire.trace.verdict import Worker


class ProcessRecords(NamedTuple):
    """A rank has several, one after the other, if it was replaced."""

    header: Header
    records: Records


@dataclass(frozen=True)
class Run:
    folder: Path
    processes: list[ProcessRecords]  # by rank, then by age

    @classmethod
    def read(cls, path: Path) -> "Run":
        """`path` is a run's folder, or a folder of runs, whose newest is meant. The run may be live."""
        try:
            folder = path if record_files(path) else next(reversed(list_runs(path)), path)
            files = [Records.read(file) for file in record_files(folder)]
        except OSError as error:
            raise UsageError(f"cannot read {error.filename}: {error.strerror}") from None
        processes = [
            ProcessRecords(records.header, records) for records in files if records.header is not None
        ]
        if not processes:
            raise UsageError(
                f"found no records in {folder}. Give the folder that the launcher named; "
                "a job records nothing before its second optimizer step or its first gw.log"
            )
        return cls(folder, sorted(processes, key=lambda process: (process.header.rank, process.header.start)))

    @property
    def start(self) -> float:
        starts = [header.start for header, _ in self.processes]
        for _, records in self.processes:
            starts += [window.start for window in records.windows[:1]]
            starts += [recovery.start for recovery in records.recoveries[:1]]
        return min(starts)

    @property
    def facts(self) -> dict[str, Any]:
        by_age = sorted(self.processes, key=lambda process: process.header.start)
        return {name: value for _, records in by_age for name, value in records.facts.items()}

    def windows(self) -> dict[int, list[Window]]:
        by_rank: dict[int, list[Window]] = defaultdict(list)
        for header, records in self.processes:
            by_rank[header.rank] += [
                window for window in records.windows if window.steps and window.duration_s
            ]
        return by_rank

    def workers(self) -> list[Worker]:
        hosts = {header.rank: header.host for header, _ in self.processes}
        return [Worker(rank, hosts[rank], sum(own, Window())) for rank, own in self.windows().items() if own]

    def missing_workers(self) -> str | None:
        """A warning, if some workers' files are not here."""
        present = {header.rank for header, _ in self.processes}
        workers = min(header.workers for header, _ in self.processes)
        if len(present) >= workers:
            return None
        return (
            f"only {len(present)} of {workers} workers have records here. If the hosts share no folder, "
            f"copy each one's {self.folder.name}/worker-*.jsonl into this one"
        )

    def metrics(self) -> dict[str, dict[int, list[Point]]]:
        by_name: dict[str, dict[int, list[Point]]] = {}
        for header, records in self.processes:
            for name, points in records.metrics.items():
                by_name.setdefault(name, {}).setdefault(header.rank, []).extend(points)
        return by_name

    def recoveries(self) -> list[Recovery]:
        """Every worker records each one, so those that overlap are the same, as its first witness saw it."""
        merged: list[Recovery] = []
        own = [recovery for _, records in self.processes for recovery in records.recoveries]
        for recovery in sorted(own, key=lambda recovery: recovery.start):
            if merged and recovery.start < (last := merged[-1]).start + last.seconds:
                last.seconds = max(last.seconds, recovery.start + recovery.seconds - last.start)
            else:
                merged.append(replace(recovery))
        return merged

    def tables(self) -> list[TableCounts]:
        """The growing tables, when they were last counted."""
        censuses = [records.census for _, records in self.processes if records.census is not None]
        return max(censuses, key=lambda census: census.time).tables if censuses else []

    def summary(self) -> list[str]:
        return summarize(self.workers(), self.facts, len(self.recoveries()))
