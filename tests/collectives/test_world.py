"""From `init` to `shutdown`."""

import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psutil
import torch

import gradwire as gw
from gradwire.collectives import world
from tests.collectives.restart import Restarted
from tests.support.pool import shared_pool


def test_a_lone_process_is_a_job_of_one():
    ones = torch.ones(2, 3)
    assert (gw.rank(), gw.size(), gw.local_rank(), gw.local_size()) == (0, 1, 0, 1)
    for collective in (gw.allreduce, gw.allgather, gw.broadcast, gw.alltoall, gw.reducescatter):
        result = collective(ones)
        assert torch.equal(result, ones) and result.data_ptr() != ones.data_ptr()
    assert gw.allgather_object("x" * 10_000) == ["x" * 10_000]
    assert gw.barrier_async().done()
    gw.shutdown()


def test_threads_that_first_name_the_same_ranks_together_get_one_group():
    def check():
        both, new_group = threading.Barrier(2), world.World.new_group

        def slowly(*arguments):
            with contextlib.suppress(threading.BrokenBarrierError):
                both.wait(0.3)
            return new_group(*arguments)

        with Restarted(), mock.patch.object(world.World, "new_group", slowly):
            with ThreadPoolExecutor(2) as threads:
                one, other = threads.map(world.resolve, [[0, 1]] * 2)
            return one is other

    assert all(shared_pool(3).run(check))


def test_a_forked_child_cannot_disturb_the_group():
    def check():
        gw.barrier()
        if (child := os.fork()) == 0:
            try:
                gw.barrier()
            except gw.UsageError:
                os._exit(0)
            finally:
                os._exit(1)
        return os.waitpid(child, 0)[1], gw.allreduce(torch.ones(1), "sum").item()

    assert shared_pool(2).run(check) == [(0, 2.0)] * 2


def test_repeated_init_leaks_nothing():
    def check():
        def cycle():
            gw.allreduce_async(torch.ones(1))  # never awaited, and still completed for the peer
            gw.shutdown()
            return psutil.Process().num_fds(), threading.active_count()

        return [cycle() for _ in range(20)]

    for counts in shared_pool(2).run(check):
        assert counts[-1] <= counts[1]
