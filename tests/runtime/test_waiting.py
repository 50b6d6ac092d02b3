from types import SimpleNamespace

import pytest

from gradwire.errors import DeadlineError
from gradwire.job import Settings
from gradwire.runtime import waiting
from gradwire.runtime.blocked import POLL_S
from gradwire.runtime.waiting import Wait


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0)
    monkeypatch.setattr(waiting, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def sleep_through(wait, clock, seconds):
    """Waits as a caller would, and gives the number of times that it woke."""
    end, wakings = clock.now + seconds, 0
    while clock.now < end:
        assert wait.sleep_s > 0
        clock.now += wait.sleep_s
        wakings += 1
        wait.check(lambda: "worker 1 to push")
    return wakings


def test_warnings_repeat_until_the_deadline(clock, caplog):
    wait = Wait("server 0", warning_s=4, timeout_s=10, remedy="look at it")
    with pytest.raises(DeadlineError, match=r"^server 0 waited 10 s for worker 1 to push; look at it$"):
        sleep_through(wait, clock, 60)
    assert caplog.messages == [f"gradwire: server 0 has waited {s} s for worker 1 to push" for s in (4, 8)]


@pytest.mark.parametrize("off", [0, None])
def test_zero_means_off(clock, caplog, off):
    assert sleep_through(Wait("server 0", warning_s=off, timeout_s=off), clock, 600) == pytest.approx(
        600 / POLL_S, abs=1
    )
    assert caplog.messages == []


def test_a_wait_for_peers_follows_the_settings_and_may_have_begun_earlier(clock):
    wait = Wait.for_peers(Settings(stall_timeout_s=5), started=clock.now - 6)
    with pytest.raises(DeadlineError, match=r"worker 0 waited 5 s .* raise GRADWIRE_STALL_TIMEOUT_S"):
        wait.check(lambda: "a batch")
