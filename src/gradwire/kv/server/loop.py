"""Serves any number of connections from a few threads."""

import contextlib
import os
import select
import threading
import time
from collections import deque
from functools import partial
from typing import Protocol

from gradwire.errors import MismatchError
from gradwire.job import usable_cores
from gradwire.kv.server.workers import MustWait, Waiter
from gradwire.runtime.blocked import BlockedThreads
from gradwire.runtime.clock import POLL_S
from gradwire.runtime.context import context
from gradwire.runtime.threads import Background
from gradwire.wire import Connection

_FEWEST_THREADS, _MOST_THREADS = 2, 8
_SPARE_THREAD_S = 5.0
_ONCE = select.EPOLLIN | select.EPOLLONESHOT


class Session(Protocol):
    connection: Connection

    def serve(self) -> bool:
        """Deals with what has arrived. False once it has ended. After `MustWait`, it is called again."""


class ServingLoop:
    """A session is in one place at a time: polled, parked, resumed or being served. So its order is kept.

    A request that needs another worker's is parked, and holds no thread. Other things do hold one: a file, a
    keeper, or a worker that is slow to send or to read. That worker may itself be waiting for one whose
    request has no thread. So when all threads stand still, spare ones start, and end when they are idle.
    """

    def __init__(self) -> None:
        self._usual = min(max(usable_cores(), _FEWEST_THREADS), _MOST_THREADS)
        self._poller = select.epoll()
        self._wakeups = os.eventfd(0, os.EFD_SEMAPHORE | os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._poller.register(self._wakeups, select.EPOLLIN)
        self._resumed: deque[tuple[Session, Waiter]] = deque()
        self._polled: dict[int, Session] = {}  # by descriptor
        self._parked: set[Waiter] = set()
        self._idle: set[int] = set()  # threads
        self._turns = 0
        # These count threads that may outlive `close`, and the last of them frees the poller.
        self._lock = threading.Lock()
        self._sessions = self._threads = 0
        self._is_watched = self._is_closed = False

    def add(self, session: Session) -> None:
        """Raises RuntimeError if there is no thread for it, and none can be started."""
        with self._lock:
            if not self._is_watched:
                Background("kv-watch", self._watch)
                self._is_watched = True
            if self._threads < min(self._sessions + 1, self._usual):
                self._start_thread()
            self._sessions += 1
        self._polled[session.connection.fileno()] = session
        self._poller.register(session.connection, _ONCE)

    def close(self) -> None:
        """Sessions that are open are served to their end."""
        with self._lock:
            self._is_closed = True
            self._free_if_unused()

    def _start_thread(self) -> None:
        Background("kv", self._work)
        self._threads += 1

    def _work(self) -> None:
        thread, blocked, worked_at = threading.get_ident(), context.part(BlockedThreads), time.monotonic()
        while True:
            self._idle.add(thread)
            events = self._poller.poll(POLL_S, 1)
            self._idle.discard(thread)
            if events:
                self._take_turn(events[0][0])
                worked_at = time.monotonic()
            elif self._retires(time.monotonic() - worked_at):
                return
            else:
                blocked.note(None, (), raises=False)  # as `Line.awaited`, for all that are polled

    def _take_turn(self, descriptor: int) -> None:
        waiter = None
        if descriptor != self._wakeups:
            session = self._polled.pop(descriptor)
        else:
            try:
                os.eventfd_read(descriptor)
            except BlockingIOError:
                return  # another thread was first
            session, waiter = self._resumed.popleft()
        self._turns += 1
        is_open = False
        try:
            is_open = session.serve()
        except MustWait as postponed:
            self._parked.add(postponed.waiter)
            postponed.waiter.on_end(partial(self._resume, session, postponed.waiter))
            return
        finally:
            if waiter is not None:
                waiter.forget()
        if is_open:
            self._polled[session.connection.fileno()] = session
            self._poller.modify(session.connection, _ONCE)
        else:
            with self._lock:
                self._sessions -= 1

    def _resume(self, session: Session, waiter: Waiter) -> None:
        self._parked.discard(waiter)
        self._resumed.append((session, waiter))
        os.eventfd_write(self._wakeups, 1)

    def _retires(self, idle_s: float) -> bool:
        with self._lock:
            is_spare = self._threads > self._usual and idle_s > _SPARE_THREAD_S
            if retires := is_spare or not self._sessions:
                self._threads -= 1
                self._free_if_unused()
            return retires

    def _free_if_unused(self) -> None:
        if self._is_closed and not (self._threads or self._poller.closed):
            self._poller.close()
            os.close(self._wakeups)

    def _watch(self) -> None:
        while True:
            turns = self._turns
            time.sleep(POLL_S)
            with self._lock:
                if not self._sessions:
                    self._is_watched = False
                    return
                if self._turns == turns and not self._idle:
                    with contextlib.suppress(RuntimeError):  # the next look tries again
                        for _ in range(min(self._threads, self._sessions - self._threads)):
                            self._start_thread()
            self._check_parked()

    def _check_parked(self) -> None:
        """Does for all parked requests what a waiting thread does for itself."""
        waiters = list(self._parked)
        details = [waiter.check() for waiter in waiters]
        if None not in details:
            try:
                context.part(BlockedThreads).note(None, sorted(filter(None, details)), raises=bool(waiters))
            except MismatchError as verdict:
                for waiter in waiters:
                    waiter.fail(verdict)
