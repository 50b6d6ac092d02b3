import time
from types import SimpleNamespace

import pytest

from gradwire.errors import DeadlineError
from gradwire.job import Settings
from gradwire.runtime import clock as running_time
from gradwire.runtime import waiting
from gradwire.runtime.clock import POLL_S, Deadline
from gradwire.runtime.waiting import Wait
from tests.support.jobs import wait_until


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0)
    for module in (waiting, running_time):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(running_time, "_record", (clock.now, ()))
    return clock


def sleep_through(wait, clock, seconds):
    """Waits as a caller would, and gives the number of times that it woke."""
    end, wakings = clock.now + seconds, 0
    while clock.now < end:
        assert wait.sleep_s > 0
        clock.now += wait.sleep_s + 1e-9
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


def test_a_suspension_counts_as_one_sleep_for_every_wait_that_it_interrupts(clock, caplog):
    wait, deadline = Wait("server 0", warning_s=15, timeout_s=20), Deadline(20)
    sleep_through(wait, clock, 4.9)
    for _ in range(2):
        clock.now += 40
        wait.check(lambda: "worker 1 to push")
    assert deadline.left_s == pytest.approx(15 - 2 * POLL_S) and not caplog.messages
    assert Deadline(20).left_s == 20
    woken_at = clock.now
    with pytest.raises(DeadlineError):
        sleep_through(wait, clock, 60)
    assert clock.now - woken_at == pytest.approx(15 - 2 * POLL_S) and deadline.has_passed


def test_a_long_call_is_no_suspension_while_the_clock_is_watched(monkeypatch):
    monkeypatch.setattr(running_time, "_record", (time.monotonic(), ()))
    with running_time.watched():
        deadline = Deadline(1)
        wait_until(lambda: running_time._record[0] > deadline._started + 1 and deadline.has_passed, "looks")


def test_a_wait_for_peers_follows_the_settings_and_may_have_begun_earlier(clock):
    wait = Wait.for_peers(Settings(stall_timeout_s=5), started=clock.now - 6)
    with pytest.raises(DeadlineError, match=r"worker 0 waited 5 s .* raise GRADWIRE_STALL_TIMEOUT_S"):
        wait.check(lambda: "a batch")
