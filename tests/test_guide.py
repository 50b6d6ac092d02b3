"""Each stage of the guide runs as printed, on the script as a reader has edited it by then."""

import re
from typing import NamedTuple

import pytest

from tests.support import hosts
from tests.support.jobs import run_command, write_script
from tests.support.requirements import ROOT

LAUNCHER = "gradwire: "
VERDICT = "of each step waits for"  # not compared: on a busy machine, another cause can come first


class Stage(NamedTuple):
    script: str
    session: list[tuple[str, str]]  # each command, and what it prints


def patched(script, diff):
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        before, after = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
        assert script.count(before) == 1, f"a reader cannot tell where this goes:\n{hunk}"
        script = script.replace(before, after)
    return script


def read_stages():
    stages, script = {}, ""
    for title, text in re.findall(
        r"^## \d\. (.*?)\n(.*?)(?=^## )", (ROOT / "docs/guide.md").read_text(), re.S | re.M
    ):
        session = []
        for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.S):
            if language == "console":
                session += re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", block, re.M)
            else:
                script = block if language == "python" else patched(script, block)
        stages[title] = Stage(script, session)
    return stages


def outline(line):
    """A line of the launcher's, without what depends on the machine's speed."""
    return re.sub(r"[\d.,]+( m?s\b| samples/s|%)|gradwire-runs/\S+", "N", line)


def follow(stage, folder, enter=lambda *words: words):
    write_script(folder, stage.script, "train.py")
    assert stage.session
    for command, printed in stage.session:
        outcome = run_command(enter("sh", "-c", command), cwd=folder, env={"GRADWIRE_RUNS_DIR": ""})
        lines = printed.splitlines()
        assert outcome.succeeded().stdout.splitlines() == [x for x in lines if not x.startswith(LAUNCHER)]
        said = outcome.stderr.splitlines()
        assert all(line.startswith(LAUNCHER) for line in said), outcome
        remaining = map(outline, said)  # the guide leaves out progress, and most closing lines
        shown = [x for x in lines if x.startswith(LAUNCHER) and VERDICT not in x]
        assert all(outline(line) in remaining for line in shown), outcome


ON_ONE_HOST = [
    pytest.param("One process"),
    pytest.param("Two workers", marks=pytest.mark.slow),
    pytest.param("Feeders", marks=pytest.mark.slow),
    pytest.param("A checkpoint", marks=pytest.mark.slow),
    pytest.param("A killed worker", marks=pytest.mark.slow),
]


def test_every_edit_applies_and_every_stage_has_a_test():
    stages = read_stages()
    assert list(stages) == [*(case.values[0] for case in ON_ONE_HOST), "A second host"]
    for title, stage in stages.items():
        compile(stage.script, title, "exec")


@pytest.mark.parametrize("title", ON_ONE_HOST)
def test_a_stage_on_one_host(tmp_path, title):
    follow(read_stages()[title], tmp_path)


@pytest.mark.slow
def test_the_second_host(tmp_path):
    with hosts.Network(2) as network:
        network.start_sshd()
        follow(read_stages()["A second host"], tmp_path, lambda *w: network[0].command(*w, cwd=tmp_path))
