"""The manual agrees with the product."""

import re
import shlex
from types import ModuleType

import pytest

import gradwire as gw
from tests.support.jobs import run_command, write_script
from tests.support.requirements import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/collectives.md", "docs/training.md"])
def test_the_opening_program_runs_as_printed(tmp_path, page):
    shown = re.search(
        r"```python\n(.*?)```\s+```console\n\$ (.*?)\n(.*?)```", (ROOT / page).read_text(), re.S
    )
    program, command, output = shown.groups()
    words = shlex.split(command)
    write_script(tmp_path, program, words[-1])
    outcome = run_command(words, cwd=tmp_path).succeeded()
    assert sorted(outcome.stdout.splitlines()) == output.splitlines()


def test_the_api_page_lists_exactly_the_public_names():
    public = set()
    for name in dir(gw):
        value = getattr(gw, name)
        public |= {f"{name}.{inner}" for inner in value.__all__} if isinstance(value, ModuleType) else {name}
    assert set(re.findall(r"`gw\.([\w.]+)`", (ROOT / "docs/api.md").read_text())) == public


def prose(page):
    """Without fenced code, whose comments look like headings and whose subscripts look like links."""
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page).lower(), re.M)
    return {re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles}


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]*)\)", prose(page)):
        target, _, anchor = link.partition("#")
        path = page.parent / target if target else page
        if not path.exists() or (anchor and anchor not in anchors(path)):
            broken.append(link)
    return broken


def test_every_relative_link_and_anchor_resolves():
    assert [(page.name, link) for page in PAGES for link in broken_links(page)] == []


def test_a_broken_link_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# `gw.run`, again\n```python\n# comment\n```\n"
        "[a](#gwrun-again) [b](page.md#gwrun-again) [c](#comment) [d](no such.md) [e](page.md#Gwrun-again)"
    )
    assert broken_links(page) == ["#comment", "no such.md", "page.md#Gwrun-again"]


def test_every_path_that_a_page_names_exists():
    pattern = r"`(?:pytest )?((?:src|tests|docs|examples|benchmarks)/[\w./-]*)`"
    named = [(page.name, path) for page in PAGES for path in re.findall(pattern, page.read_text())]
    assert named and [(name, path) for name, path in named if not (ROOT / path).exists()] == []


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []
