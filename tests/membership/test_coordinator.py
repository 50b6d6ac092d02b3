import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from gradwire import DeadlineError, PeerError, UsageError
from gradwire.errors import AuthenticationError, ProtocolError
from gradwire.job import Role, Settings
from gradwire.job.hosts import number
from gradwire.membership import Member
from gradwire.membership.client import connection as connection_module
from gradwire.membership.client import member as member_module
from gradwire.membership.coordinator.registry import GenerationPlan
from gradwire.membership.coordinator.server import Coordinator
from gradwire.wire import connect
from tests.support.jobs import wait_until

WORKER, SERVER = Role.WORKER, Role.SERVER
COUNTS = {WORKER: 3, SERVER: 1, Role.FEEDER: 0}


class Job:
    def __init__(self):
        self.settings = Settings(workers=3, servers=1)
        self.coordinator = Coordinator(self.settings.secret, COUNTS)
        self.members = []

    def join(self, rank, info=None, **changes):
        settings = replace(self.settings, rank=rank, coordinator=list(self.coordinator.endpoint), **changes)
        self.members.append(Member(settings, info))
        return self.members[-1]

    def clients(self):
        return self.coordinator._registry.connected.copy()

    def join_raw(self, rank):
        """A member that reads only when the test says so."""
        connection = connect(self.coordinator.endpoint, self.settings.secret)
        place = {
            "role": "worker",
            "rank": rank,
            "workers": 3,
            "host": "h",
            "node": "",
            "pid": 1,
            "info": None,
        }
        route = {"address": "", "dialled": "", "generation": 0, "version": member_module.__version__}
        connection.send({"op": "join", "id": 0, **place, **route})
        assert connection.receive(60).header["event"] == "welcome"
        assert "value" in connection.receive(60).header
        return connection


@pytest.fixture
def job():
    job = Job()
    with job.coordinator:
        yield job
    for member in job.members:
        member.close()


@pytest.fixture
def threads():
    with ThreadPoolExecutor(8) as executor:
        yield executor


@pytest.fixture(params=["lone", "connected"])
def member(request):
    return Member(Settings()) if request.param == "lone" else request.getfixturevalue("job").join(0)


def test_the_store_behaves_alike_with_and_without_a_socket(member, threads):
    waiting = threads.submit(member.get, "k", 60)
    member.put("k", {1: (b"x", None)})
    assert waiting.result() == member.get("k", timeout_s=0) == {1: [b"x", None]}
    member.delete("k")
    with pytest.raises(DeadlineError, match=r"worker 0 waited 0.01 s for 'k'"):
        member.get("k", timeout_s=0.01)
    assert sorted(threads.map(lambda _: member.add("n", 1), range(100))) == list(range(1, 101))


def test_a_bad_value_is_refused_and_the_member_lives(member):
    member.put("text", "a")
    for call in (
        lambda: member.put("k", object()),
        lambda: member.put("k", bytes(9 << 20)),
        lambda: member.add("text", 1),
        lambda: member.wait_for(WORKER, 9, 1),
    ):
        with pytest.raises(UsageError):
            call()
    assert member.get("text") == "a"


def test_members_see_one_another(job, threads):
    first = job.join(1, info="one")
    waiting = threads.submit(first.wait_for, WORKER, 3, 60)
    with pytest.raises(DeadlineError, match="workers 0, 2 to join"):
        first.wait_for(WORKER, 3, 0.01)
    job.join(2)
    assert job.join(-1, info=["zero"]).settings.rank == 0
    assert [(record.rank, record.info) for record in waiting.result()] == [
        (0, ["zero"]),
        (1, "one"),
        (2, None),
    ]


def test_a_wait_ends_when_its_owner_does_but_values_outlive_their_owner(job, threads):
    reader, owner = job.join(0), job.join(1)
    owner.put("given", 1)
    waiting = threads.submit(reader.get, "withheld", owner=(WORKER, 1))
    owner.close()
    with pytest.raises(PeerError, match=r"worker 1 ended without notice.*'withheld'"):
        waiting.result(60)
    assert reader.get("given", owner=(WORKER, 1)) == 1
    assert reader.departure(WORKER, 1) == job.join(2).departure(WORKER, 1) is not None
    assert reader.departure(WORKER, 2) is None


def test_a_process_that_dies_before_joining_is_not_waited_for(job, threads):
    waiting = threads.submit(job.join(0).wait_for, SERVER, 1, None)
    job.coordinator.report_exit(SERVER, 0, "was killed by SIGKILL")
    with pytest.raises(PeerError, match="server 0 was killed by SIGKILL before it joined"):
        waiting.result(60)


def test_subscribers_hear_of_the_past_and_may_call_the_member(job):
    first, news = job.join(0), queue.SimpleQueue()
    for role in (WORKER, SERVER):
        first.subscribe(
            role, lambda record: news.put((record.label, record.departure, first.add("calls", 1)))
        )
    job.join(0, role=SERVER).leave()
    heard = [news.get(timeout=60) for _ in range(3)]
    assert heard == [("worker 0", None, 1), ("server 0", None, 2), ("server 0", "exited", 3)]


