"""A program that was written against any release keeps working."""

import json
import re
from pathlib import Path

import pytest

from tests.support.requirements import ROOT
from tests.surface.survey import survey

RELEASES = {path.stem: json.loads(path.read_text()) for path in Path(__file__).parent.glob("fixtures/*.json")}


def accepts_every_call(old, new):
    """Whether parameters are only added, with defaults, and in no place that an argument could have had."""

    def positional(parameters):
        return [p.partition("=")[0] for p in parameters if not p.startswith(("keyword ", "**"))]

    def defaults(parameters):
        return dict(p.removeprefix("keyword ").partition("=")[::2] for p in parameters)

    before, after = defaults(old), defaults(new)
    return (
        positional(new)[: len(positional(old))] == positional(old)
        and all(name in after and default in ("", after[name]) for name, default in before.items())
        and all(after[name] or name.startswith("*") for name in after.keys() - before.keys())
    )


@pytest.mark.parametrize(
    ("new", "accepted"),
    [
        (["a", "b=1", "keyword c=2"], True),
        (["a=0", "b=1", "c=2", "d=3", "**more"], True),
        (["a", "keyword c=2"], False),
        (["a", "d=3", "b=1", "keyword c=2"], False),
        (["a", "keyword b=1", "keyword c=2"], False),
        (["a", "b=1", "keyword c=3"], False),
        (["a", "b", "keyword c=2"], False),
        (["a", "b=1", "keyword c=2", "keyword d"], False),
    ],
)
def test_what_counts_as_a_break(new, accepted):
    assert accepts_every_call(["a", "b=1", "keyword c=2"], new) == accepted


@pytest.mark.parametrize("release", ["0.1.0", *sorted(RELEASES.keys() - {"0.1.0"})])
def test_every_released_name_parameter_and_flag_is_kept(release):
    released, today = RELEASES[release], survey()
    assert sorted(released.keys() - today.keys()) == []
    assert {
        name: today[name] for name, old in released.items() if not accepts_every_call(old, today[name])
    } == {}


def test_nothing_becomes_public_by_accident():
    shown = "\n".join(
        re.findall(r"(?s)```.*?```|`[^`]+`", "".join(page.read_text() for page in ROOT.glob("docs/*.md")))
    )
    added = survey().keys() - {name for released in RELEASES.values() for name in released}
    assert [name for name in added if not re.search(rf"(?<!\w){re.split('[. ]', name)[-1]}\b", shown)] == []
