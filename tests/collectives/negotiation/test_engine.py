"""Progress, stalls, lost peers and the life cycle."""

import contextlib
import logging
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from unittest import mock

import psutil
import pytest
import torch

import gradwire as gw
from gradwire.collectives import operations
from gradwire.collectives import world as runtime
from gradwire.collectives.gpu import LaunchOrder
from gradwire.collectives.operation import Operation
from gradwire.collectives.transports.routes import Routes
from gradwire.job import Settings
from tests.support.jobs import wait_until
from tests.support.pool import Pool, WorkerDied, shared_pool


class Restarted:
    """A fresh `init` with other options, whose log messages are collected."""

    def __init__(self, **options):
        self.options, self.messages = options, []
        self.handler = logging.Handler()
        self.handler.emit = lambda record: self.messages.append(record.getMessage())

    def __enter__(self):
        gw.init()
        gw.shutdown()
        logging.getLogger("gradwire").addHandler(self.handler)
        runtime.start(replace(Settings.from_environment(), **self.options))
        return self.messages

    def __exit__(self, *exception):
        logging.getLogger("gradwire").removeHandler(self.handler)
        gw.shutdown()


def signal_peers(key):
    runtime.current().member.put(key, True)


def await_signal(key):
    runtime.current().member.get(key, 100)


