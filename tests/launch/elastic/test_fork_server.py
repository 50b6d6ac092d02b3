"""A worker that is forked must be what a fresh one would be."""

import json
import sys

import pytest

from gradwire.launch.standby.preload import Preloader
from gradwire.launch.standby.program import Program
from tests.support.jobs import gradwire_run, write_script

PACKAGE = """
    import os
    IMPORTER = os.getpid()
    {earlier}
    RANK = os.environ["RANK"]
"""
# Its first attempt fails once the fork server has settled, whichever way.
SCRIPT = """
    import json, os, sys, time
    import numpy.random, psutil, torch, torch.distributed as dist
    import package

    dist.init_process_group("gloo")
    total = torch.ones(1)
    dist.all_reduce(total)
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        def is_busy(process):
            before = sum(process.cpu_times()[:2])
            time.sleep(1)
            return sum(process.cpu_times()[:2]) != before or process.status() != "sleeping"
        try:
            for process in psutil.Process().parent().children():
                while "fork-server" in process.cmdline() and is_busy(process):
                    pass
        except psutil.Error:
            pass
        sys.exit(1)
    random = [torch.rand(1).item(), numpy.random.rand()]
    print(json.dumps([package.IMPORTER != os.getpid(), package.RANK, total.item(), sys.argv[1:], random]))
    dist.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("earlier", "is_forked"),
    [
        ("", True),
        ("import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()", False),
    ],
    ids=["plain", "with a thread"],
)
def test_a_whole_restart_forks_workers_that_differ_as_fresh_ones_do(tmp_path, earlier, is_forked):
    (installed := tmp_path / "site-packages").mkdir()
    write_script(installed, PACKAGE.format(earlier=earlier), "package.py")
    script = write_script(tmp_path, SCRIPT)
    options = ["-n", 2, "--max-restarts", 1]
    outcome = gradwire_run(*options, script, "--flag", cwd=tmp_path, env={"PYTHONPATH": installed})
    reports = [json.loads(*outcome.succeeded().lines(rank)) for rank in range(2)]
    assert [report[:4] for report in reports] == [[is_forked, rank, 2, ["--flag"]] for rank in "01"]
    assert ("imports start a thread" in outcome.stderr) != is_forked
    assert all(ours != theirs for ours, theirs in zip(reports[0][4], reports[1][4], strict=True))


@pytest.mark.parametrize(
    ("script", "own_module", "imported"),
    [
        ('"""Trains."""\nimport first\nN = 1\nfrom second import x', "", ["first", "second"]),
        ("import first, os\nos.environ['A'] = 'b'\nimport second", "", ["first"]),
        ("from own import helper\nimport second", "import first", ["first", "second"]),
        ("import own.helper\nimport second", "import first\nraise SystemExit('it ran')", ["first"]),
        ("import missing\nimport first", "", []),
    ],
)
def test_only_installed_packages_in_the_opening_imports_are_preloaded(
    tmp_path, monkeypatch, script, own_module, imported
):
    for name in ("site-packages/first.py", "site-packages/second.py", "own/__init__.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("x = 1")
    (tmp_path / "own/helper.py").write_text(own_module)
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    Preloader(Program([str(write_script(tmp_path, script))])).import_opening()
    assert [name for name in ("first", "second", "own") if sys.modules.pop(name, None)] == imported
