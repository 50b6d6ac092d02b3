import gc
import os
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.turns import Turns

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
_runs = tempfile.TemporaryDirectory(prefix="gradwire-runs-", ignore_cleanup_errors=True)
os.environ["GRADWIRE_RUNS_DIR"] = _runs.name
_cache = tempfile.TemporaryDirectory(prefix="gradwire-cache-", ignore_cleanup_errors=True)
os.environ["GRADWIRE_CACHE_DIR"] = _cache.name
if not os.environ.get("GRADWIRE_TEST_STRICT"):  # CI's whole-job tests start and end just as a user's do
    _path = [str(Path(__file__).parent / "support/site"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _path))
gc.set_threshold(20_000)
# A shell's background job ignores SIGINT, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

_turns = Turns()
# CI runs the suite on ever better equipped machines. This file lists what has passed, and need not run again.
_passed = os.environ.get("GRADWIRE_TEST_PASSED")


def pytest_collection_modifyitems(config, items):
    if _passed:
        done = set(Path(_passed).read_text().splitlines())
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in done])
        items[:] = [item for item in items if item.nodeid not in done]


def pytest_terminal_summary(terminalreporter):
    if _passed and "PYTEST_XDIST_WORKER" not in os.environ:
        with open(_passed, "a") as file:
            file.writelines(f"{report.nodeid}\n" for report in terminalreporter.stats.get("passed", []))


@pytest.hookimpl(wrapper=True, tryfirst=True)  # outside the test's timeout
def pytest_runtest_protocol(item, nextitem):
    alone = bool(item.get_closest_marker("alone"))
    _turns.enter(alone=alone)
    try:
        return (yield)
    finally:
        if not (alone and nextitem and nextitem.get_closest_marker("alone")):
            _turns.leave()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
