"""A service's own feeders."""

import multiprocessing
import multiprocessing.connection
import os
import threading
from collections.abc import Callable

from gradwire.errors import Error
from gradwire.feed.client.directory import Notice
from gradwire.feed.feeder.server import FeederOptions
from gradwire.feed.feeder.supervisor import end_with_parent, supervise
from gradwire.feed.protocol.messages import READER_LIMITS, FeederInfo
from gradwire.feed.protocol.pickled_source import PickledSource
from gradwire.wire import Connection, connect

_POLL_S = 0.2


class FeederPool:
    """Starts `count` feeders, and follows where they listen. Returns once all do.

    Build it on the main thread, before anything starts gRPC: that does not survive a fork, so the feeders and
    their replacements are forked by a child that never uses it.
    """

    def __init__(self, count: int, options: FeederOptions) -> None:
        self.feeders: dict[int, FeederInfo] = {}
        self.failure: str | None = None
        self._secret = options.secret
        self._lock = threading.Lock()
        self._watchers: list[Callable[[], None]] = []
        self._news, sender = multiprocessing.Pipe(duplex=False)
        self._supervisor = multiprocessing.get_context("fork").Process(
            target=_supervise, args=(os.getpid(), count, options, sender), name="feed supervisor"
        )
        with sender:
            self._supervisor.start()
        try:
            while len(self.feeders) < count and self.failure is None:
                self._receive()
            if self.failure is not None:
                raise Error(self.failure)
        except BaseException:
            self.close()
            raise
        threading.Thread(target=self._follow, name="gradwire-feed-pool", daemon=True).start()

    def watch(self, changed: Callable[[], None]) -> Callable[[], None]:
        """Calls back now and after each change. Returns the undo."""
        with self._lock:
            self._watchers = [*self._watchers, changed]
            changed()

        def unwatch() -> None:
            with self._lock:
                self._watchers = [watcher for watcher in self._watchers if watcher is not changed]

        return unwatch

    def connect(self, name: str, info: FeederInfo) -> Connection:
        return connect(info.endpoint, self._secret, peer=name, limits=READER_LIMITS)

    def close(self) -> None:
        self._supervisor.kill()
        self._supervisor.join(5)

    def _follow(self) -> None:
        while self.failure is None:
            self._receive()

    def _receive(self) -> None:
        try:
            if not self._news.poll(_POLL_S):
                return
            news = self._news.recv()
        except EOFError:
            news = "the feeders' supervisor has died"
        if isinstance(news, str):
            self.failure = news
            return
        with self._lock:
            self.feeders = {**self.feeders, news[0]: news[1]}
            for changed in self._watchers:
                changed()


class PoolDirectory:
    """Lets the service read from its own feeders."""

    def __init__(self, pool: FeederPool, source: str) -> None:
        self.source = source
        self.pickled: PickledSource | None = None
        self.shares_memory = True
        self._pool = pool
        self._unwatch: Callable[[], None] = lambda: None

    def watch(self, notice: Notice) -> None:
        def changed() -> None:
            for number, info in self._pool.feeders.items():
                notice(f"feeder {number}", info)

        self._unwatch = self._pool.watch(changed)

    def connect(self, name: str, info: FeederInfo) -> Connection:
        return self._pool.connect(name, info)

    def absence(self) -> str | None:
        return self._pool.failure

    def close(self) -> None:
        self._unwatch()


def _supervise(
    parent_pid: int, count: int, options: FeederOptions, sender: multiprocessing.connection.Connection
) -> None:
    end_with_parent(parent_pid)
    names = [f"feeder {number}" for number in range(count)]
    try:
        supervise(names, options, lambda number, info: sender.send((number, info)), lambda: False)
    except Error as error:
        sender.send(str(error))
