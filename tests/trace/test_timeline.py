import json
import os

from gradwire.trace.timeline import Timeline
from tests.support.requirements import ROOT


def write(path):
    timeline = Timeline(path)
    start = timeline._origin
    timeline.record(["allreduce.a", "allreduce.b"], [("ALLREDUCE", start + 0.001, start + 0.003)])
    timeline.mark("CYCLE_START", start + 0.004)
    return timeline


def test_the_format_is_that_of_version_1(tmp_path):
    write(tmp_path / "timeline.json").close()
    written = json.loads((tmp_path / "timeline.json").read_text())
    written[0]["args"]["start_time_since_epoch_in_micros"] = 0
    assert written == json.loads((ROOT / "tests/horovod/timeline_v1.json").read_text())


def test_a_full_disk_ends_the_timeline_and_leaves_it_valid(tmp_path, monkeypatch, caplog):
    path = tmp_path / "timeline.json"
    timeline, pwrite = write(path), os.pwrite
    before = json.loads(path.read_text())
    monkeypatch.setattr(os, "pwrite", lambda descriptor, data, offset: pwrite(descriptor, data[:10], offset))
    for _ in range(2):
        timeline.mark("CYCLE_START", 0)
    assert json.loads(path.read_text()) == before and caplog.text.count("ends here") == 1
