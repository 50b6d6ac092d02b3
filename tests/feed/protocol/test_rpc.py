import sys

import gradwire as gw
from tests.support.pool import shared_pool


def test_grpc_loads_only_for_those_who_use_it():
    def read():
        feed = gw.Feed(range(3), batch_size=1, collate_fn=lambda _: "grpc" in sys.modules)
        (in_feeder,) = feed
        return in_feeder, "grpc" in sys.modules, any(f["batches"] for f in feed.status()["feeders"].values())

    assert shared_pool(workers=3, feeders=2).run(read) == [(False, False, True)] * 3
