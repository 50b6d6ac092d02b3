"""Real jobs in which every worker is blocked, and jobs that only look so."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import gradwire as gw
from gradwire.collectives import world
from gradwire.collectives.operation import Operation
from gradwire.kv.server.shard import Shard
from gradwire.state.checkpoint import saving
from tests.collectives.restart import Restarted
from tests.support.hosts import Network
from tests.support.jobs import gradwire_run, run_command, write_script
from tests.support.pool import Pool, shared_pool

# Longer than a verdict takes. If the machine is slow, the tests that sleep prove less, and still pass.
LONG_S = 2.5


@contextlib.contextmanager
def deadlock(*expected):
    """Leaves the workers fit for the next test."""
    with Restarted():
        with pytest.raises(gw.MismatchError, match="a call that no other can make") as caught:
            yield
        for text in expected:
            assert text in str(caught.value)
    with Restarted():
        gw.barrier()


def test_each_call_is_named_whatever_its_name_group_or_thread():
    def check():
        with deadlock(
            "worker 0 is in allreduce 'loss' (",
            "worker 1 is in barrier 'epoch' (",
            "worker 2 is in barrier on group 1 of ranks 0, 2",
        ):
            gw.barrier()
            if gw.rank() == 0:
                gw.allreduce(torch.ones(1), name="loss")
            elif gw.rank() == 1:
                future = gw.barrier_async(name="epoch")
                time.sleep(0.05)  # so that the background thread leads
                future.wait()
            else:
                with ThreadPoolExecutor(1) as threads:
                    threads.submit(gw.barrier, group=[0, 2]).result()

    shared_pool(3).run(check)


def test_one_worker_saves_alone_while_the_other_returns_from_its_elastic_function(tmp_path):
    def check():
        @gw.elastic
        def train(state):
            if gw.rank() == 0:
                state.save(tmp_path)

        with deadlock("worker 0 is in allgather 'state.save", "worker 1 is in the return from its elastic"):
            train(gw.State(step=0))

    shared_pool(2).run(check)


@pytest.mark.parametrize("servers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_pull_that_lacks_a_push_raises_and_leaves_the_store_usable(servers):
    def check():
        with Restarted():
            store, ones = gw.kv.create("dist_sync"), torch.ones(200_000)  # on every shard
            store.init("w", ones)
            expected = (
                r"worker 0 is in a KVStore's pull.*worker 1 is in barrier.*for worker 1 to push key 'w'"
            )
            with pytest.raises(gw.MismatchError, match=expected):
                gw.barrier() if gw.rank() else store.pushpull("w", ones.clone())
            if gw.rank():
                store.push("w", ones)
            assert store.pull("w").unique().tolist() == [2]
            store.barrier()

    shared_pool(2, servers=servers).run(check)


@pytest.mark.slow
def test_a_stores_barrier_against_a_join():
    def check():
        with deadlock("worker 0 is in a KVStore's barrier", "worker 1 is in join"):
            store = gw.kv.create("dist_async")
            world.current().default_group.join(None) if gw.rank() else store.barrier()

    shared_pool(2).run(check)


@pytest.mark.slow
def test_two_workers_that_both_receive_first():
    def check():
        with deadlock("worker 0 is in recv from rank 1 with tag 7", "worker 1 is in recv from rank 0"):
            mailbox = world.current().mailbox(world.current().default_group)
            transfers = [
                call(torch.ones(9000), 1 - gw.rank(), 0, 60) for call in (mailbox.send, mailbox.receive)
            ]
            for transfer in transfers:
                transfer.wait()
            mailbox.receive(torch.ones(1), 1 - gw.rank(), 7, 60).wait()

    shared_pool(2).run(check)


def test_a_thread_that_will_make_the_missing_call_is_waited_for():
    def check():
        with Restarted():
            if gw.rank() == 0:
                late = threading.Timer(LONG_S, gw.barrier, kwargs={"name": "first"})
                late.daemon = True
                late.start()
            else:
                gw.barrier(name="first")
            gw.barrier(name="second")

    shared_pool(2).run(check)


def test_a_future_that_was_left_for_later_runs_once_its_worker_is_blocked():
    def check():
        with Restarted():
            operation = Operation("lazy", {"kind": "test"}, lambda *_: None)
            future = world.current().default_group.submit(operation, in_background=False)
            if gw.rank():
                future.wait()
            gw.barrier(group=gw.new_group([0, 1]))
            future.wait()

    shared_pool(2).run(check)


def slowly(function):
    def call(*arguments):
        time.sleep(LONG_S)
        return function(*arguments)

    return call


@pytest.mark.slow
def test_slow_work_is_no_deadlock(tmp_path):
    def check():
        with Restarted():
            # A transfer that one rank has finished, and the other runs in the background.
            run = slowly(lambda *_: None) if gw.rank() else lambda *_: None
            future = world.current().default_group.submit(Operation("slow", {"kind": "test"}, run))
            time.sleep(0.05)
            future.wait()
            gw.barrier(group=gw.new_group([0, 1]))

            # A shard that is busy with a push.
            store = gw.kv.create("dist_sync")
            store.init("w", torch.ones(1))
            store.barrier()
            with mock.patch.object(Shard, "push_small", slowly(Shard.push_small)):
                gw.barrier()
                store.push("w", torch.ones(1))
                assert store.pull("w").item() == 2

            # A background save that one worker waits for, while the other waits for that worker.
            state = gw.State(step=0)
            with mock.patch.object(saving._Save, "_write_files", slowly(saving._Save._write_files)):
                state.save(tmp_path, background=True)
                if gw.rank():
                    state.wait()
                gw.barrier()
                state.wait()

            # A wait that will time out.
            if gw.rank():
                future = gw.barrier_async(name="last")
                with pytest.raises(gw.DeadlineError):
                    future.wait(LONG_S)
            gw.barrier(name="before")
            future.wait() if gw.rank() else gw.barrier(name="last")

    shared_pool(2).run(check)


@pytest.mark.slow
def test_a_worker_that_only_stays_for_its_shard_is_not_waited_for():
    def check():
        check.store = gw.kv.create("dist_sync")
        gw.barrier()
        if gw.rank() == 0:
            raise SystemExit(0)
        gw.barrier()

    with Pool(2) as pool:
        _, error = pool.outcomes(check)
    assert isinstance(error, gw.MismatchError)
    assert "worker 0 is at the end of the script; worker 1 is in barrier" in str(error)


@pytest.mark.slow
def test_an_early_return_ends_an_elastic_horovod_job_with_no_restart(tmp_path):
    script = """
        import torch
        import horovod.torch as hvd

        hvd.init()

        @hvd.elastic.run
        def train(state):
            print("called")
            if hvd.rank() == 0:
                hvd.allreduce(torch.ones(1), name="loss")

        try:
            train(hvd.elastic.TorchState(step=0))
        except hvd.HorovodInternalError as error:
            print(error, flush=True)
            raise
    """
    outcome = gradwire_run("-n", 2, "--max-restarts", 3, write_script(tmp_path, script))
    assert outcome.status == 1 and "restart 1" not in outcome.stderr, outcome
    for rank in range(2):
        called, error = outcome.lines(rank)
        assert called == "called" and "loss' (script.py:11); worker 1 is in the return from its" in error


@pytest.mark.slow
@pytest.mark.service
def test_torchrun_needs_no_launcher_of_ours(tmp_path):
    script = """
        import gradwire as gw

        try:
            gw.barrier(name=f"only {gw.rank()}")
        except gw.MismatchError as error:
            print(f"{error}\\n", end="")
    """
    with Network(1) as network:
        command = network[0].command("torchrun", "--nproc-per-node=2", write_script(tmp_path, script))
        outcome = run_command(command).succeeded()
    assert outcome.stdout.count("worker 0 is in barrier 'only 0' (script.py:5); worker 1 is in barrier") == 2
