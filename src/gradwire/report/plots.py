"""The page's figures. Plotly reads markup in its labels, so none of them holds any text of the user's."""

import math
import statistics
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import plotly.graph_objects as go

from gradwire.report.run import Run
from gradwire.trace.records import PHASES, Point, Recovery, merge_points
from gradwire.trace.verdict import Worker

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = dict(zip(PHASES, ("#E69F00", "#0072B2", "#009E73", "#56B4E9", "#CC79A7", "#D55E00"), strict=True))
_RANK_COLOURS = (*(COLOURS[phase] for phase in ("compute", "data", "communication", "checkpoint")), "#555555")
_MAX_BINS = 300
_MAX_POINTS = 2000


class TimeSeries(NamedTuple):
    """A run in bins of equal length. NaN stands for a bin in which no worker was training."""

    time_s: np.ndarray
    throughput: np.ndarray
    unit: str
    shares: np.ndarray  # by phase, then by bin


def time_series(run: Run) -> TimeSeries:
    by_rank, origin = run.windows(), run.start
    windows = list(chain(*by_rank.values()))
    end_s = max(window.start + window.duration_s for window in windows) - origin
    usual_s = statistics.median(window.duration_s for window in windows)
    edges = np.linspace(0, end_s, 1 + min(max(round(end_s / usual_s), 2), _MAX_BINS))
    has_samples = any(window.samples for window in windows)
    rates, seconds = [], np.zeros((len(PHASES), len(edges) - 1))
    for own in filter(None, by_rank.values()):
        sums = np.zeros((1 + len(PHASES), len(edges) - 1))
        for window in own:
            covered = np.diff(np.clip((edges - (window.start - origin)) / window.duration_s, 0, 1))
            done = window.samples if has_samples else window.steps
            sums += np.outer([done, *(window.seconds[phase] for phase in PHASES)], covered)
        rates.append(_ratio(sums[0], sums[1:].sum(axis=0)))
        seconds += sums[1:]
    present = np.isfinite(rates).sum(axis=0)
    # Workers add up their samples, but take each step together.
    throughput = _ratio(np.nansum(rates, axis=0), np.minimum(present, 1) if has_samples else present)
    unit = "samples per second" if has_samples else "steps per second"
    return TimeSeries((edges[1:] + edges[:-1]) / 2, throughput, unit, _ratio(seconds, seconds.sum(axis=0)))


def breakdown(workers: Sequence[Worker]) -> go.Figure:
    figure = _figure("ms per step", None, height=min(130 + 30 * len(workers), 900))
    for phase in PHASES:
        if any(worker.total.seconds[phase] for worker in workers):
            figure.add_bar(
                y=[f"rank {worker.rank}" for worker in workers],
                x=[1e3 * worker.per_step(phase) for worker in workers],
                name=phase,
                orientation="h",
                marker_color=COLOURS[phase],
                hovertemplate="%{y}: %{x:.3g} ms",
            )
    return figure.update_layout(
        barmode="stack", yaxis={"autorange": "reversed", "ticksuffix": " "}, hovermode="closest"
    )


def throughput(series: TimeSeries, recoveries: Sequence[Recovery], origin: float) -> go.Figure:
    figure = _figure("seconds", series.unit)
    figure.add_scatter(x=series.time_s, y=series.throughput, mode="lines", line_color=COLOURS["compute"])
    for recovery in recoveries[-100:]:
        start_s = recovery.start - origin
        style = {"fillcolor": COLOURS["recovery"], "opacity": 0.2, "line_width": 0}
        figure.add_shape(
            type="rect", x0=start_s, x1=start_s + recovery.seconds, y0=0, y1=1, yref="paper", **style
        )
    return figure.update_layout(yaxis_rangemode="tozero", showlegend=False)


def shares(series: TimeSeries) -> go.Figure:
    figure = _figure("seconds", "share of the time")
    for phase, own in zip(PHASES, series.shares, strict=True):
        if np.nansum(own):
            figure.add_bar(
                x=series.time_s, y=own, name=phase, marker={"color": COLOURS[phase], "line_width": 0}
            )
    return figure.update_layout(barmode="stack", bargap=0, yaxis={"tickformat": ".0%", "range": [0, 1]})


def metric(by_rank: Mapping[int, Sequence[Point]]) -> go.Figure:
    series = {f"rank {rank}": points for rank, points in by_rank.items()}
    least_weight = 1
    if len(series) > len(_RANK_COLOURS):
        series, least_weight = {f"mean of {len(series)} ranks": sorted(chain(*series.values()))}, len(series)
    figure = _figure("step", None)
    for (name, points), colour in zip(series.items(), _RANK_COLOURS, strict=False):
        if len(points) > _MAX_POINTS or least_weight > 1:
            weight = math.ceil(sum(point.weight for point in points) / _MAX_POINTS)
            points = merge_points(points, max(weight, least_weight))
        figure.add_scatter(
            x=[point.step for point in points],
            y=[point.value for point in points],
            name=name,
            mode="lines+markers" if len(points) <= 50 else "lines",
            line={"color": colour, "width": 1.5},
        )
    return figure


def _figure(x_title: str, y_title: str | None, height: int = 280) -> go.Figure:
    grid = {"gridcolor": "#e8eaed", "zerolinecolor": "#c4c7cc", "automargin": True}
    return go.Figure(
        layout={
            "template": "none",
            "height": height,
            "margin": {"l": 60, "r": 10, "t": 35, "b": 55},
            "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#3c4043"},
            "xaxis": {"title": x_title, **grid},
            "yaxis": {"title": y_title, **grid},
            "showlegend": True,
            "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "traceorder": "normal"},
            "hovermode": "x unified",
        }
    )


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return np.divide(above, below, out=np.full(np.shape(above), np.nan), where=below > 1e-6)
