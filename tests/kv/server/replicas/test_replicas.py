"""Shards and their copies through commits and losses, in this process. `test_jobs` has the real jobs."""

import random
import threading
from collections import Counter

import numpy as np
import pytest

from gradwire.errors import DeadlineError, Error, PeerError, UsageError
from gradwire.job import Settings
from gradwire.kv import optimizer
from gradwire.kv.client.client import Client, RowQuery
from gradwire.kv.client.dist_stores import DistStores
from gradwire.kv.client.values import Rows
from gradwire.kv.optimizers import UpdateSchedule
from gradwire.kv.placement import KeySpec
from gradwire.kv.protocol import Mode
from gradwire.kv.server.replicas.deltas import Delta, Place
from gradwire.kv.server.replicas.keeper import Keeper
from gradwire.kv.server.replicas.links import choose_keepers
from gradwire.kv.table import contents
from tests.kv.server.replicas.cluster import Cluster, StandInMember, snapshot
from tests.support.jobs import wait_until

ROWS, DIM = 40, 3
FIXED = KeySpec("fixed", (ROWS, DIM), "float32", True, 0, (1, 1.0))
GROWING = KeySpec("growing", (0, DIM), "float32", True, 1 << 18, (2, 1.0))
VECTOR = KeySpec("vector", (ROWS * DIM,), "float32", True)
ADAM, ADAGRAD, SGD = (
    UpdateSchedule(optimizer(name, learning_rate=1)).rule() for name in ("adam", "adagrad", "sgd")
)
ACTS = ["rows", "rows", "rows", "dense", "lookup", "init"]


def fill(client, specs=(FIXED, GROWING, VECTOR)):
    client.init(specs, [None if spec.normal else np.ones(spec.shape, np.float32) for spec in specs])
    client.join(spec.key for spec in specs)
    return client


def act(client, kind, seed):
    generator = np.random.default_rng(seed)
    ids = generator.choice(ROWS, 7, replace=False)
    rows, dense = (generator.standard_normal((count, DIM), np.float32) for count in (len(ids), ROWS))
    rule = ADAM if seed % 8 else ADAGRAD  # another kernel starts from new state
    if kind == "rows":
        client.push({"fixed": Rows(ids, rows), "growing": Rows(ids * (1 + seed % 3), rows)}, rule)
    elif kind == "dense":
        client.push({"fixed": dense, "vector": dense.ravel()}, rule if seed % 3 else None)
    elif kind == "lookup":
        client.pull_rows([RowQuery("growing", ids + seed, 2)])
    elif seed not in client.placements:
        client.init([KeySpec.of(seed, (ROWS, DIM), "float32")], [dense])


def reference(acts):
    """One shard, which never commits."""
    client = fill(Client.in_process(Mode(), Settings()))
    for kind, seed in acts:
        act(client, kind, seed)
    return snapshot([client.local_shard])


@pytest.mark.parametrize("seed", range(8))
def test_no_loss_of_fewer_processes_than_replicas_changes_a_bit(seed):
    """Losses come between commits, within one, after one that not all workers saw, and within a recovery."""
    chance = random.Random(seed)
    replicas = chance.choice([2, 2, 3])
    done, number = [], 1
    with Cluster(chance.randint(replicas, 4), replicas, force_tcp=seed % 2) as cluster:
        client = fill(cluster.client)
        client.commit(number)
        for _ in range(10):
            steps = [(chance.choice(ACTS), chance.randrange(100)) for _ in range(chance.randrange(4))]
            for step in steps:
                act(client, *step)
            if chance.random() < 0.4:
                number += 1
                client.commit(number)
                done += steps
                continue
            everyone = range(len(cluster.servers))
            committed = chance.sample(everyone, chance.randint(0, len(everyone)))
            for shard in committed:
                client.ask(shard, "commit", number + 1)
            if len(committed) == len(everyone) and chance.random() < 0.5:
                number, done = number + 1, done + steps
            victims = chance.sample(everyone, chance.randrange(replicas))
            for victim in victims:
                cluster.kill(victim)
            fewest = max(replicas, len(everyone) - len(victims))
            cluster.regroup(chance.choice([None, chance.randint(fewest, 4)]))
            if chance.random() < 0.4:  # a worker dies when only some shards have returned
                for shard in chance.sample(range(len(cluster.servers)), 2):
                    assert client.ask(shard, "roll_back", number) is not None
                cluster.regroup(chance.choice([None, 4]))
            assert client.roll_back(number)
            assert cluster.snapshot() == reference(done)
            number += 1
            client.commit(number)


