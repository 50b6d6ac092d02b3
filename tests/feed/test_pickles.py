"""Sources that the first release pickled. The file names their classes' old modules."""

import pickle
from pathlib import Path

import gradwire as gw
from tests.feed.helpers import SECRET, indices

FIXTURE = Path(__file__).with_name("fixtures") / "sources_v1.pickle"


def test_released_shards_give_their_samples():
    shards = pickle.loads(FIXTURE.read_bytes())["shards"]
    assert type(shards) is gw.feed.Shards
    assert indices(gw.Feed(shards, batch_size=2)) == [0, -1, 0, -1, -2]


def test_a_released_service_equals_one_built_today():
    service = pickle.loads(FIXTURE.read_bytes())["service"]
    today = gw.feed.Service(
        "127.0.0.1:6100", secret=SECRET, name="train", grpc_only=True, connect_timeout_s=5
    )
    assert type(service) is gw.feed.Service and vars(service) == vars(today)
