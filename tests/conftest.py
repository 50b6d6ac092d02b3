import os
import signal
import tempfile

import pytest
from hypothesis import settings

from tests.support.turns import Turns

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
_runs = tempfile.TemporaryDirectory(prefix="gradwire-runs-", ignore_cleanup_errors=True)
os.environ["GRADWIRE_RUNS_DIR"] = _runs.name
# A shell's background job ignores SIGINT, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

_turns = Turns()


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
