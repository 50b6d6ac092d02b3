"""Tables with a store each share their connections, and nothing else."""

import gc
import os
import resource
import threading

import psutil
import pytest
import torch
from torch import nn

import gradwire as gw
from tests.kv.conftest import pool_of


def sgd(rate=0.1):
    return gw.kv.optimizer("sgd", learning_rate=rate)


def footprint(pid):
    process = psutil.Process(pid)
    return process.num_fds(), process.num_threads(), process.memory_info().vms >> 30


@pytest.mark.parametrize("layout", ["one server", "shards in three workers"])
def test_descriptors_threads_and_address_space_do_not_grow_with_the_tables(layout):
    def work(holder):
        def step():
            for table in tables:
                table.prefetch(torch.arange(3))
                table._lookups._upcoming[0].fetch.result(30)
                table(torch.arange(3)).sum().backward()
            gw.barrier()
            found = [*footprint(os.getpid()), *footprint(holder)]
            gw.barrier()
            return found

        tables = [gw.kv.Embedding(5, 2, optimizer=sgd())]
        few = step()
        tables += [gw.kv.Embedding(5, 2, optimizer=sgd(), seed=0) for _ in range(40)]
        return max(now - before for now, before in zip(step(), few, strict=True))

    pool = pool_of(layout)
    pool.run(gw.init)
    assert max(pool.run(work, pool.pid("server" if layout == "one server" else "worker", 0))) <= 2


def test_each_table_keeps_its_own_optimizer_and_outlives_the_others(pool):
    def work():
        tables = [gw.kv.Embedding(1, 1, std=0, name="same") for _ in range(3)]
        for rate, table in enumerate(tables):
            table.store.set_optimizer(sgd(rate))
        del tables[0], table
        gc.collect()
        for table in tables:
            table(torch.tensor(0)).backward()
        return [table.to_embedding().weight.item() for table in tables]

    assert pool.run(work) == [[-2, -4]] * 2


def test_a_table_that_one_worker_drops_fails_the_others_wait_for_it_alone(pool):
    def work():
        kept, dropped = (gw.kv.Embedding(1, 1, std=0, optimizer=sgd(1), seed=0) for _ in range(2))
        if gw.rank():
            del dropped
            gc.collect()
        else:
            dropped(torch.tensor(0)).backward()
            with pytest.raises(gw.PeerError, match="worker 1 left the store"):
                dropped(torch.tensor(0))
        kept(torch.tensor(0)).backward()
        return kept.to_embedding().weight.item()

    assert pool.run(work) == [-2, -2]


def test_threads_may_use_and_drop_tables_at_once(pool):
    def work():
        tables = [gw.kv.Embedding(1, 1, "dist_async", std=0, optimizer=sgd(1), seed=0) for _ in range(3)]
        spares = [gw.kv.Embedding(1, 1, "dist_async", seed=0) for _ in range(20)]

        def train(table):
            for _ in range(20):
                table(torch.tensor(0)).backward()

        threads = [threading.Thread(target=train, args=[table]) for table in tables]
        for thread in threads:
            thread.start()
        while spares:
            spares.pop().store.client.close()  # as its finalizer would, which takes no lock
        for thread in threads:
            thread.join()
        for table in tables:
            table.store.barrier()
        return [table.to_embedding().weight.item() for table in tables]

    assert pool.run(work) == [[-40] * 3] * 2


def test_many_tables_save_in_the_background_and_load(pool, tmp_path):
    def work():
        model = nn.ModuleList(gw.kv.Embedding(4, 2, optimizer=sgd(), seed=0) for _ in range(12))
        state, saved = gw.State(model=model), [table.to_embedding().weight for table in model]
        state.save(tmp_path, background=True)
        sum(table(torch.arange(4)).sum() for table in model).backward()
        assert state.load(tmp_path)
        torch.testing.assert_close([table.to_embedding().weight for table in model], saved)

    pool.run(work)


@pytest.mark.parametrize("role", ["worker", "server"])
def test_running_out_of_descriptors_names_the_remedy(pool, role):
    def work(pid):
        if gw.rank() == 0:
            limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
            resource.prlimit(pid, resource.RLIMIT_NOFILE, (psutil.Process(pid).num_fds() + 60, limits[1]))
            try:
                with pytest.raises(gw.Error, match=f"{role} 0 is running out of file descriptors.*ulimit -n"):
                    while True:
                        stores.append(gw.kv.create("dist_sync"))
            finally:
                resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
        count = gw.broadcast_object(len(stores))
        for _ in range(count + 1 if gw.rank() else 0):  # the failed one used up a number too
            gw.kv.create("dist_sync")
        return gw.kv.Embedding(3, 2).to_embedding().weight.shape

    stores = []
    pool.run(gw.init)
    assert pool.run(work, pool.pid(role, 0)) == [(3, 2)] * 2
