"""Progress, stalls and lost peers."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
import torch

import gradwire as gw
from gradwire.collectives import operations, world
from gradwire.collectives.negotiation.engine import GroupEngine
from gradwire.collectives.operation import Operation
from gradwire.collectives.transports import gloo
from gradwire.collectives.transports.routes import Routes
from gradwire.job import Settings
from gradwire.runtime import clock
from tests.collectives.restart import Restarted
from tests.support.jobs import wait_until
from tests.support.pool import Pool, WorkerDied, shared_pool


def signal_peers(key):
    world.current().member.put(key, True)


def await_signal(key):
    world.current().member.get(key, 100)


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


@pytest.fixture
def never_suspended(monkeypatch):
    monkeypatch.setattr(clock, "since", lambda moment: time.monotonic() - moment)


def late_barriers(count, **options):
    """An engine whose barriers were called 100 s ago. The test, and not its links, says when it waits."""
    links = mock.Mock(ranks=(0, 1), position=0)
    engine = GroupEngine(replace(Settings.from_environment({}), **options), links, mock.Mock())
    barriers = [operations.barrier(f"late {number}") for number in range(count)]
    for barrier in barriers:
        engine.submit(barrier, in_background=False)
        barrier.submitted_at -= 100
    return engine, links, barriers


@pytest.mark.parametrize(("warning_s", "reports"), [(0, 0), (60, 1), (200, 0)])
def test_many_late_futures_give_one_report_and_zero_turns_it_off(never_suspended, caplog, warning_s, reports):
    engine, links, barriers = late_barriers(20, stall_warning_s=warning_s, stall_timeout_s=0)
    for barrier in barriers:
        links.on_wait([1])
        links.on_wait([1])
        engine._finish(barrier)
    assert len(caplog.messages) == reports
    assert all("barrier 'late 0' waits for rank 1" in message for message in caplog.messages)


def test_the_stall_limit_counts_from_each_operations_own_call(never_suspended):
    engine, links, (first, second) = late_barriers(2, stall_warning_s=60, stall_timeout_s=150)
    links.on_wait([1])
    engine._finish(first)
    second.submitted_at += 90
    with mock.patch("time.monotonic", return_value=first.submitted_at + 200):
        links.on_wait([1])
    second.submitted_at -= 150
    with pytest.raises(gw.DeadlineError, match=r"'late 1' waits for rank 1.*GRADWIRE_STALL_TIMEOUT_S"):
        links.on_wait([1])


def test_an_operation_may_have_a_limit_of_its_own(never_suspended):
    _, links, barriers = late_barriers(9, stall_warning_s=0, stall_timeout_s=0)
    barriers[0].timeout_s = 200
    links.on_wait([1])
    barriers[8].timeout_s = 50
    with pytest.raises(
        gw.DeadlineError, match=r"50 s for its peers: barrier 'late 8' waits for rank 1\. .*group"
    ):
        links.on_wait([1])


def test_a_stall_limit_ends_calls_that_can_never_pair():
    def check():
        with Restarted(stall_timeout_s=None if gw.rank() else 2.0):
            expected = gw.PeerError if gw.rank() else gw.DeadlineError
            with pytest.raises(expected, match="barrier 'only 0' waits for rank 1"):
                # With a timeout of its own, this wait is no part of a deadlock.
                gw.barrier_async(name=f"only {gw.rank()}").wait(timeout_s=100)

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
        world.current().default_group.run(operation)

    with Pool(3, env={"GRADWIRE_TRANSPORT": transport}) as pool:
        first, killed, last = pool.outcomes(check)
    assert isinstance(killed, WorkerDied)
    for error in (first, last):
        assert isinstance(error, gw.PeerError)
        assert "allreduce 'weights' failed" in str(error) and "worker 1" in str(error)


def test_later_operations_pair_while_one_that_overlaps_is_in_flight_and_others_wait_for_it():
    def check():
        def start(name, tensor):
            operation = operations.allreduce(tensor, "sum", name, in_place=True)
            operation.overlaps = True
            return world.current().default_group.submit(operation)

        def held_trade(lane, shifts):
            assert released.wait(60)
            trade(lane, shifts)

        released, trade = threading.Event(), gloo._Lane.trade
        with Restarted(transport="gloo"), mock.patch.object(gloo._Lane, "trade", held_trade):
            first, second = start("first", torch.ones(1 << 18)), start("second", torch.ones(1 << 18))
            barrier, engine = gw.barrier_async(), world.current().default_group.engine
            wait_until(lambda: len(engine._in_flight) == 2, "both to be in flight")
            assert not (first.done() or barrier.done())
            released.set()
            barrier.wait()
            assert first.done() and second.done()
            return first.wait().unique().item(), second.wait().unique().item()

    assert shared_pool(2).run(check) == [(2, 2)] * 2


@pytest.mark.parametrize("length", [1 << 18, 1 << 23], ids=["on a lane", "in Gloo's ring"])
def test_a_transfer_in_flight_has_its_deadline_and_gloo_lets_go_of_the_tensor(length):
    def check():
        with Restarted(transport="gloo"):
            operation = operations.allreduce(torch.ones(length), "sum", "bucket", in_place=True)
            operation.overlaps, group = True, world.current().default_group
            gw.barrier()
            if gw.rank() == 1:
                operation.run = lambda transport, match: transport._backend
                backend = group.run(operation)  # which keeps its sockets open
                await_signal(f"let go of {length}")
                return backend.size()
            operation.timeout_s = 1
            with pytest.raises(gw.DeadlineError, match="allreduce 'bucket' waits for its data"):
                group.run(operation)
            wait_until(lambda: not gloo.has_abandoned_calls(), "the abort", 20)
            signal_peers(f"let go of {length}")

    shared_pool(2).run(check)


def test_operations_end_with_their_cause_even_if_a_transport_cannot_close():
    def check():
        with Restarted(), mock.patch.object(Routes, "close", side_effect=RuntimeError("a broken GPU")):
            group = world.current().default_group
            future = group.submit(Operation(None, {"kind": "fault"}, lambda *_: 1 / 0), in_background=False)
            with pytest.raises(RuntimeError, match="a broken GPU"):
                future.wait()
            with pytest.raises(gw.Error, match="cut short by ZeroDivisionError"):
                future.wait()

    shared_pool(2).run(check)


def test_without_shared_memory_gloo_takes_over_and_says_so():
    def check():
        with mock.patch("gradwire.wire.shared_memory._memfd_create", side_effect=OSError("not here")):
            with Restarted() as messages:
                assert gw.allreduce(torch.ones(50_000), "sum")[-1] == 2
            with Restarted(transport="shm"), pytest.raises(gw.UsageError, match="forced, but not here"):
                gw.barrier()
        return messages

    assert "no shared memory (not here)" in shared_pool(2).run(check)[0][0]
