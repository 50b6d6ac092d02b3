"""CUDA tensors go straight to NCCL. Without a GPU, Gloo stands in for it."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import gradwire as gw
from gradwire.backend import arguments
from tests.backend.support import default_group, drawn, gloo, on_workers
from tests.backend.test_against_gloo import compare
from tests.support.gpus import nccl_pool


@on_workers
def test_every_call_with_gpu_tensors_is_handed_over_whole():
    ours = dist.new_group()
    ours.nccl = gloo()
    ours._start = ours._mailbox = mock.Mock(side_effect=AssertionError("gradwire took part"))
    with mock.patch.object(arguments, "is_on_gpu", return_value=True):
        compare(ours, gloo(), seeds=1)


def test_the_first_tensor_decides():
    on_gpu, on_cpu = mock.Mock(torch.Tensor, is_cuda=True), torch.ones(1)
    assert arguments.is_on_gpu(([], [on_gpu], None)) and arguments.is_on_gpu(([[on_gpu]], [on_cpu]))
    assert arguments.is_on_gpu(([[]], on_cpu, [on_gpu])) is False


@pytest.mark.gpu
def test_equal_to_nccl():
    def program(group):
        rank, device = dist.get_rank(), gw.device()
        own = drawn(rank, (2, 1 << 22)).to(device)
        dist.all_reduce(mean := own.clone(), dist.ReduceOp.AVG, group)
        dist.all_gather_into_tensor(whole := own.new_empty(4, 1 << 22), own, group, async_op=True).wait()
        dist.reduce_scatter_tensor(share := torch.empty_like(own), whole, group=group)
        # Both ranks send first, and more than NCCL buffers: this ends only if it is really batched.
        theirs = torch.empty_like(own)
        transfers = [
            dist.P2POp(dist.isend, own, 1 - rank, group),
            dist.P2POp(dist.irecv, theirs, 1 - rank, group),
        ]
        for work in dist.batch_isend_irecv(transfers):
            work.wait()
        dist.barrier(group)
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(
            torch.nn.Linear(4, 4).to(device), process_group=group
        )
        model(own[:, :4]).square().sum().backward()
        return mean, share, theirs, model.module.weight.grad

    def run():
        with default_group():
            torch.testing.assert_close(program(dist.group.WORLD), program(dist.new_group(backend="nccl")))
            dist.all_reduce(on_cpu := torch.ones(1))
            assert on_cpu == 2

    nccl_pool().run(run)


@pytest.mark.gpu
def test_fsdp2():
    def run():
        from torch.distributed.fsdp import fully_shard

        with default_group():
            inputs = [drawn(rank, (3, 4)).to(gw.device()) for rank in range(2)]
            model = fully_shard(torch.nn.Linear(4, 2, device=gw.device()))
            model(inputs[dist.get_rank()]).sum().backward()
            expected = (sum(inputs) / 2).sum(0).expand(2, 4)
            torch.testing.assert_close(model.weight.grad.full_tensor(), expected)

    nccl_pool().run(run)
