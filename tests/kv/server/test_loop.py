"""A real server in this process, with many more workers than it has threads."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from gradwire.job import Role, Settings
from gradwire.kv import optimizer
from gradwire.kv.client.client import Client
from gradwire.kv.client.connections import RemoteLink
from gradwire.kv.optimizers import UpdateSchedule
from gradwire.kv.placement import KeyPlacement, KeySpec
from gradwire.kv.protocol import DENSE, Mode
from gradwire.kv.server import loop
from gradwire.kv.server.service import ShardService
from gradwire.kv.table import cores
from gradwire.kv.table.table import Table, Term
from tests.kv.server.replicas.cluster import StandInMember
from tests.support.jobs import wait_until

WORKERS = 24
SPEC = KeySpec.of("w", (4, 2), "float32")


class Job:
    def __init__(self):
        self.values, self.disruption = {}, None
        settings = Settings(workers=WORKERS, servers=1, force_tcp=True)
        self.service = ShardService(StandInMember(self, replace(settings, role=Role.SERVER)))
        self.members = [StandInMember(self, replace(settings, rank=rank)) for rank in range(WORKERS)]

    def connect(self, rank):
        return RemoteLink(self.members[rank], Role.SERVER, 0, (0, 0), Mode(), is_main=True)


@pytest.fixture
def job(monkeypatch):
    monkeypatch.setattr(loop, "_MOST_THREADS", 2)
    job = Job()
    yield job
    job.service.close()
    job.service.retire()


def test_requests_that_wait_for_another_worker_hold_no_thread(job):
    def train(rank):
        with contextlib.closing(client := Client(lambda _: [job.connect(rank)], rank, Mode())):
            client.init([SPEC], [np.zeros(8, np.float32)])
            for step in range(1, 4):
                if rank == step:
                    waiters = job.service._stores[0, 0].shard.workers.waiters
                    wait_until(lambda w=waiters: sum(map(len, list(w.values()))) == WORKERS - 1, "the others")
                    threads.append(job.service._loop._threads)
                value = np.full(8, step * rank, np.float32)
                client.links[0].send("push", ([("w", DENSE, step)], 0, step, None, rank), [value], [], False)
                client.pull({"w": value})
                assert value.tolist() == [step * sum(range(WORKERS))] * 8
                client.ask(0, "barrier")

    threads = []
    with ThreadPoolExecutor(WORKERS) as workers:
        list(workers.map(train, range(WORKERS), timeout=60))
    assert len(threads) == 3 and max(threads) <= 8  # two, unless this machine stood still


def test_workers_that_freeze_in_the_middle_of_a_request_do_not_shut_out_the_others(job):
    links = [job.connect(rank) for rank in range(6)]
    for link in links[1:]:
        link._connection._socket.send(b"\x10\x00")
    with contextlib.closing(client := Client(lambda _: links[:1], 0, Mode())):
        (thread := threading.Thread(target=client.init, args=([SPEC], [np.ones(8, np.float32)]))).start()
        thread.join(30)
        assert not thread.is_alive()
    for link in links[1:]:
        link._connection.close()


@pytest.mark.parametrize("name", ["sgd", "adam", "adagrad", "rowwise_adagrad"])
@pytest.mark.parametrize("shape", [(1024, 1024), (1001, 777), (100_003, 7)])
def test_an_update_gives_the_same_bits_on_any_number_of_cores(name, shape):
    random, rule = np.random.default_rng(0), UpdateSchedule(optimizer(name)).rule()
    gradients, slots = random.normal(size=(3, *shape)).astype(np.float32), random.permutation(shape[0])

    def train(count):
        cores.use_cores(count)
        table = Table(KeyPlacement(KeySpec.of("w", shape, "float32"), 1), 0)
        table.apply([Term(gradient.copy()) for gradient in gradients], rule)
        table.apply([Term(gradients[0].copy(), slots)], rule)
        return table.weight.tobytes(), table.state.tobytes()

    try:
        assert train(3) == train(1)
    finally:
        cores.use_cores(1)


def test_a_large_update_is_divided_among_threads_and_a_small_one_is_not():
    def threads_for(nbytes):
        runs = {}
        cores.in_pieces(lambda run: runs.update({threading.get_ident(): run}), 10, nbytes)
        assert sorted(row for run in runs.values() for row in range(10)[run]) == [*range(10)]
        return len(runs)

    cores.use_cores(3)
    try:
        assert (threads_for(100 << 10), threads_for(100 << 20)) == (1, 3)
    finally:
        cores.use_cores(1)
