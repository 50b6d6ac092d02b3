"""A run's figures in words, for the launcher and for `gradwire report`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from gradwire.trace.records import TableCounts, Window
from gradwire.trace.verdict import Worker, judge, shares_of

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Users' text must not move a terminal's cursor."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def duration(seconds: float) -> str:
    if seconds >= 120:
        return f"{seconds / 3600:.1f} h" if seconds >= 7200 else f"{seconds / 60:.1f} min"
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{round(seconds * 1e3, 3):.3g} ms"


def size(nbytes: float) -> str:
    for unit in ("B", "KB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:.3g} TB"


def rate(per_second: float) -> str:
    return f"{per_second:,.0f}" if per_second >= 99.95 else f"{per_second:.3g}"


def describe_table(table: TableCounts) -> str:
    counts = {"rows": table.rows, "admissions": table.admissions, "evictions": table.evictions}
    listed = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count is not None)
    return f"table {printable(table.name)}: {listed}"


def summarize(workers: Sequence[Worker], facts: Mapping[str, Any], recoveries: int) -> list[str]:
    """The pace, the breakdown and the verdict. Nothing if no worker has taken two steps."""
    totals = [worker.total for worker in workers if worker.total.steps and worker.total.duration_s]
    if not totals:
        return []
    whole, longest = sum(totals, Window()), max(totals, key=lambda total: total.duration_s)
    pace = [
        f"{max(total.step for total in totals):,} steps in {duration(longest.duration_s)}",
        f"{duration(longest.duration_s / longest.steps)} each",
    ]
    if whole.samples:
        pace.append(f"{rate(whole.samples / longest.duration_s)} samples/s")
    if whole.moved_bytes:
        pace.append(f"{size(whole.moved_bytes / whole.steps)} moved per step and worker")
    if recoveries:
        pace.append(f"{recoveries} {'recovery' if recoveries == 1 else 'recoveries'}")
    shares = [f"{phase} {share:.0%}" for phase, share in shares_of(totals).items() if share]
    return [", ".join(pace), ", ".join(shares), printable(str(judge(workers, facts)))]