@pytest.mark.parametrize("evict", ["lru", "lfu"])
def test_a_bounded_table_evicts_and_admits_after_losses_as_it_would_have(evict):
    spec = GROWING._replace(max_rows=12, evict=evict, admit_after=2)

    def step(client, seed):
        generator = np.random.default_rng(seed)
        ids, rows = generator.choice(ROWS, 9, replace=False), generator.standard_normal((9, DIM), np.float32)
        client.push({"growing": Rows(ids, rows)}, ADAM)
        if seed % 5 == 0:
            for shard, own in enumerate(client.placements["growing"].positions(ids)):
                client.ask(shard, "delete_rows", "growing", inputs=[ids[own[:2]]])
                client.ask(shard, "write_rows", "growing", inputs=[ids[own[2:]], rows[own[2:]]])

    with Cluster(2, 1) as calm, Cluster(2, 2) as cluster:
        fill(calm.client, [spec])
        client = fill(cluster.client, [spec])
        for number in range(1, 41):
            step(calm.client, number)
            step(client, number)
            client.commit(2 * number)
            if number % 7 == 0:
                step(client, 5)
                cluster.kill(number % 2)
                assert cluster.recover(2 * number)
                client.commit(2 * number + 1)
            assert cluster.snapshot() == calm.snapshot()
        assert cluster.shard(0).tables["growing"].tally.evicted > 10


def test_a_copy_is_rebuilt_by_the_commit_after_a_recovery_and_not_before():
    with Cluster(2, 2) as cluster:
        client = fill(cluster.client)
        act(client, "rows", 1)
        client.commit(1)
        for number, victim in enumerate([0, 1, 0], 1):
            cluster.kill(victim)
            assert cluster.recover(number)
            client.commit(number + 1)
        cluster.kill(1)
        assert cluster.recover(4)
        cluster.kill(1)  # the replacement again: the survivor still has everything
        assert cluster.recover(4)
        assert cluster.snapshot() == reference([("rows", 1)])
        cluster.kill(0)
        assert not cluster.recover(4)


def test_a_keeper_that_dies_fails_the_commit_and_the_one_before_stands():
    with Cluster(2, 2) as cluster:
        client = fill(cluster.client)
        client.commit(1)
        act(client, "dense", 1)
        cluster.kill(1)
        with pytest.raises(PeerError, match="server 0 cannot reach a copy of a shard: server 1 was killed"):
            client.ask(0, "commit", 2)
        assert cluster.recover(1)
        assert cluster.snapshot() == reference([])


def test_a_keeper_that_does_not_answer_is_named(monkeypatch):
    with Cluster(2, 2, stall_timeout_s=0.1) as cluster:
        fill(cluster.client).commit(1)
        woken = threading.Event()
        monkeypatch.setattr(Keeper, "_add", lambda *_: woken.wait(60))
        try:
            with pytest.raises(DeadlineError, match="server 1, which keeps a copy of a shard"):
                cluster.client.ask(0, "commit", 2)
        finally:
            woken.set()


def test_a_copy_that_could_not_take_a_delta_is_replaced_whole(monkeypatch, caplog):
    with Cluster(2, 2) as cluster:
        client = fill(cluster.client)
        act(client, "rows", 1)
        with monkeypatch.context() as patch:
            patch.setattr(contents, "apply", lambda *_: np.empty(1 << 60, np.uint8))
            client.commit(1)
            client.commit(2)
            wait_until(lambda: caplog.text.count("cannot keep a copy") == 2, "both keepers to fail")
        cluster.disruption = "a worker raised"
        with pytest.raises(PeerError):
            client.commit(3)
        assert cluster.recover(2)
        client.commit(3)
        cluster.kill(0)
        assert cluster.recover(3)
        assert cluster.snapshot() == reference([("rows", 1)])


