"""Feeders that this process starts for itself: a service's, or those of a feed with `feeders=N`."""

import threading
from functools import partial
from multiprocessing.connection import Connection

from gradwire.errors import Error
from gradwire.feed.client.directory import FeederDirectory, Notice
from gradwire.feed.feeder.server import FeederOptions
from gradwire.feed.feeder.supervisor import fork, supervise
from gradwire.feed.protocol.messages import FeederInfo
from gradwire.job import Settings
from gradwire.runtime.threads import Background


class FeederPool:
    """Starts `count` feeders, and follows where they listen. Returns once all do.

    They end with the thread that builds it. Do that before anything starts gRPC, which does not survive a
    fork. The feeders and their replacements are forked by a child, and so all start from the same state.
    """

    def __init__(
        self, count: int, options: FeederOptions, label: str = "feeder", settings: Settings | None = None
    ) -> None:
        self._names = [f"{label} {number}" for number in range(count)]
        self.feeders: dict[int, FeederInfo] = {}
        self.failure: str | None = None
        self._lock = threading.Lock()
        self._watchers: set[Notice] = set()
        self._supervisor, self._news = fork(
            "feed supervisor", partial(_supervise, self._names, options, settings)
        )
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
                notice(self._names[number], info)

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
                notice(self._names[number], info)


class PoolDirectory(FeederDirectory):
    """Lets a process read from its own feeders."""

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


def _supervise(
    names: list[str], options: FeederOptions, settings: Settings | None, sender: Connection
) -> None:
    patience = () if settings is None else (settings.evict_after_s, settings.stall_timeout_s)
    try:
        supervise(names, options, lambda number, info: sender.send((number, info)), lambda: False, *patience)
    except Error as error:
        sender.send(str(error))
