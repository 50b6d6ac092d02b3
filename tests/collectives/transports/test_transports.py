from unittest import mock

import pytest
import torch

import gradwire as gw
from gradwire.collectives.mesh import tree
from gradwire.collectives.transports import gloo
from tests.collectives.restart import Restarted
from tests.collectives.transports.suite import TransportSuite
from tests.optim.reference import compare, large_mlp
from tests.support.gpus import nccl_pool, one_gpu_pool
from tests.support.pool import shared_pool


class TestSharedMemoryPair(TransportSuite):
    transport_name = "shm"

    @pytest.fixture
    def pool(self):
        return shared_pool(2)


class TestSharedMemoryThree(TransportSuite):
    transport_name = "shm"

    @pytest.fixture
    def pool(self):
        return shared_pool(3)


class TestGloo(TransportSuite):
    transport_name = "gloo"

    @pytest.fixture
    def pool(self):
        return shared_pool(3, env={"GRADWIRE_TRANSPORT": "gloo"})

    def test_a_reduction_longer_than_the_scratch_space(self, pool):
        def check():
            window = gloo.WINDOW_BYTES // 3 // 4
            # The third window holds a single element, and only for rank 0.
            base = torch.arange(6 * window + 1, dtype=torch.float32)
            own = (3 * base + 3).tensor_split(3)[gw.rank()]
            assert torch.equal(gw.reducescatter(base + gw.rank(), "sum"), own)
            assert torch.equal(gw.allreduce(base + gw.rank()), base + 1)
            assert torch.equal(gw.allreduce_(base + gw.rank(), "max"), base + 2)

        pool.run(check)


class AsInALargeGroup:
    """Three ranks that go through a tree, connect late, and halve and double, with short windows."""

    def run(self, check):
        def patched():
            with (
                mock.patch.multiple(gloo, DIRECT_RANKS=2, WINDOW_BYTES=200_000),
                mock.patch.object(tree, "FAN_OUT", 2),
                Restarted(transport="gloo"),
            ):
                return check()

        return shared_pool(3).run(patched)


@pytest.mark.slow
class TestGlooInALargeGroup(TransportSuite):
    transport_name = "gloo"

    @pytest.fixture
    def pool(self):
        return AsInALargeGroup()

    @pytest.mark.parametrize("shard", [False, True])
    def test_training_with_many_buckets_matches_one_process(self, pool, shard):
        pool.run(lambda: compare(make_model=large_mlp, shard=shard, bucket_bytes=1) and None)


@pytest.mark.gpu
class TestNccl(TransportSuite):
    device, transport_name = "cuda", "nccl"

    @pytest.fixture
    def pool(self):
        return nccl_pool()

    def test_results_follow_the_callers_stream(self, pool):
        def check():
            with torch.cuda.stream(torch.cuda.Stream(gw.device())):
                tensor = torch.zeros(1 << 20, device=gw.device())
                torch.cuda._sleep(200_000_000)
                tensor += 1  # runs long after the collective was submitted
                return (gw.allreduce_async(tensor, "sum").wait() + 1).unique().tolist()

        assert pool.run(check) == [[3.0], [3.0]]


@pytest.mark.gpu
class TestOneGpuShared(TestNccl):
    transport_name = "shm through host memory"

    @pytest.fixture
    def pool(self):
        return one_gpu_pool()


@pytest.mark.parametrize(
    ("workers", "env"), [(2, None), (3, {"GRADWIRE_TRANSPORT": "gloo"})], ids=["shm", "gloo"]
)
@pytest.mark.slow
def test_a_tensor_above_two_gigabytes(workers, env):
    def check():
        if gw.rank() < 2:
            tensor = torch.full((2**31 + 5,), gw.rank() + 1, dtype=torch.uint8)
            assert gw.allreduce_(tensor, "sum", group=[0, 1]).aminmax() == (3, 3)
            tensor[-1] = 10 + gw.rank()
            assert gw.broadcast_(tensor, 1, group=[0, 1])[-1] == 11

    shared_pool(workers, env=env).run(check)
