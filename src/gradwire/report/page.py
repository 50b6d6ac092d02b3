"""A run as one HTML page, which needs no network."""

import html
import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.resources import files

import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from gradwire.report import plots
from gradwire.report.run import Run
from gradwire.trace.records import PHASES, Point
from gradwire.trace.summary import duration, printable, size
from gradwire.trace.verdict import Worker, judge

_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"
# All plots are drawn after the layout has settled, so that each one knows its width.
_DRAW = """
for (const source of document.querySelectorAll("script.figure")) {
  const {data, layout} = JSON.parse(source.textContent);
  Plotly.newPlot(source.previousElementSibling, data, layout, {responsive: true, displaylogo: false});
}
"""


def render_page(run: Run) -> str:
    title = f"gradwire run {_escaped(run.folder.resolve().name)}"
    return "\n".join(
        [
            '<!doctype html><html lang="en"><head><meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{title}</title>",
            f"<style>{files('gradwire.report').joinpath('page.css').read_text()}</style></head><body>",
            f"<h1>{title}</h1>",
            *_opening(run),
            *_times(run),
            *_metrics(run.metrics()),
            *_growing_tables(run),
            *_recoveries(run),
            f"<script>{get_plotlyjs()}</script><script>{_DRAW}</script></body></html>",
        ]
    )


def _opening(run: Run) -> Iterator[str]:
    started = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(run.start))
    yield f'<p class="aside">{started} &middot; <code>{_escaped(run.processes[0].header.command)}</code></p>'
    if (warning := run.missing_workers()) is not None:
        yield f'<p class="warning">{_escaped(warning)}</p>'
    if summary := run.summary():
        finding, remedy = map(_escaped, judge(run.workers(), run.facts))
        yield f"<p>{_escaped(summary[0])}</p>"
        yield f'<p class="verdict"><strong>{finding}:</strong> {remedy}</p>'


def _times(run: Run) -> Iterator[str]:
    yield "<h2>Where the time goes</h2>"
    if not (workers := run.workers()):
        yield '<p class="aside">No worker has taken two optimizer steps.</p>'
        return
    note = "Communication is the time spent waiting for it, which includes waiting for slower ranks."
    if run.facts.get("gpu"):
        note += " These are the host's times: GPU and NCCL kernels count where the script waits for them."
    yield f'<p class="aside">{note}</p>'
    yield _plot(plots.breakdown(workers))
    processes = Counter(header.rank for header, _ in run.processes)
    headings = ["Rank", "Host", "Steps", "Step", *map(str.capitalize, PHASES), "Moved", "Processes"]
    yield _table("ranks", headings, ([*_row(worker), processes[worker.rank]] for worker in workers))
    series = plots.time_series(run)
    yield '<h2>Throughput</h2><div class="grid">'
    yield _plot(plots.throughput(series, run.recoveries(), run.start))
    yield _plot(plots.shares(series))
    yield "</div>"


def _row(worker: Worker) -> list[object]:
    total = worker.total
    shares = [f"{total.seconds[phase] / total.duration_s:.0%}" for phase in PHASES]
    step = duration(worker.per_step(*PHASES))
    return [worker.rank, worker.host, f"{total.steps:,}", step, *shares, size(total.moved_bytes)]


def _metrics(metrics: Mapping[str, Mapping[int, Sequence[Point]]]) -> Iterator[str]:
    yield "<h2>Metrics</h2>"
    if not metrics:
        yield '<p class="aside">None were logged. Call <code>gw.log(loss=loss)</code> to see them here.</p>'
    yield '<div class="grid">'
    for name, by_rank in metrics.items():
        yield f"<section><h3>{_escaped(name)}</h3>{_plot(plots.metric(by_rank))}"
        broken = [
            (at, rank) for rank, own in by_rank.items() for at, value, _ in own if not math.isfinite(value)
        ]
        if broken:
            step, rank = min(broken)
            yield f'<p class="warning">First NaN or infinity: rank {rank}, by step {step:,}.</p>'
        yield "</section>"
    yield "</div>"


def _growing_tables(run: Run) -> Iterator[str]:
    if tables := run.tables():
        yield "<h2>Growing tables</h2>"
        yield '<p class="aside">As of the last lookup. Only bounded tables admit and evict.</p>'
        rows = ([name, *("" if n is None else f"{n:,}" for n in counts)] for name, *counts in tables)
        yield _table("tables", ["Table", "Rows", "Admissions", "Evictions"], rows)


def _recoveries(run: Run) -> Iterator[str]:
    yield "<h2>Recoveries</h2>"
    origin = run.start
    rows = [
        [duration(recovery.start - origin), f"{recovery.step:,}", duration(recovery.seconds), recovery.cause]
        for recovery in run.recoveries()
    ]
    headings = ["At", "After step", "Took", "Cause"]
    yield _table("recoveries", headings, rows) if rows else '<p class="aside">None.</p>'


def _plot(figure: go.Figure) -> str:
    data = figure.to_json().replace("<", "\\u003c")
    return f'<div class="plot"></div><script class="figure" type="application/json">{data}</script>'


def _table(name: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    body = "".join("<tr>" + "".join(f"<td>{_escaped(cell)}</td>" for cell in row) + "</tr>" for row in rows)
    table = f'<table id="{name}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'
    return f'<div class="table">{table}</div>'


def _escaped(value: object) -> str:
    return html.escape(printable(str(value)))
