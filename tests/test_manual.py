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


def test_every_link_leads_somewhere_and_the_readme_to_every_page():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name} links to {target}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", path.read_text().lower(), re.M)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, f"{page.name} links to {target}#{anchor}"
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []
