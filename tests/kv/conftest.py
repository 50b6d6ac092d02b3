import pytest

from tests.support.pool import shared_pool

# Three layouts cover every way to a shard: shared memory, TCP, and inside a worker.
LAYOUTS = {
    "one server": {"workers": 2, "servers": 1},
    "three servers over tcp": {"workers": 2, "servers": 3, "env": {"GRADWIRE_FORCE_TCP": "1"}},
    "shards in three workers": {"workers": 3},
}


def pool_of(layout):
    return shared_pool(**LAYOUTS[layout])


@pytest.fixture(params=LAYOUTS)
def any_pool(request):
    return pool_of(request.param)


@pytest.fixture
def pool():
    return pool_of("one server")
