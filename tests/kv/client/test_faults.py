"""Workers and servers that leave, die or freeze. The pool keeps the survivors running."""

import os
import signal
import time

import pytest
import torch

import gradwire as gw
from tests.support.jobs import gradwire_run, write_script
from tests.support.pool import Pool

KEPT = {}  # in each worker: stores that outlive one call


def kept():
    from tests.kv.client import test_faults  # a function that travels by value would get a copy

    return test_faults.KEPT


def open_stores():
    for name, options in {"dist_sync": {}, "dist_async": {"staleness": 0}}.items():
        store = kept()[name] = gw.kv.create(name, **options)
        store.init("w", torch.zeros(200_000))
        store.set_optimizer(gw.kv.optimizer("sgd"))
        store.pushpull("w", torch.ones(200_000))
        store.barrier()


def timed_failures():
    """A step on each store. Gives its error and how long that took."""
    outcomes = []
    for store in kept().values():
        started = time.monotonic()
        with pytest.raises(gw.Error) as caught:
            store.pushpull("w", torch.ones(200_000))
        outcomes.append((caught.value, time.monotonic() - started))
    return outcomes


def assert_prompt(outcomes, words):
    for error, seconds in outcomes:
        assert isinstance(error, gw.PeerError) and words in str(error)
        assert seconds < 5


def test_a_frozen_then_killed_server():
    with Pool(workers=1, servers=1, env={"GRADWIRE_STALL_TIMEOUT_S": "3"}) as pool:
        pool.run(lambda: gw.kv.create("local").init(0, torch.zeros(1)))
        pool.run(open_stores)
        pool.kill("server", 0, signal.SIGSTOP)
        with pytest.raises(
            gw.DeadlineError, match=r"worker 0: kv pushpull: .* server 0, which does not answer"
        ):
            pool.run(lambda: kept().pop("dist_sync").pushpull("w", torch.ones(200_000)))
        pool.kill("server", 0)
        assert_prompt(pool.run(timed_failures)[0], "worker 0: kv pushpull: server 0 was killed by SIGKILL")


@pytest.mark.parametrize("servers", [1, 0])
def test_a_killed_worker(servers):
    with Pool(workers=2, servers=servers) as pool:
        pool.run(open_stores)
        survivor, _ = pool.outcomes(
            lambda: os.kill(os.getpid(), signal.SIGKILL) if gw.rank() else timed_failures()
        )
        assert_prompt(survivor, "worker 1 was killed by SIGKILL")


def test_a_worker_that_stops_early_is_named_and_its_pushes_count(pool):
    def work():
        store, done = gw.kv.create("dist_sync"), 0
        store.init("w", torch.zeros(1))
        if store.rank:
            store.push("w", torch.ones(1))
            store.push("w", torch.ones(1))
            return None
        with pytest.raises(gw.PeerError, match=r"worker 1 left the store and did not push key 'w'; give all"):
            for _ in range(5):
                store.pushpull("w", total := torch.ones(1))
                done += total.item() == 2
        return done

    assert pool.run(work) == [2, None]


def test_a_worker_keeps_serving_its_shard_after_its_script_has_ended(tmp_path):
    script = write_script(
        tmp_path,
        """
        import time, torch, gradwire as gw
        from gradwire.collectives import world

        store = gw.kv.create("dist_async")
        store.set_optimizer(gw.kv.optimizer("sgd", learning_rate=1))
        store.init("w", torch.zeros(200_000))
        while store.rank and not world.current().member.departure("worker", 0):
            time.sleep(0.01)
        for _ in range(5 if store.rank else 2):
            store.push("w", torch.ones(200_000))
        print(store.pull("w").unique().tolist())
        """,
    )
    outcome = gradwire_run("-n", 2, script).succeeded()
    assert (outcome.lines(0), outcome.lines(1)) == (["[-2.0]"], ["[-7.0]"])
