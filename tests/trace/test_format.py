"""The file of records: its stored form, its bound, and what a crash leaves of it."""

import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import gradwire as gw
from gradwire.report.run import Run
from gradwire.trace.record_file import RecordFile
from gradwire.trace.records import PHASES, Header, Point, Records, Recovery, Span, Window, merge_points

VERSION_1 = Path(__file__).parent / "fixtures" / "20260101-000000-0a0b0c"
HEADER = Header(0, 1, "box", 1, 100.0, "train.py")


def test_version_1_still_opens():
    run = Run.read(VERSION_1.parent)
    assert run.summary() == [
        "30 steps in 5 s, 167 ms each, 384 samples/s, 4.8 MB moved per step and worker, 1 recovery",
        "data 36%, compute 13%, communication 6%, optimizer 3%, checkpoint 2%, recovery 40%",
        "recoveries take 40% of the time: "
        "remove the causes, which `gradwire report` lists, or shorten the script's start",
    ]
    assert [(header.rank, header.pid) for header, _ in run.processes] == [(0, 41), (1, 42), (1, 43)]
    assert run.recoveries() == [Recovery(1767225602.0, 2.0, 20, "worker 1 was killed by SIGKILL")]
    assert run.metrics()["loss"][1][-1] == Point(30, math.inf, 1)
    assert run.processes[0].records.windows[0].spans[0] == Span("data", 1767225600.0, 0.06)


def test_a_file_that_is_cut_anywhere_keeps_its_whole_lines(tmp_path):
    whole = (VERSION_1 / "worker-0-00000001.jsonl").read_bytes()
    path = tmp_path / "cut"
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length] + b"\0" * (length % 3))  # some file systems pad a torn write
        finished = whole[: whole.rfind(b"\n", 0, length) + 1].count(b'"window"')
        assert len(Records.read(path).windows) in (finished, finished + (whole[length] == ord("\n")))


def test_a_later_version_is_refused_and_an_unknown_line_is_not(tmp_path):
    path, header = tmp_path / "worker-0-a.jsonl", Records(HEADER).encode()
    path.write_bytes(header + b'{"kind":"news"}\n[]\n{"kind":"window","start":"NaN"}\n\xff\n')
    assert Records.read(path) == Records(HEADER)
    path.write_bytes(header.replace(b'"version":1', b'"version":2'))
    with pytest.raises(gw.UsageError, match=r"version 2 .* upgrade gradwire"):
        Records.read(path)


def test_a_long_run_stays_within_its_bound_and_keeps_its_totals(tmp_path, monkeypatch):
    monkeypatch.setattr("gradwire.trace.record_file.MAX_BYTES", 40_000)
    file = RecordFile(tmp_path / "worker-0-a.jsonl", HEADER)
    file.append(Records(facts={"api": "kv"}, recoveries=[Recovery(1.0, 2.0, 3, "lost")]))
    seconds = dict.fromkeys(PHASES, 0.125)
    for n in range(2000):
        window = Window(0.75 * n, 2 * n + 2, 2, 64, 10, 0.0, seconds, [Span("step", 0.75 * n, 0.375)])
        file.append(Records(windows=[window], metrics={"loss": [Point(2 * n, n)]}))
        assert file.path.stat().st_size <= 40_000
    kept = Records.read(file.path)
    total = sum(kept.windows, Window())
    assert (total.start, total.step, total.steps, total.samples, total.duration_s) == (
        0,
        4000,
        4000,
        128000,
        1500,
    )
    assert max(window.steps for window in kept.windows) < 4000 / 10
    assert sum(value * weight for _, value, weight in kept.metrics["loss"]) == pytest.approx(sum(range(2000)))
    assert (kept.header, kept.facts, len(kept.recoveries)) == (HEADER, {"api": "kv"}, 1)
    assert list(tmp_path.iterdir()) == [file.path]


@given(st.lists(st.tuples(st.integers(-100, 100), st.integers(1, 9))), st.integers(1, 30))
def test_merging_keeps_the_mean_and_the_order(pairs, weight):
    merged = merge_points([Point(step, *pair) for step, pair in enumerate(pairs)], weight)
    assert sum(p.value * p.weight for p in merged) == pytest.approx(sum(v * n for v, n in pairs), abs=1e-6)
    assert all(point.weight >= weight for point in merged[:-1]) and merged == sorted(merged)
