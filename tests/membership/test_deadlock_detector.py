"""The verdict, from reports that the tests make up."""

import msgpack
import pytest

from gradwire.job import Role
from gradwire.membership.coordinator.clients import ClientState
from gradwire.membership.coordinator.deadlocks import DeadlockDetector
from gradwire.membership.records import MemberRecord
from gradwire.runtime.blocked import Ledger, Report


class Job:
    def __init__(self, workers=2):
        self.heard = [[] for _ in range(workers)]
        self.workers = [
            ClientState(heard.append, MemberRecord(Role.WORKER, rank, "host", 1))
            for rank, heard in enumerate(self.heard)
        ]
        self.is_settled = True
        self.detector = DeadlockDetector(
            lambda: self.workers if self.is_settled else [], lambda: workers, lambda: None
        )

    def probe(self, *reports, lag=1):
        """One round. Gives the verdict, if it led to one."""
        for worker in self.workers:
            self.detector.suspect(worker)
        number = self.heard[0][-1]["number"]
        for worker, report in zip(self.workers, reports, strict=True):
            packed = msgpack.packb(report and report._replace(confirmed=number - lag))
            self.detector.take_report(worker, {"number": number, "report": msgpack.unpackb(packed)})
        return self.heard[0][-1].get("verdict")

    def verdict(self, *reports, **options):
        return next(filter(None, (self.probe(*reports, **options) for _ in range(8))), None)


def blocked(*ledgers, call="barrier", threads=()):
    return Report([call] if call else [], [], 1, list(ledgers), list(threads), 0)


def group(*calls, done=5, stands_in=False):
    return Ledger("group", 2, done, bool(calls), calls, stands_in)


def line(messages):
    return Ledger("line", 2, messages)


@pytest.mark.parametrize(
    ("first", "second", "is_deadlock"),
    [
        pytest.param([group(1)], [group(2)], True, id="other names"),
        pytest.param([group(1)], [group()], True, id="one is elsewhere"),
        pytest.param([group(1, done=0)], [], True, id="one never made the group"),
        pytest.param([group(0, stands_in=True)], [group()], True, id="one joined and one is elsewhere"),
        pytest.param([group()], [], True, id="a closed group that nobody needs"),
        pytest.param([line(4)], [line(4)], True, id="a quiet line"),
        pytest.param([group(1, 2)], [group(3, 2)], False, id="a name in common"),
        pytest.param([group(1)], [group(done=6)], False, id="one has finished it"),
        pytest.param([group(1)], [], False, id="one has closed the group"),
        pytest.param([group(0, stands_in=True)], [group(1)], False, id="one stands in"),
        pytest.param([group(0, stands_in=True)], [group(0, stands_in=True)], False, id="all have joined"),
        pytest.param([line(5)], [line(4)], False, id="a message on its way"),
        pytest.param([], [line(4)], False, id="a goodbye on its way"),
    ],
)
def test_a_verdict_needs_every_ledger_to_be_stuck(first, second, is_deadlock):
    assert bool(Job().verdict(blocked(*first), blocked(*second))) == is_deadlock


def test_every_worker_must_be_blocked_in_a_call_and_have_looked_again():
    assert not Job().verdict(blocked(), None)
    assert not Job().verdict(blocked(), blocked(call=None))
    assert not Job().verdict(blocked(), blocked(), lag=100)


def test_any_change_starts_the_count_again():
    job = Job()
    for step in range(9):
        assert not job.probe(blocked(threads=[(1, step // 2)]), blocked())
    for step in range(9):
        assert not job.probe(blocked(line(step // 2)), blocked(line(step // 2)))
    assert job.verdict(blocked(), blocked())


def test_nobody_is_probed_while_one_worker_is_busy_or_the_job_recovers():
    job = Job()
    job.detector.suspect(job.workers[0])
    job.detector.suspect(job.workers[0])
    job.is_settled = False
    job.detector.suspect(job.workers[1])
    assert job.heard == [[], []]


def test_the_verdict_groups_the_workers_and_nobody_raises_before_all_have_heard_it():
    job = Job(3)
    verdict = job.verdict(blocked(), blocked(call="allreduce 'a'"), blocked())
    assert "workers 0, 2 are in barrier; worker 1 is in allreduce 'a'." in verdict
    for worker in job.workers:
        assert all("verdict" in heard[-1] for heard in job.heard)
        job.detector.accept(worker, 7)
    assert [heard[-1] for heard in job.heard] == [{"id": 7, "value": None}] * 3
