import sys

import pytest
from click.testing import CliRunner

import gradwire as gw
from gradwire.cli.main import main
from gradwire.job import Settings

REFUSAL = "gradwire runs on Linux only, and this is darwin: use a Linux container or WSL"


def test_another_system_is_refused_in_one_line(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    for arguments in (["run", "true"], ["--help"]):
        outcome = CliRunner().invoke(main, arguments)
        assert (outcome.exit_code, outcome.output) == (2, f"gradwire: {REFUSAL}\n")
    with pytest.raises(gw.UsageError, match=REFUSAL):
        Settings.from_environment({})
    monkeypatch.delitem(vars(gw), "init", raising=False)
    with pytest.raises(gw.UsageError, match=REFUSAL):
        gw.init()
