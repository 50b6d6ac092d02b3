"""Groups too large for every rank to have a link to every other. The workers are threads."""

import random
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import pytest

from gradwire.collectives.mesh import links
from gradwire.collectives.mesh.tree import FAN_OUT, Place
from gradwire.errors import Error, MismatchError, PeerError
from gradwire.job import Settings
from gradwire.membership.coordinator.server import Coordinator
from tests.support.jobs import wait_until
from tests.support.simulated import SimulatedWorker

# Ranks are dealt to the hosts in turn, and the hosts differ in size.
HOST_OF = [rank % 18 for rank in range(23)]
SIZE = len(HOST_OF)


@contextmanager
def simulated(**options):
    job = Settings(workers=SIZE, **options)
    with Coordinator(job.secret, job.counts) as coordinator:
        job = replace(job, coordinator=coordinator.endpoint)
        workers = [SimulatedWorker(job, rank, host) for rank, host in enumerate(HOST_OF)]
        try:
            yield workers
        finally:
            for worker in workers:
                worker.close()


def outcomes(workers, call):
    def attempt(worker):
        try:
            return call(worker, worker.member.settings.rank)
        except Error as error:
            return error

    threads = ThreadPoolExecutor(len(workers))
    try:
        return list(threads.map(attempt, workers, timeout=60))
    finally:
        threads.shutdown(wait=False)


@pytest.mark.parametrize("seed", range(20))
def test_the_places_of_all_ranks_make_one_shallow_forest(seed):
    rng = random.Random(seed)
    sizes = [rng.randint(1, 5) for _ in range(rng.randint(1, 90))]
    shuffled = iter(rng.sample(range(sum(sizes)), sum(sizes)))
    hosts = sorted(sorted(next(shuffled) for _ in range(size)) for size in sizes)
    places = [Place.of(position, hosts) for position in range(sum(sizes))]

    def subtree(position):
        assert all(places[child].parent == position for child in places[position].children)
        return [position, *(below for child in places[position].children for below in subtree(child))]

    top = places[0].top
    assert len(top) <= FAN_OUT and all(places[position].top == top for position in top)
    assert [position for root in top for position in subtree(root)] == [at for host in hosts for at in host]
    assert max(len(place.children) for place in places) <= 4 + 3 * (FAN_OUT - 1)


def test_every_rank_gets_every_note_however_long_and_in_whatever_order_calls_are_made():
    def calls(worker, rank):
        long = worker.call("long", bytes([rank]) * (300_000 if rank % 7 == 1 else 1))
        names = random.Random(rank).sample("abc", 3)
        with ThreadPoolExecutor(3) as threads:
            notes = dict(
                zip(
                    names,
                    threads.map(lambda name: worker.call(name, f"{name}{rank // 5}"), names),
                    strict=True,
                )
            )
        return [(note[0], len(note)) for note in long], notes, worker.hosts

    with simulated() as workers:
        results = outcomes(workers, calls)
        assert max(worker.sockets for worker in workers) < 12
    lengths = [(rank, 300_000 if rank % 7 == 1 else 1) for rank in range(SIZE)]
    notes = {name: [f"{name}{rank // 5}" for rank in range(SIZE)] for name in "abc"}
    hosts = [[rank for rank in range(SIZE) if HOST_OF[rank] == host] for host in range(18)]
    assert results == [(lengths, notes, hosts)] * SIZE


def test_every_rank_names_the_one_that_disagrees_and_the_group_goes_on():
    with simulated() as workers:
        for error in outcomes(workers, lambda worker, rank: worker.call("w", elements=4 + (rank == 21))):
            assert isinstance(error, MismatchError) and "rank 21 sent call(elements=5)" in str(error)
        assert outcomes(workers, lambda worker, rank: worker.call("w", rank)) == [[*range(SIZE)]] * SIZE


def test_a_stall_names_the_late_rank_and_not_those_in_between(caplog):
    def has_reported(rank):
        return any(f"worker {rank} has waited" in m and "waits for rank 21." in m for m in caplog.messages)

    def call(worker, rank):
        if rank == 21:
            wait_until(lambda: all(map(has_reported, set(range(SIZE)) - {21})), "everybody's report", 30)
        return worker.call("late")

    with simulated(stall_warning_s=0.3) as workers:
        outcomes(workers, lambda worker, rank: worker.call("first"))
        assert outcomes(workers, call) == [[None] * SIZE] * SIZE


def die(worker):
    for connection in worker.links._connections.values():
        connection._socket.shutdown(socket.SHUT_RDWR)
    worker.member.close()


@pytest.mark.parametrize("lost", [0, 4, 21], ids=["the root", "a leader", "a leaf"])
@pytest.mark.parametrize("leave", [die, SimulatedWorker.leave_generation])
def test_every_rank_names_a_lost_one(monkeypatch, lost, leave):
    monkeypatch.setattr(links, "_GRACE_S", 0.2)
    with simulated() as workers:
        outcomes(workers, lambda worker, rank: worker.call("first"))
        leave(workers[lost])
        for error in outcomes(workers[:lost] + workers[lost + 1 :], lambda worker, rank: worker.call("next")):
            assert isinstance(error, PeerError) and f"failed: worker {lost} " in str(error)


def test_a_death_is_named_while_the_ranks_in_between_are_busy(monkeypatch):
    monkeypatch.setattr(links, "_GRACE_S", 0.2)
    with simulated() as workers:
        outcomes(workers, lambda worker, rank: worker.call("first"))
        die(workers[21])
        (error,) = outcomes([workers[14]], lambda worker, rank: worker.call("next"))
        assert isinstance(error, PeerError) and "worker 21 ended without notice" in str(error)


@pytest.mark.parametrize("lost", [5, 4], ids=["a leaf", "a leader"])
def test_every_rank_names_one_that_left_before_the_group_had_formed(monkeypatch, lost):
    monkeypatch.setattr(links, "_GRACE_S", 0.2)
    with simulated() as workers:
        workers[lost].leave_generation()
        for error in outcomes(
            workers[:lost] + workers[lost + 1 :], lambda worker, rank: worker.call("first")
        ):
            assert isinstance(error, PeerError) and f"worker {lost} has left" in str(error)
