import pytest


@pytest.fixture(params=[False, True], ids=["whole", "sharded"])
def shard(request):
    return request.param
