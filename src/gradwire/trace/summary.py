"""A run's figures in words, for the launcher and for `gradwire report`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from gradwire.trace.records import PHASES, Window
from gradwire.trace.verdict import Worker, judge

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


def samples_per_second(totals: Sequence[Window]) -> float:
    """Of the whole job. A worker that took part only for a while counts for that while."""
    longest_s = max(total.duration_s for total in totals)
    return sum(total.samples for total in totals) / longest_s if longest_s else 0.0


def summarize(workers: Sequence[Worker], facts: Mapping[str, Any], recoveries: int) -> list[str]:
    """The pace, the breakdown and the verdict. Nothing if no worker has taken two steps."""
    totals = [worker.total for worker in workers if worker.total.steps and worker.total.duration_s]
    if not totals:
        return []
    whole = sum(totals, Window())
    pace = [
        f"{max(total.step for total in totals):,} steps in {duration(max(t.duration_s for t in totals))}",
        f"{duration(whole.duration_s / whole.steps)} each",
    ]
    if whole.samples:
        pace.append(f"{rate(samples_per_second(totals))} samples/s")
    if whole.moved_bytes:
        pace.append(f"{size(whole.moved_bytes / whole.steps)} moved per step and worker")
    if recoveries:
        pace.append(f"{recoveries} {'recovery' if recoveries == 1 else 'recoveries'}")
    shares = [
        f"{phase} {whole.seconds[phase] / whole.duration_s:.0%}" for phase in PHASES if whole.seconds[phase]
    ]
    return [", ".join(pace), ", ".join(shares), printable(str(judge(workers, facts)))]
