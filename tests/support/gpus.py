"""Workers for each way in which CUDA tensors travel."""

import os

import torch

from tests.support.pool import shared_pool

OVER_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def pose_as_a_host():
    """NCCL refuses two ranks on one GPU, unless it takes them for separate hosts."""
    os.environ.setdefault("NCCL_HOSTID", f"host-{os.getpid()}")


def one_gpu_pool(workers=2):
    """Workers that share a GPU, and so go through host memory."""
    return shared_pool(workers, env={"CUDA_VISIBLE_DEVICES": "0"})


def nccl_pool(workers=2, make=shared_pool):
    """Workers that use NCCL. Short of GPUs, they pose as separate hosts, which NCCL joins over loopback."""
    if torch.cuda.device_count() >= workers:
        return make(workers)
    pool = make(workers, env=OVER_LOOPBACK)
    pool.run(pose_as_a_host)
    return pool
