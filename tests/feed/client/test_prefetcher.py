import socket
from contextlib import closing

import pytest

import gradwire as gw
from gradwire.feed import Service
from gradwire.job import Settings
from tests.feed.helpers import SECRET, feeds_of


@pytest.mark.parametrize(("warning_s", "warns"), [("0", False), ("0.01", True)])
def test_a_stall_warning_of_zero_is_off(monkeypatch, caplog, warning_s, warns):
    monkeypatch.setenv("GRADWIRE_STALL_WARNING_S", warning_s)
    options = {"stall_warning_s": Settings.from_environment().stall_warning_s, "timeout_s": 0.4}
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        down = Service(f"127.0.0.1:{unused.getsockname()[1]}", secret=SECRET)
        (feed,) = feeds_of(1, down, batch_size=1, **options)
        with closing(feed), pytest.raises(gw.DeadlineError, match=r"worker 0 waited 0\.4 s for the source"):
            len(feed)
    assert ("for the source to be built (no feeder has joined)" in caplog.text) == warns
