"""A service's own feeders."""

import threading
from functools import partial
from multiprocessing.connection import Connection

from gradwire.errors import Error
from gradwire.feed.client.directory import FeederDirectory, Notice
from gradwire.feed.feeder.server import FeederOptions
from gradwire.feed.feeder.supervisor import fork, supervise
from gradwire.feed.protocol.messages import FeederInfo
from gradwire.runtime.threads import Background


class FeederPool:
    """Starts `count` feeders, and follows where they listen. Returns once all do.

    Build it on the main thread, before anything starts gRPC: that does not survive a fork, so the feeders and
    their replacements are forked by a child that never uses it.
    """

    def __init__(self, count: int, options: FeederOptions) -> None:
        self.feeders: dict[int, FeederInfo] = {}
        self.failure: str | None = None
        self._lock = threading.Lock()
        self._watchers: set[Notice] = set()
        self._supervisor, self._news = fork("feed supervisor", partial(_supervise, count, options))
        try:
            while len(self.feeders) < count and self.failure is None:
                self._receive()
            if self.failure is not None:
                raise Error(self.failure)
        except BaseException:
            self.close()
            raise
        Background("feeder-pool", self._follow)

    def watch(self, notice: Notice) -> None:
        """Calls back now for each feeder, and then for each replacement."""
        with self._lock:
            self._watchers.add(notice)
            for number, info in self.feeders.items():
                notice(_name(number), info)

    def unwatch(self, notice: Notice) -> None:
        with self._lock:
            self._watchers.discard(notice)

    def close(self) -> None:
        self._supervisor.kill()
        self._supervisor.join(5)

    def _follow(self) -> None:
        while self.failure is None:
            self._receive()

    def _receive(self) -> None:
        try:
            news = self._news.recv()
        except EOFError:
            news = "the feeders' supervisor has died"
        if isinstance(news, str):
            self.failure = news
            return
        number, info = news
        with self._lock:
            self.feeders = {**self.feeders, number: info}
            for notice in self._watchers:
                notice(_name(number), info)


class PoolDirectory(FeederDirectory):
    """Lets the service read from its own feeders."""

    def __init__(self, pool: FeederPool, source: str, secret: bytes) -> None:
        super().__init__(source, secret)
        self._pool = pool

    def watch(self, notice: Notice) -> None:
        self._notice = notice
        self._pool.watch(notice)

    def absence(self) -> str | None:
        return self._pool.failure

    def close(self) -> None:
        self._pool.unwatch(self._notice)


def _name(number: int) -> str:
    return f"feeder {number}"


def _supervise(count: int, options: FeederOptions, sender: Connection) -> None:
    names = [_name(number) for number in range(count)]
    try:
        supervise(names, options, lambda number, info: sender.send((number, info)), lambda: False)
    except Error as error:
        sender.send(str(error))
