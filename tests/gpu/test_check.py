"""What `make gpu-check` concludes. These need no GPU."""

import os
from unittest import mock

import pytest

with mock.patch.dict(os.environ):  # the benchmarks switch progress lines off, and other tests read those
    from benchmarks.gpu_check import read_outcomes, report


def steps(ours):
    return {"deep": {"tuned DDP": 0.100, "shard=False": ours}}


def test_an_error_in_a_fixture_is_a_failure(tmp_path):
    cases = {"a": "", "b": "<failure/>", "c": "<error/>", "d": "<skipped/>"}
    body = "".join(
        f'<testcase classname="m" name="{name}">{inner}</testcase>' for name, inner in cases.items()
    )
    (junit := tmp_path / "results.xml").write_text(f"<testsuites><testsuite>{body}</testsuite></testsuites>")
    assert list(read_outcomes(junit).values()) == ["passed", "failed", "failed", "skipped"]


@pytest.mark.parametrize(
    ("outcomes", "times", "is_well", "words"),
    [
        ({"a": "passed"}, steps(0.101), True, "0.990x"),
        ({"a": "passed"}, steps(0.103), False, "NOT shown"),
        ({"a": "passed"}, {}, False, "NOT shown"),
        ({"a": "passed", "b": "failed"}, steps(0.1), False, "- failed: b"),
        ({"a": "skipped"}, steps(0.1), False, "- skipped: a"),
    ],
)
def test_it_passes_only_with_passed_tests_and_a_fast_step(outcomes, times, is_well, words):
    text, verdict = report("a machine", outcomes, times)
    assert verdict == is_well and words in text
