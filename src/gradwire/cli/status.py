"""`gradwire status`."""

import json
import shlex
import time
from collections.abc import Sequence
from typing import Any

import click

from gradwire.errors import Error, UsageError
from gradwire.membership.status import read_status, read_statuses
from gradwire.trace.summary import printable


@click.command()
@click.argument("pid", type=click.IntRange(1, 2**31 - 1), required=False)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def status(pid: int | None, as_json: bool) -> None:
    """Show a running job: its processes and its past recoveries.

    Run this as the job's user, on the machine of its launcher. PID picks one of several launchers.
    """
    jobs = read_statuses() if pid is None else [read_status(pid)]
    if not jobs:
        raise Error("no job of this user is running on this machine")
    if len(jobs) > 1:
        choices = "".join(f"\n  {job['pid']}  {_command(job)}" for job in jobs)
        raise UsageError(
            f"{len(jobs)} jobs are running; name one, as in `gradwire status {jobs[0]['pid']}`:{choices}"
        )
    if "error" in jobs[0]:
        raise Error(jobs[0]["error"])
    click.echo(json.dumps(jobs[0]) if as_json else _render(jobs[0]))


def _render(job: dict[str, Any]) -> str:
    members = [
        [
            m["role"],
            m["rank"],
            m["host"],
            m["pid"],
            m["step"],
            f"{m['heartbeat_age_s']:.1f} s ago",
            m["state"],
        ]
        for m in job["members"]
    ]
    recoveries = [
        [r["generation"], _clock(r["time"]), r["step"], r["workers"], f"{r['duration_s']:.1f} s", r["cause"]]
        for r in job["recoveries"]
    ]
    spares = [[s["host"], s["pid"], s["waits_at"] or "(starting)"] for s in job.get("spares", ())]
    return "\n\n".join(
        [
            f"job {job['pid']}, generation {job['generation']}: {_command(job)}",
            _table(["ROLE", "RANK", "HOST", "PID", "STEP", "HEARTBEAT", "STATE"], members),
            *([_table(["SPARE ON", "PID", "WAITS AT"], spares)] if spares else []),
            _table(["GENERATION", "TIME", "STEP", "WORKERS", "PAUSE", "CAUSE"], recoveries)
            if recoveries
            else "No recoveries.",
        ]
    )


def _table(heading: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [heading, *(["-" if cell is None else printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _command(job: dict[str, Any]) -> str:
    return printable(shlex.join(job["command"]))


def _clock(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))
