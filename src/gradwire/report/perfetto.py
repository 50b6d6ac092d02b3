"""A run as a trace in Chrome's JSON format, which Perfetto opens."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from gradwire.report.run import Run
from gradwire.trace.records import FORMAT_VERSION, Records, Window

Event = dict[str, Any]
# A name, and a start and a stop in microseconds.
_Slice = tuple[str, int, int]

_TRACKS = {1: "steps", 2: "one step in detail", 3: "recoveries"}


def render_trace(run: Run) -> str:
    events: list[Event] = []
    origin = run.start
    for pid, (header, records) in enumerate(run.processes, 1):
        name = f"worker {header.rank} on {header.host}"
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}})
        for tid, track in _TRACKS.items():
            events.append({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": track}})
        events += ({**event, "pid": pid} for event in _events(records, origin))
    return json.dumps({"traceEvents": events, "otherData": {"version": FORMAT_VERSION, "start": origin}})


def _events(records: Records, origin: float) -> Iterator[Event]:
    def micros(at: float) -> int:
        return round((at - origin) * 1e6)

    # Slices on one track must nest or be apart, whatever the rounding of their stored times.
    free_at = 0
    for window in filter(lambda window: window.steps and window.duration_s, records.windows):
        start = max(micros(window.start), free_at)
        stop = free_at = max(micros(window.start + window.duration_s), start)
        label = f"step {window.step}" if window.steps == 1 else f"{window.steps} steps, to {window.step}"
        details = {"samples": window.samples, "bytes moved": window.moved_bytes, **_per_step(window)}
        yield {**_slice((label, start, stop), 1), "args": details}
        yield {"ph": "C", "name": "ms per step", "ts": start, "args": _per_step(window)}
        spans = [(span.name, micros(span.start), micros(span.start + span.seconds)) for span in window.spans]
        yield from (_slice(nested, 2) for nested in _nested(spans, start, stop))
    for recovery in records.recoveries:
        bounds = micros(recovery.start), micros(recovery.start + recovery.seconds)
        yield {**_slice(("recovery", *bounds), 3), "args": {"cause": recovery.cause, "step": recovery.step}}


def _nested(spans: Sequence[_Slice], start: int, stop: int) -> Iterator[_Slice]:
    """Trims each span to the one that it starts in. The step's own time, between its children, is compute."""
    open_until = [stop]
    for name, begins, ends in sorted(spans, key=lambda span: (span[0] != "step", span[1], -span[2])):
        begins = start = min(max(begins, start), stop)
        while len(open_until) > 1 and begins >= open_until[-1]:
            open_until.pop()
        open_until.append(max(min(ends, open_until[-1]), begins))
        yield name, begins, open_until[-1]


def _slice(bounds: _Slice, track: int) -> Event:
    name, start, stop = bounds
    return {"ph": "X", "name": name, "tid": track, "ts": start, "dur": stop - start}


def _per_step(window: Window) -> dict[str, float]:
    return {phase: round(1e3 * seconds / window.steps, 3) for phase, seconds in window.seconds.items()}
