import pytest
from click.testing import CliRunner

from gradwire.cli import doctor as module
from gradwire.cli.main import main


@pytest.fixture
def no_self_test(monkeypatch):
    monkeypatch.setattr(module, "_self_test", list)


def test_a_healthy_installation():
    result = CliRunner().invoke(main, ["doctor"])
    assert result.exit_code == 0, result.output
    for text in ["torch", "shared memory", "Gloo", "NCCL", "GPU", "gradwire's own", "2 workers agree"]:
        assert text in result.output


def test_a_real_horovod_is_noticed(tmp_path, monkeypatch, no_self_test):
    (tmp_path / "horovod").mkdir()
    (tmp_path / "horovod/__init__.py").write_text("raise SystemExit('this one was built for another torch')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(module.sys.modules, "horovod", raising=False)
    result = CliRunner().invoke(main, ["doctor"])
    assert result.exit_code == 1 and "hides gradwire's package" in result.output

    (tmp_path / "horovod-0.28.1.dist-info").mkdir()
    (tmp_path / "horovod-0.28.1.dist-info/METADATA").write_text("Name: horovod\nVersion: 0.28.1\n")
    module.metadata.MetadataPathFinder().invalidate_caches()
    result = CliRunner().invoke(main, ["doctor"])
    assert result.exit_code == 1 and "Horovod 0.28.1 is installed over" in result.output


def test_a_failing_self_test_shows_its_cause(monkeypatch):
    monkeypatch.setenv("GRADWIRE_TRANSPORT", "pigeon")
    result = CliRunner().invoke(main, ["doctor"])
    assert result.exit_code == 1 and "FAIL  self-test" in result.output and "pigeon" in result.output
