"""Each verdict on a job that was built to deserve it, and the same job with the remedy."""

import re
import sys
import time

import pytest
import torch

import gradwire as gw
from tests.support import hosts
from tests.support.jobs import finish, started, write_script
from tests.support.pool import shared_pool
from tests.support.requirements import ROOT
from tests.trace.support import STEPS, Recorded, SlowData, SlowSGD, record, train

pytestmark = pytest.mark.alone


def fed(data_s):
    train(lambda step: 0.04, batches=gw.Feed(SlowData(data_s, 2 * (STEPS + 1)), batch_size=1))


def test_a_starved_job_is_told_how_many_feeders_it_needs(tmp_path):
    alone = record(shared_pool(2), tmp_path / "alone", fed, 0.035)
    assert re.fullmatch(
        r"\d\d% of each step waits for data: about 2 feeders would remove that \(--feeders 2\)",
        str(alone.verdict),
    ), alone
    assert alone.total.samples == alone.total.steps == 2 * STEPS and alone.per_step("data") >= 0.035

    with_feeders = shared_pool(2, feeders=2)
    with_feeders.run(fed, 0)  # the feeders load torch
    cured = record(with_feeders, tmp_path / "cured", fed, 0.035)
    assert "compute takes" in cured.verdict.finding, cured
    assert cured.per_step("data") < alone.per_step("data") / 3, cured

    # Twice as many feeders would just keep up with this.
    heavier = record(with_feeders, tmp_path / "heavier", fed, 0.09)
    assert re.search(
        r"about [123] more feeders? would remove that \(--feeders [345]\)", heavier.verdict.remedy
    )


def test_a_plain_dataloader_counts_as_data(tmp_path):
    def job(workers):
        loader = torch.utils.data.DataLoader(SlowData(0.07, STEPS + 1), num_workers=workers)
        train(lambda step: 0.04, batches=loader)

    starved, cured = (record(shared_pool(2), tmp_path / str(n), job, n) for n in (0, 2))
    assert "waits for data" in starved.verdict.finding and "num_workers" in starved.verdict.remedy, starved
    assert cured.per_step("data") < starved.per_step("data") / 2, cured


def test_a_slow_rank_is_named_and_not_taken_for_communication(tmp_path):
    def job(sleeps_s):
        train(lambda step: sleeps_s[gw.rank()])

    uneven = record(shared_pool(2), tmp_path / "uneven", job, [0.03, 0.09])
    ratio = re.match(r"rank 1 on \S+ is (\d\.\d)x slower than the rest", uneven.verdict.finding)
    assert ratio and 2 < float(ratio[1]) < 3.5, uneven
    even = record(shared_pool(2), tmp_path / "even", job, [0.06, 0.06])
    assert "compute takes" in even.verdict.finding and even.step_s < uneven.step_s, even


def test_ranks_that_take_turns_at_being_late(tmp_path):
    def job(shift):
        train(lambda step: 0.08 * ((step + shift * gw.rank()) % 2))

    unequal, equal = (record(shared_pool(2), tmp_path / str(shift), job, shift) for shift in (1, 0))
    assert "whichever worker" in unequal.verdict.finding, unequal
    assert "compute takes" in equal.verdict.finding and equal.step_s < 0.8 * unequal.step_s, equal


def test_a_costly_optimizer_is_sharded(tmp_path):
    whole, sliced = (
        record(shared_pool(2), tmp_path / str(shard), train, lambda step: 0, plain=SlowSGD, shard=shard)
        for shard in (False, "elements")
    )
    assert "optimizer takes" in whole.verdict.finding and "shard=True" in whole.verdict.remedy, whole
    assert sliced.step_s < 0.8 * whole.step_s and "shard" not in sliced.verdict.remedy, sliced


class SlowPart:
    def state_dict(self):
        time.sleep(0.06)
        return {}

    def load_state_dict(self, state):
        pass


def test_frequent_checkpoints_are_made_rarer(tmp_path):
    def job(every):
        state, steps = gw.State(part=SlowPart()), iter(range(1, 100))
        train(after=lambda: next(steps) % every or state.save(tmp_path / "saved", keep=1))

    often, rarely = (record(shared_pool(2), tmp_path / str(every), job, every) for every in (1, 8))
    assert "checkpoints take" in often.verdict.finding and often.per_step("checkpoint") >= 0.06, often
    assert rarely.per_step("checkpoint") > 0 and rarely.step_s < 0.7 * often.step_s, rarely


SLOW_LINK = """
    import sys
    import torch
    from tests.trace.support import recording, train

    for compression in (None, "bf16"):
        with recording(f"{sys.argv[1]}/{compression}"):
            train(lambda step: 0, model=torch.nn.Linear(4, 1 << 17, bias=False), compression=compression)
"""


@pytest.mark.slow
@pytest.mark.service
def test_a_slow_link_is_relieved_by_compression_without_our_launcher(tmp_path):
    script = write_script(tmp_path, SLOW_LINK)
    with hosts.Network(2, rate="200mbit") as network:
        env = {"WORLD_SIZE": 2, "MASTER_ADDR": "host0", "MASTER_PORT": 29500, "PYTHONPATH": ROOT}
        env["OMP_NUM_THREADS"] = 1
        first, second = (host.command(sys.executable, script, tmp_path) for host in network)
        with started(first, env={**env, "RANK": 0}) as one, started(second, env={**env, "RANK": 1}) as other:
            finish(one).succeeded(), finish(other).succeeded()
    plain, halved = Recorded(tmp_path / "None"), Recorded(tmp_path / "bf16")
    assert [worker.host for worker in plain.run.workers()] == ["host0", "host1"]
    assert "communication takes" in plain.verdict.finding, plain
    assert 'compression="bf16"' in plain.verdict.remedy, plain
    assert plain.total.moved_bytes == 2 * halved.total.moved_bytes == 2 * STEPS * (2 << 20)
    assert halved.step_s < 0.85 * plain.step_s and "compression" not in halved.verdict.remedy, halved
