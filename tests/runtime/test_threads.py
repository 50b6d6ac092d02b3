import gc
import threading
import weakref

import pytest

from gradwire.runtime.threads import Background, SerialExecutor
from tests.support.jobs import wait_until


def test_a_call_runs_on_a_named_daemon_and_gives_its_result():
    go = threading.Event()
    call = Background("test", lambda event: event.wait(60) and threading.current_thread(), go)
    assert not call.join(0.01) and call.is_running
    go.set()
    assert (call.result().name, call.result().daemon, call.is_running) == ("gradwire-test", True, False)
    assert not Background("test", threading.current_thread, outlasts_script=True).result().daemon


@pytest.mark.parametrize("awaited", [False, True])
def test_a_failure_is_logged_unless_somebody_awaits_it(caplog, awaited):
    with pytest.raises(ZeroDivisionError):
        Background("test", lambda: 1 / 0, awaits_result=awaited).result()
    assert caplog.messages == ([] if awaited else ["gradwire: the thread gradwire-test failed"])


def test_an_executor_keeps_order_survives_a_failure_and_holds_nothing_when_idle():
    executor, seen, argument = SerialExecutor("test"), [], threading.Event()
    futures = [executor.submit(lambda n: seen.append(1 // n), n) for n in (1, 0, -1)]
    thread = executor.submit(lambda _: threading.current_thread(), argument).result(60)
    assert seen == [1, -1] and isinstance(futures[1].exception(), ZeroDivisionError)
    argument = weakref.ref(argument)
    wait_until(lambda: argument() is None, "the argument to be freed")
    del executor
    gc.collect()
    thread.join(60)
    assert not thread.is_alive()