def test_a_lone_process_is_a_job_of_one():
    ones = torch.ones(2, 3)
    assert (gw.rank(), gw.size(), gw.local_rank(), gw.local_size()) == (0, 1, 0, 1)
    for collective in (gw.allreduce, gw.allgather, gw.broadcast, gw.alltoall, gw.reducescatter):
        result = collective(ones)
        assert torch.equal(result, ones) and result.data_ptr() != ones.data_ptr()
    assert gw.allgather_object("x" * 10_000) == ["x" * 10_000]
    assert gw.barrier_async().done()
    gw.shutdown()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gw.allreduce(1.5), "takes a tensor"),
        (lambda: gw.allreduce(torch.ones(1), "median"), "mean, sum, min, max, product"),
        (lambda: gw.allreduce(torch.ones(1, device="meta")), "meta"),
        (lambda: gw.allreduce_(torch.ones(1).expand(3)), "expanded"),
        (lambda: gw.barrier(name=3), "name="),
        (lambda: gw.broadcast(torch.ones(1), 4), "rank 4"),
        (lambda: gw.alltoall(torch.ones(3), [2]), "add up to 3"),
        (lambda: gw.reducescatter(torch.tensor(1.0)), "0-d"),
        (lambda: gw.new_group([0, 0]), "distinct ranks"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(gw.UsageError, match=message):
        call()


def test_futures_progress_without_a_waiter_and_do_not_block_other_calls():
    def check():
        tensor = torch.ones(3)
        if gw.rank() == 0:
            future = gw.allreduce_async_(tensor, "sum", name="early")
            with pytest.raises(gw.DeadlineError, match="early"):
                future.wait(timeout_s=0.01)
            gw.barrier()
            wait_until(future.done, "the future")
        else:
            gw.barrier()
            gw.allreduce_(tensor, "sum", name="early")
        return tensor.tolist()

    assert shared_pool(2).run(check) == [[2.0] * 3] * 2


def test_threads_share_a_group():
    def check():
        def count(thread):
            return [
                gw.allreduce(torch.tensor(n + thread), "sum", name=f"t{thread}").item() for n in range(100)
            ]

        with ThreadPoolExecutor(3) as threads:
            assert list(threads.map(count, range(3))) == [[3 * (n + t) for n in range(100)] for t in range(3)]

    shared_pool(3).run(check)


def test_threads_that_first_name_the_same_ranks_together_get_one_group():
    def check():
        both, new_group = threading.Barrier(2), runtime.World.new_group

        def slowly(*arguments):
            with contextlib.suppress(threading.BrokenBarrierError):
                both.wait(0.3)
            return new_group(*arguments)

        with Restarted(), mock.patch.object(runtime.World, "new_group", slowly):
            with ThreadPoolExecutor(2) as threads:
                one, other = threads.map(runtime.resolve, [[0, 1]] * 2)
            return one is other

    assert all(shared_pool(3).run(check))


def test_the_mean_of_large_integers_leaves_out_a_rank_that_has_joined():
    def check():
        mean = None
        if gw.rank():
            mean = gw.allreduce(torch.tensor([2**63 - gw.rank(), gw.rank() - 2**63, -gw.rank()])).tolist()
        runtime.current().default_group.join(
            partial(operations.stand_in_for_allreduce, device=torch.device("cpu"))
        )
        return mean

    assert shared_pool(3).run(check)[1:] == [[2**63 - 2, 2 - 2**63, -1]] * 2


def test_inference_mode_and_compiled_code():
    def check():
        with torch.inference_mode():
            inferred = torch.ones(11)
            future = gw.allreduce_async_(inferred, "sum")
        wait_until(future.done, "the future")
        doubled = torch.compile(lambda x: gw.allreduce(x * 2, "sum") + 1, backend="aot_eager")
        return future.wait()[0].item(), [doubled(torch.ones(11))[0].item() for _ in range(2)]

    assert shared_pool(2).run(check) == [(2.0, [5.0, 5.0])] * 2


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_a_stall_is_reported_and_kills_nothing(transport):
    def check():
        with Restarted(stall_warning_s=0.05, transport=transport, log_level="INFO") as messages:
            gw.barrier()
            if gw.rank() == 2:
                await_signal(f"reported {transport}")
                return gw.allreduce(torch.ones(1), name="loss").item()
            future = gw.allreduce_async(torch.ones(1), name="loss")
            if gw.rank() == 0:
                wait_until(
                    lambda: any("allreduce 'loss' waits for rank 2." in m for m in messages), "a report"
                )
                assert messages.count(f"gradwire: CPU tensors travel over {transport}") == 1
                signal_peers(f"reported {transport}")
            return future.wait().item()

    assert shared_pool(3).run(check) == [1.0] * 3


def test_a_stall_limit_ends_calls_that_can_never_pair():
    def check():
        with Restarted(stall_timeout_s=None if gw.rank() else 2.0):
            expected = gw.PeerError if gw.rank() else gw.DeadlineError
            with pytest.raises(expected, match="barrier 'only 0' waits for rank 1"):
                gw.barrier(name=f"only {gw.rank()}")

    shared_pool(2).run(check)


@pytest.mark.parametrize("connected", [False, True])
def test_a_peer_that_has_left_is_named(connected):
    def check():
        with Restarted():
            if connected:
                gw.barrier()
            if gw.rank() == 0:
                for _ in range(2):
                    with pytest.raises(gw.PeerError, match=r"worker 0: barrier failed: worker 1 has left"):
                        gw.barrier()

    shared_pool(2).run(check)


@pytest.mark.parametrize("transport", ["shm", "gloo"])
@pytest.mark.slow
def test_a_peer_killed_in_the_middle_of_a_transfer_is_named(transport):
    def check():
        tensor = torch.ones(1 << 20)
        operation = operations.allreduce(tensor, "sum", "weights", in_place=True)
        if gw.rank() == 1:
            operation = Operation(
                "weights", operation.signature, lambda *_: os.kill(os.getpid(), signal.SIGKILL)
            )
        runtime.current().default_group.run(operation)

    with Pool(3, env={"GRADWIRE_TRANSPORT": transport}) as pool:
        first, killed, last = pool.outcomes(check)
    assert isinstance(killed, WorkerDied)
    for error in (first, last):
        assert isinstance(error, gw.PeerError)
        assert "allreduce 'weights' failed" in str(error) and "worker 1" in str(error)


def test_operations_end_with_their_cause_even_if_a_transport_cannot_close():
    def check():
        with Restarted(), mock.patch.object(Routes, "close", side_effect=RuntimeError("a broken GPU")):
            world = runtime.current().default_group
            future = world.submit(Operation(None, {"kind": "fault"}, lambda *_: 1 / 0), in_background=False)
            with pytest.raises(RuntimeError, match="a broken GPU"):
                future.wait()
            with pytest.raises(gw.Error, match="cut short by ZeroDivisionError"):
                future.wait()

    shared_pool(2).run(check)


def test_without_shared_memory_gloo_takes_over_and_says_so():
    def check():
        with mock.patch("os.memfd_create", side_effect=OSError("not here")):
            with Restarted() as messages:
                assert gw.allreduce(torch.ones(50_000), "sum")[-1] == 2
            with Restarted(transport="shm"), pytest.raises(gw.UsageError, match="forced, but not here"):
                gw.barrier()
        return messages

    assert "no shared memory (not here)" in shared_pool(2).run(check)[0][0]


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


def test_overlapping_groups_launch_in_one_order():
    teams = {"a": (0, 1), "b": (1, 2), "c": (0, 2), "d": (0, 1, 2)}
    orders, launched = [LaunchOrder() for _ in range(3)], [[] for _ in range(3)]
    meetings = {key: threading.Barrier(len(team), timeout=60) for key, team in teams.items()}
    proposals = {key: {} for key in teams}

    def lead(key, rank):
        pauses = random.Random(f"{key}{rank}")

        def latest_of(proposal):
            proposals[key][rank] = proposal
            meetings[key].wait()
            return max(proposals[key].values())

        for step in range(40):
            time.sleep(pauses.random() / 1000)
            with orders[rank].turn(key, latest_of, lambda: None):
                meetings[key].wait()  # like a kernel, this ends only once all members have launched it
                launched[rank].append((key, step))

    with ThreadPoolExecutor(9) as threads:
        for future in [threads.submit(lead, key, rank) for key, team in teams.items() for rank in team]:
            future.result()
    common = set(launched[0]) & set(launched[1])
    assert len(common) == 80
    assert [call for call in launched[0] if call in common] == [
        call for call in launched[1] if call in common
    ]
