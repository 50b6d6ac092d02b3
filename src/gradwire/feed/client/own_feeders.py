"""`feeders=N`: feeders that one feed forks for itself, as a DataLoader does its workers."""

import multiprocessing.util
import secrets
import sys
from typing import Any

from gradwire.feed.batch.maker import Collate
from gradwire.feed.client.feeder_pool import FeederPool, PoolDirectory
from gradwire.feed.feeder.catalog import InheritedCatalog
from gradwire.feed.feeder.server import FeederOptions
from gradwire.job import Settings
from gradwire.job.settings import LOOPBACK


class OwnDirectory(PoolDirectory):
    """Starts them. They inherit the source, so it need not be picklable, and they end with `close`."""

    def __init__(self, count: int, source: Any, collate_fn: Collate | None, settings: Settings) -> None:
        # Both ends know the script's classes by number, or a batch would bring copies of them.
        found = vars(sys.modules["__main__"]).values()
        self.classes = [each for each in found if isinstance(each, type) and each.__module__ == "__main__"]
        secret = secrets.token_bytes(32)
        options = FeederOptions(InheritedCatalog(source, collate_fn, self.classes), LOOPBACK, secret)
        pool = FeederPool(count, options, "own feeder", settings)
        super().__init__(pool, "inherited", secret)
        self.force_tcp = settings.force_tcp
        # multiprocessing joins its children at the exit, and may get there before we have closed the feed.
        self._stop = multiprocessing.util.Finalize(None, pool.close, exitpriority=0)

    def close(self) -> None:
        super().close()
        self._stop()
