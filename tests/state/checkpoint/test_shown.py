"""The programs in the docs, and the example."""

import json
import re

import numpy as np
import onnxruntime
import pytest

import gradwire as gw
from examples import s3_regression
from tests.support.jobs import gradwire_run
from tests.support.requirements import ROOT


@pytest.mark.parametrize("page", ["storage", "checkpoints", "export"])
def test_the_docs_print_what_their_comments_say(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    programs = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL)
    assert programs
    for program in programs:
        exec(program, {})
        gw.State().wait()
        assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  # (.*)", program)


@pytest.mark.service
def test_the_example_trains_resumes_and_exports_in_a_bucket(bucket, tmp_path):
    def run(epochs):
        with gw.storage.open(f"{bucket}/hp.json", "w") as file:
            json.dump({"epochs": epochs, "learning_rate": "0.01"}, file)
        script = ROOT / "examples/s3_regression.py"
        outcome = gradwire_run("-n", 2, script, bucket, "--generate", env={"HOME": tmp_path}).succeeded()
        return json.loads(outcome.lines(0)[-1])

    first, second = run(1), run(5)
    assert [(result["resumed_from_epoch"], result["version"]) for result in (first, second)] == [
        (0, 1),
        (1, 2),
    ]
    assert first["r2"] < second["r2"] > 0.95
    test = gw.storage.load(f"{bucket}/test.npz")
    with gw.storage.open(f"{bucket}/models/regression/2/model.onnx", "rb") as file:
        (served,) = onnxruntime.InferenceSession(file.read()).run(None, {"features": test["x"].astype("f4")})
    assert np.mean((served[:, 0] - test["y"]) ** 2) == pytest.approx(second["test_mse"], rel=1e-3)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_example_reads_settings_as_windows_saves_them(tmp_path, encoding):
    (tmp_path / "hp.json").write_text('{\r\n"epochs": 3.0, "batch_size": "64"}', encoding)
    assert s3_regression.read_settings(tmp_path / "hp.json") == s3_regression.Settings(3, 64)


@pytest.mark.parametrize(
    "text", ['{"epochs": 2.5}', '{"epochs": true}', '{"epochs": 0}', '{"epoch": 1}', "[]", '{"epochs": 1,}']
)
def test_the_example_refuses_settings_that_it_would_misread(tmp_path, text):
    (tmp_path / "hp.json").write_text(text)
    with pytest.raises(SystemExit, match=r"hp\.json"):
        s3_regression.read_settings(tmp_path / "hp.json")
