import queue
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gradwire.runtime.idle_threads import idle_mark, script_line
from gradwire.runtime.threads import SerialExecutor
from tests.support.jobs import wait_until


def mark(thread):
    return idle_mark(thread.name, thread.native_id, sys._current_frames()[thread.ident])


def settled_mark(thread):
    """A thread that is on its way to sleep may doze at the interpreter lock first."""

    def twice():
        first = mark(thread)
        time.sleep(0.02)
        return first is not None and first == mark(thread) and [first]

    return wait_until(twice, "the thread to sleep")[0]


def started(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


@pytest.fixture
def event():
    event = threading.Event()
    yield event
    event.set()


def test_a_thread_is_idle_only_if_it_takes_another_to_wake_it(event):
    def poll():
        while not event.is_set():
            time.sleep(0.01)

    waiter = started(event.wait)
    running = [started(event.wait, 100), started(waiter.join, 100), started(poll)]
    with ThreadPoolExecutor(1) as pool:
        serial = SerialExecutor("test")
        workers = [executor.submit(threading.current_thread).result() for executor in (pool, serial)]
        for thread in (waiter, started(waiter.join), *workers):
            settled_mark(thread)
    assert [mark(thread) for thread in running] == [None] * 3


def test_a_thread_that_has_run_meanwhile_has_another_mark():
    items = queue.Queue()

    def consume():
        while items.get():
            items.task_done()

    thread = started(consume)
    before = settled_mark(thread)
    items.put(True)
    assert mark(thread) != before, "whether or not it has run yet"
    items.join()
    assert settled_mark(thread) != before
    items.put(False)


def test_the_monitor_of_a_progress_bar_is_idle():
    tqdm = pytest.importorskip("tqdm")
    monitor = tqdm.TMonitor(tqdm.tqdm, 100)
    try:
        settled_mark(monitor)
    finally:
        monitor.exit()


def test_the_scripts_line_is_the_innermost_outside_the_libraries(event):
    def wait():
        event.wait()

    thread = started(wait)
    settled_mark(thread)
    line = wait.__code__.co_firstlineno + 1
    assert script_line(sys._current_frames()[thread.ident]) == f"test_idle_threads.py:{line}"
