import os

import psutil

from gradwire.feed.feeder.catalog import ServiceCatalog
from gradwire.feed.feeder.server import FeederOptions
from gradwire.feed.feeder.supervisor import supervise
from tests.support.jobs import wait_until
from tests.support.pool import shared_pool


def test_a_frozen_maker_is_evicted_and_replaced():
    def endpoints():
        started, earlier = [], set(psutil.Process().children())

        def freeze_the_first(number, info):
            if not started:
                (maker,) = set(psutil.Process().children()) - earlier
                maker.suspend()
                wait_until(lambda: maker.status() == psutil.STATUS_STOPPED, "the freeze")
            started.append(info.endpoint)

        options = FeederOptions(ServiceCatalog({}), "127.0.0.1", os.urandom(32))
        supervise(["feeder 0"], options, freeze_the_first, lambda: len(started) == 2, evict_after_s=0.2)
        return len(set(started))

    assert shared_pool(workers=3, feeders=2).run(endpoints) == [2] * 3