def test_with_all_copies_gone_a_checkpoint_is_needed_and_then_reaches_the_copies(tmp_path):
    with Cluster(3, 2) as cluster:
        client, prefix = fill(cluster.client), str(tmp_path / "store")
        act(client, "rows", 1)
        client.settle()
        client.ask_all("start_save", prefix, False)
        files = client.ask_all("finish_save", prefix)
        act(client, "rows", 2)
        client.commit(1)
        cluster.kill(0)
        cluster.kill(1)
        assert not cluster.recover(1)
        with pytest.raises(Error, match="has lost its contents; load a checkpoint"):
            client.commit(2)
        client.ask_all("load", files, {})
        for number, victim in enumerate([1, 2, 0], 2):
            client.commit(number)
            cluster.kill(victim)
            assert cluster.recover(number)
            assert cluster.snapshot() == reference([("rows", 1)])


@pytest.mark.parametrize("shards", [None, 3])
def test_asynchronous_pushes_since_the_commit_count_once_on_every_shard(shards):
    ones = {"vector": np.ones(VECTOR.shape, np.float32)}
    with Cluster(2, 2, synchronous=False) as cluster:
        client = fill(cluster.client, [VECTOR])
        for number in (1, 2, 3):
            client.push(ones, SGD)
            client.commit(number)
            committed = client.pushes.copy()
            client.push(ones, SGD)
            client.settle()
            if shards is None:
                cluster.kill(number % 2)
            assert cluster.recover(number, shards)
            client.pushes = committed
        client.push(ones, SGD)
        client.pull({"vector": (out := np.empty(VECTOR.shape, np.float32))})
        assert set(out) == {1 - 4}


def test_a_commit_sends_the_rows_touched_even_after_a_recovery(monkeypatch):
    sent, of = [], Delta.of

    def measured(*arguments):
        delta = of(*arguments)
        sent.append(sum(array.nbytes for array in delta.arrays.values()))
        return delta

    with Cluster(2, 2) as cluster:
        client = fill(cluster.client, [FIXED._replace(shape=(100_000, DIM)), GROWING])
        act(client, "rows", 1)
        client.commit(1)
        monkeypatch.setattr(Delta, "of", measured)
        act(client, "rows", 2)
        client.commit(2)
        act(client, "rows", 3)
        assert cluster.recover(2)
        client.commit(3)
    assert len(sent) == 4 and 0 < max(sent) < 1000


def test_copies_go_once_they_are_outdated_or_their_store_is_closed():
    with Cluster(2, 2) as cluster:
        client = fill(cluster.client)
        client.commit(1)
        assert cluster.recover(1, shards=3)
        client.commit(2)
        assert set(cluster.copies(1)) == {Place(0, 2), Place(1, 2), Place(0, 3)}
        client.commit(3)
        assert set(cluster.copies(1)) == {Place(0, 3)}
        client.close()
        wait_until(lambda: not any(map(cluster.copies, range(3))), "the copies to go")


def test_a_job_that_cannot_recover_refuses_replicas_under_any_launcher():
    member = StandInMember(None, Settings.from_environment({"GRADWIRE_REPLICAS": "2"}))
    with pytest.raises(UsageError, match="unset it, or start the job with `gradwire run --max-restarts R`"):
        DistStores().join(member, Mode())


@pytest.mark.parametrize("hosts", ["a", "aa", "aaaaa", "ab", "aabb", "abab", "aaab", "aabbcc", "abcd"])
@pytest.mark.parametrize("replicas", [1, 2, 3])
def test_copies_are_in_other_processes_on_as_many_hosts_as_can_be(hosts, replicas):
    keepers = choose_keepers(hosts, replicas)
    for shard, own in enumerate(keepers):
        assert len({shard, *own}) == 1 + len(own) == min(replicas, len(hosts))
        assert len({hosts[rank] for rank in (shard, *own)}) == min(replicas, len(set(hosts)))
    if replicas == 2 and len(set(Counter(hosts).values())) == 1:
        assert max(Counter(rank for own in keepers for rank in own).values(), default=1) == 1
