"""`gradwire report`: its output, its trace, and its page in a real browser."""

import json
import shutil
from itertools import combinations

import pytest
from click.testing import CliRunner

from gradwire.cli import report as command
from gradwire.cli.main import main
from gradwire.report.plots import metric
from gradwire.trace.records import Header, Point, Records, Recovery
from tests.support.requirements import require_program
from tests.trace.test_format import VERSION_1

MARKUP = '</script><img src=x onerror="window.ran=1"><b>é & \x1b[2J'
SHOWN = MARKUP.replace("\x1b", "\\x1b")


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / VERSION_1.name)


def report(*arguments, **options):
    return CliRunner().invoke(main, ["report", *map(str, arguments)], **options)


@pytest.mark.slow
def test_the_page_draws_everything_offline_and_shows_text_as_text(run):
    from playwright.sync_api import sync_playwright

    chromium = require_program("chromium", "run .ci/setup/browser.sh")
    written_by_the_user = Records(
        Header(0, 2, MARKUP, 1, 1767225500.0, MARKUP),
        metrics={MARKUP: [Point(1, 1.0)]},
        recoveries=[Recovery(1767225600.5, 0.1, 5, MARKUP)],
    )
    (run / "worker-0-00000000.jsonl").write_bytes(written_by_the_user.encode())
    assert report(run).exit_code == 0
    problems, requests = [], []
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]
        page = playwright.chromium.launch(executable_path=chromium, args=flags).new_page(offline=True)
        page.set_default_timeout(120_000)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("request", lambda request: requests.append(request.url))
        page.goto((run / "report.html").as_uri())
        page.locator(".plot").last.locator(".trace").first.wait_for(state="attached")

        plots = page.locator(".plot").all()
        assert [plot.locator(".cartesianlayer .trace").count() for plot in plots] == [6, 1, 6, 1, 2]
        assert all(plot.bounding_box()["width"] > 400 for plot in plots)
        toolbar, legend = (plots[0].locator(part).bounding_box() for part in (".modebar", ".legend"))
        assert toolbar["y"] + toolbar["height"] <= legend["y"]
        assert page.evaluate("document.querySelector('.plot').data[0].x") == pytest.approx([60, 60])
        assert page.inner_text(".verdict").startswith("recoveries take 40% of the time: remove the causes")
        assert page.locator("#ranks tbody tr").nth(1).inner_text().split("\t")[:3] == ["1", "alpha", "30"]
        causes = page.locator("#recoveries td:last-child").all_inner_texts()
        assert causes == [SHOWN, "worker 1 was killed by SIGKILL"]
        assert page.locator("h3").all_inner_texts() == [SHOWN, "loss"] and page.inner_text("code") == SHOWN
        assert "rank 1, by step 30" in page.inner_text(".warning")
        assert page.evaluate("[window.ran, document.images.length]") == [None, 0]
    assert not problems and requests == [(run / "report.html").as_uri()]


def test_the_trace_nests_as_perfetto_requires(run, tmp_path):
    outcome = report("-o", tmp_path / "out", env={"GRADWIRE_RUNS_DIR": str(tmp_path)})
    assert "recoveries take 40%" in outcome.stdout and (tmp_path / "out" / "report.html").exists()
    events = json.loads((tmp_path / "out" / "trace.json").read_text())["traceEvents"]
    names = [event["args"]["name"] for event in events if event["name"] == "process_name"]
    assert names == ["worker 0 on alpha", "worker 1 on alpha", "worker 1 on alpha"]
    slices = [event for event in events if event["ph"] == "X"]
    first_step = [(e["name"], e["ts"], e["dur"]) for e in slices if e["tid"] == 2][:4]
    assert first_step == [
        ("step", 0, 100_000),
        ("data", 0, 60_000),
        ("communication", 85_000, 10_000),
        ("optimizer", 95_000, 5_000),
    ]
    for one, later in combinations(slices, 2):
        if (one["pid"], one["tid"]) == (later["pid"], later["tid"]):
            end = one["ts"] + one["dur"]
            assert one["ts"] <= later["ts"] and (later["ts"] >= end or later["ts"] + later["dur"] <= end)


def test_a_partial_run_is_reported_with_what_it_lacks(run):
    for file in run.glob("worker-*"):
        file.unlink()
    assert "found no records" in report(run).stderr
    only_metrics = Records(Header(1, 4, "box", 1, 5.0, "train.py"), metrics={"loss": [Point(0, 1.0)]})
    (run / "worker-1-a.jsonl").write_bytes(only_metrics.encode())
    assert "only 1 of 4 workers have records here" in report(run).stderr
    assert "No worker has taken two optimizer steps" in (run / "report.html").read_text()


def test_without_plotly_the_extra_is_named_and_the_trace_is_written(run, monkeypatch):
    monkeypatch.setattr(command, "find_spec", lambda name: None)
    outcome = report(run)
    assert outcome.exit_code == 2 and "[report]" in outcome.stderr and (run / "trace.json").exists()


def test_many_ranks_are_drawn_as_their_mean():
    (line,) = metric({rank: [Point(step, step + rank) for step in range(3)] for rank in range(9)}).data
    assert (line.name, line.x, line.y) == ("mean of 9 ranks", (0, 1, 2), (4, 5, 6))
