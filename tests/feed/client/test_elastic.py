"""Feeds through recoveries: rollbacks, other ranks and sizes, replaced workers and replaced feeders."""

import gc
import itertools
import os
import signal
import threading

import psutil
import pytest
import torch

import gradwire as gw
from gradwire.collectives import world
from gradwire.job import Role
from gradwire.runtime.participant import participants_of
from tests.feed.datasets import Large, Numbers, Seasonal
from tests.feed.helpers import indices
from tests.support.pool import shared_pool
from tests.support.requirements import ROOT

SIZE, EPOCHS = 20, 3


class Noisy(Numbers):
    def __getitem__(self, index):
        return index + torch.rand(()) / 2


def only_in_a_feeder():
    """No worker can stand in for a lost feeder, so it must wait for the replacement."""
    assert not world.is_initialized()
    return Noisy(SIZE)


def enter_generation(feed):
    for participant in participants_of(feed):
        participant.enter_generation()


def joined(share):
    return list(itertools.chain(*gw.allgather_object(share.tolist())))


def read_through_faults(markers, faults):
    """The global batches of all epochs, and each epoch's validation samples."""

    def strike(*moment):
        role, rank = faults.get(moment, (None, None))
        marker = markers / repr(moment)
        if gw.rank() == (rank if role is Role.WORKER else 0) and role and not marker.exists():
            marker.touch()
            victims = {record.rank: record.pid for record in world.current().member.members(role)}
            os.kill(os.getpid() if role is Role.WORKER else victims[rank], signal.SIGKILL)

    feed = gw.Feed(only_in_a_feeder, batch_size=2, shuffle=True)
    validation = gw.Feed(Numbers(11), batch_size=1)
    state = gw.State(feed=feed, epoch=0, batches=[], validated=[])
    assert len(feed) == 4

    @gw.elastic
    def read(state):
        while state.epoch < EPOCHS:
            for step, share in enumerate(state.feed):
                strike("train", state.epoch, step)
                state.batches.append(joined(share))
                state.commit()
            seen = []
            for step, share in enumerate(validation):
                strike("validate", state.epoch, step)
                seen += joined(share)
            state.validated.append(seen)
            state.epoch += 1

    read(state)
    return state.batches, state.validated


@pytest.mark.slow
def test_every_sample_counts_once_through_replacements_and_a_shrink(tmp_path):
    faults = {
        ("train", 0, 1): (Role.FEEDER, 0),
        ("train", 1, 0): (Role.WORKER, 0),  # the last commit is at the end of the epoch before
        ("validate", 1, 2): (Role.WORKER, 1),  # no restart is left, so worker 2 becomes worker 1
    }
    results = gw.run(
        lambda: read_through_faults(tmp_path, faults),
        workers=3,
        feeders=1,
        max_restarts=2,
        min_workers=2,
        env={"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)},
    )
    alone = gw.Feed(Noisy(SIZE), global_batch_size=6, shuffle=True)
    expected = [batch.tolist() for _ in range(EPOCHS) for batch in alone]
    assert results == [(expected, [list(range(11))] * EPOCHS)] * 2
    assert len(list(tmp_path.iterdir())) == len(faults)


def count_steps_through_a_fault(marker):
    """Never lets a loop run out, as frameworks do not."""
    loader = gw.Feed(Seasonal(SIZE), global_batch_size=6, shuffle=True).as_loader()
    state = gw.State(loader=loader, rows=[])

    @gw.elastic
    def read(state):
        for epoch in range(len(state.rows) // len(loader), EPOCHS):
            loader.set_epoch(epoch)
            for numbers, told, _ in itertools.islice(loader, len(loader)):
                if len(state.rows) == len(loader) + 2 and gw.rank() == 1 and not marker.exists():
                    marker.touch()
                    os.kill(os.getpid(), signal.SIGKILL)
                state.rows.append((joined(numbers), set(joined(told))))
                state.commit()

    read(state)
    return state.rows


@pytest.mark.slow
def test_set_epoch_goes_on_from_the_commit_after_a_recovery(tmp_path):
    results = gw.run(
        lambda: count_steps_through_a_fault(tmp_path / "struck"),
        workers=2,
        feeders=1,
        max_restarts=1,
        env={"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)},
    )
    alone = gw.Feed(Numbers(SIZE), global_batch_size=6, shuffle=True)
    assert results == [[(batch.tolist(), {epoch}) for epoch in range(EPOCHS) for batch in alone]] * 2
    assert (tmp_path / "struck").exists()


@pytest.mark.parametrize("committed", [0, 1, 4])
def test_a_rollback_from_any_later_step_repeats_the_same_batches(committed):
    def read():
        feed = gw.Feed(Numbers(22), batch_size=2, shuffle=True)
        list(itertools.islice(feed, committed))
        cursor = feed.state_dict()
        expected = [indices(feed), indices(feed)]
        for steps in range(7):
            feed.load_state_dict(cursor)
            abandoned = itertools.chain(feed, feed)
            list(itertools.islice(abandoned, steps))
            feed.load_state_dict(cursor)
            assert feed.last_share is None and [indices(feed), indices(feed)] == expected
        return expected

    rests, wholes = zip(*shared_pool(workers=3, feeders=2).run(read), strict=True)
    assert sum(map(len, rests)) == max(0, 22 - 6 * committed)
    assert sorted(itertools.chain(*wholes)) == list(range(22))


def test_a_training_feed_outside_the_state_starts_over_and_warns(caplog):
    training, validation = gw.Feed(Numbers(6), batch_size=2), gw.Feed(Numbers(6), batch_size=2)
    next(iter(training))
    with torch.no_grad():
        next(iter(validation))
    for feed, warnings in ((validation, 0), (training, 1)):
        enter_generation(feed)
        assert indices(feed) == list(range(6)) and caplog.text.count("add it to gw.State") == warnings


def test_fifty_rollbacks_leave_nothing_behind():
    def growth():
        def held():
            gc.collect()
            with open("/proc/self/maps") as maps:
                return (
                    psutil.Process().num_fds(),
                    threading.active_count(),
                    maps.read().count("gradwire-batch"),
                )

        feed = gw.Feed(Large(3000), batch_size=1, prefetch_bytes=2_000_000)
        cursor = feed.state_dict()

        def held_after(rollbacks):
            for _ in range(rollbacks):
                list(itertools.islice(feed, 3))
                enter_generation(feed)
                feed.load_state_dict(cursor)
            return held()

        return [late - early for early, late in zip(held_after(10), held_after(50), strict=True)]

    for descriptors, threads, segments in shared_pool(workers=3, feeders=2).run(growth):
        # Each feeder may keep eight spare segments, of two descriptors each.
        assert threads <= 0 and segments <= 16 and descriptors <= 32