def test_the_job_ends_with_its_last_worker(job):
    server, workers = job.join(0, role=SERVER), [job.join(rank) for rank in range(3)]
    for worker in workers[:2]:
        worker.leave()
    wait_until(lambda: server.departure(WORKER, 1), "the news")
    assert not server.ended.is_set()
    workers[2].leave()
    assert server.ended.wait(60)


def test_losing_the_coordinator_ends_every_wait(job, threads):
    member = job.join(0)
    waiting = threads.submit(member.get, "never")
    job.coordinator.close()
    with pytest.raises(PeerError, match="lost the coordinator"):
        waiting.result(60)
    assert member.ended.wait(60)


def test_a_stale_generation_is_refused_by_name_and_its_keys_are_gone(job):
    old = job.join(0)
    old.put("k", 1)
    assert job.coordinator.start_afresh(COUNTS) == 1
    assert old.ended.wait(60)
    with pytest.raises(ProtocolError, match=r"worker 1 on far belongs to generation 0.* in generation 1"):
        job.join(1, host="far")
    with pytest.raises(DeadlineError):
        job.join(0, generation=1).get("k", timeout_s=0)


def test_a_generation_has_new_ranks_and_keys_and_refuses_those_it_left_behind(job, threads):
    workers = [job.join(rank, process_id=rank, elastic=True) for rank in range(3)]
    server, switched = job.join(0, role=SERVER, process_id=3), threading.Event()
    server.on_generation(lambda _: switched.wait(60))
    server.put("address", "kept")
    for worker in workers:
        worker.enter_elastic(take_sigterm=False)
    workers[1].put("k", "old")
    waiting = threads.submit(workers[2].get, "never")
    job.coordinator.dismiss(0, "was evicted")
    with pytest.raises(PeerError, match="worker 0 was evicted"):
        waiting.result(60)
    newcomer = job.join(0, process_id=4, elastic=True, is_newcomer=True)
    newcomer.put("k", "private")
    assert (newcomer.get("k"), workers[2].get("k"), newcomer.disruption) == ("private", "old", None)

    calls = [threads.submit(m.regroup, name) for m, name in zip([*workers[1:], newcomer], "bcn", strict=True)]
    wait_until(lambda: sum(s.regroup_id is not None for s in job.clients()) == 3, "all to arrive")
    job.coordinator.form(
        GenerationPlan(workers=dict(zip([2, 4], number(WORKER, "aa"), strict=True)), retired=[1])
    )
    with pytest.raises(SystemExit):
        calls[0].result(60)
    wait_until(lambda: server.generation == 1, "the server to hear")
    assert not calls[1].done(), "workers wait for the server's callbacks"
    switched.set()
    assert calls[1].result(60).workers == ((2, "c"), (None, "n"))
    calls[2].result(60)
    assert [(m.settings.rank, m.settings.workers) for m in (workers[2], newcomer)] == [(0, 2), (1, 2)]
    assert newcomer.get("address") == "kept" and workers[2].departure(WORKER, 0) is None
    with pytest.raises(DeadlineError):
        newcomer.get("k", timeout_s=0)
    with pytest.raises(PeerError, match="worker 0 was evicted, and generation 0 is closed to it"):
        workers[0].put("k", "stale")
    with pytest.raises(ProtocolError, match="the job has gone on without it"):
        job.join(0, process_id=0)


def test_strangers_are_refused(job, monkeypatch):
    job.join(0)
    with pytest.raises(AuthenticationError):
        job.join(1, secret=b"another")
    for rank, changes, complaint in [(0, {}, "twice"), (3, {}, "too many"), (1, {"workers": 2}, "expects 2")]:
        with pytest.raises(UsageError, match=complaint):
            job.join(rank, **changes)
    monkeypatch.setattr(member_module, "__version__", "0.0.1")
    with pytest.raises(ProtocolError, match=r"worker 1 on far has gradwire 0.0.1"):
        job.join(1, host="far")


@pytest.mark.parametrize("request_", [{"op": "get", "id": 1}, {"op": "dance", "id": 1}, {"id": 1}])
def test_a_malformed_request_gets_an_error(job, request_):
    with job.join_raw(0) as connection:
        connection.send(request_)
        assert connection.receive(60).header["error"][0] == "ProtocolError"
    assert job.join(1).add("n", 1) == 1


def test_a_frozen_member_delays_nobody_and_is_not_evicted(job):
    member, value = job.join(0), bytes(4 << 20)
    member.put("large", value)
    with job.join_raw(1) as frozen:
        for request_id in range(1, 5):
            frozen.send({"op": "get", "id": request_id, "key": "large", "owner": None})
        assert [member.add("n", 1) for _ in range(20)][-1] == 20
        assert member.departure(WORKER, 1) is None
        assert [frozen.receive(60).header["value"] == value for _ in range(4)] == [True] * 4


def test_heartbeats_are_recorded(job, monkeypatch):
    monkeypatch.setattr(connection_module, "HEARTBEAT_INTERVAL_S", 0.01)
    with job.join_raw(1):
        job.join(0)
        threading.Event().wait(0.3)
        wait_until(
            lambda: (s := job.coordinator.silences_s())[WORKER, 0] < s[WORKER, 1] - 0.25, "a heartbeat"
        )
