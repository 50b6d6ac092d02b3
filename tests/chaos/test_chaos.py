"""A few seeds of the harness. `python -m tests.chaos` runs more."""

import numpy as np
import pytest

from tests.chaos import harness, plan
from tests.chaos.run import Run, require_identical
from tests.chaos.saboteur import Saboteur
from tests.support.requirements import require_program

pytestmark = pytest.mark.slow

SHAPE = plan.Shape()
LIMITS = harness.Limits()


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    alone = plan.Shape(servers=0, feeders=0)
    return harness.prepare(tmp_path_factory.mktemp("undisturbed"), alone, epochs=10).finish()


def test_faults_change_no_bit(reference, tmp_path):
    kinds = ["start-up kill", "kill", "timed kill", "freeze", "stuck thread", "hung read", "last save kill"]
    faults = plan.draw(0, len(kinds), SHAPE, kinds)
    assert {fault.kind for fault in faults} == set(kinds)
    harness.survive(tmp_path, SHAPE, faults, reference, LIMITS)


def test_a_shards_worker_that_is_stuck_before_it_serves_is_evicted(reference, tmp_path):
    faults = [
        plan.Fault("kill", "worker", 1, 2, "forward", 1),
        plan.Fault("stuck thread", "worker", 1, 2, "recovery", 1, follows=True),
    ]
    harness.survive(tmp_path, plan.Shape(servers=0, feeders=0, replicas=2), faults, reference, LIMITS)


@pytest.mark.service
def test_a_partition_changes_no_bit(reference, tmp_path):
    require_program("nft", "install nftables")
    faults = [
        plan.Fault("partition", "worker", 0, 2, "backward", 0),
        plan.Fault("kill", "worker", 1, 6, "commit", 1),
    ]
    with harness.hosts_for(SHAPE) as network:
        harness.survive(tmp_path, SHAPE, faults, reference, harness.Limits(3, 60), network=network)


def test_the_harness_notices_a_fault_that_never_fired_and_one_wrong_bit(reference):
    with pytest.raises(AssertionError, match="never fired"):
        Saboteur(SHAPE, plan.draw(0, 1, SHAPE, ["kill"])).verify(reference)
    altered, finals = Run(reference.folder, [], []), reference.final()
    finals[1]["fixed"].view(np.int32)[-1, -1] ^= 1
    altered.final = lambda: finals
    with pytest.raises(AssertionError, match=r"worker 1 ends with other bits in \['fixed'\]"):
        require_identical(altered, reference)


def test_a_job_that_grows_and_shrinks_sees_each_sample_once(tmp_path):
    arguments = ["--epochs", 2, "--resizable"]
    reference = Run(tmp_path / "undisturbed", ["-n", 1], arguments).finish()
    slots = tmp_path / "slots"
    slots.write_text("localhost:2\n")
    wanted = {2: 3, 6: 1}

    def on_point(run, point):
        if (point.phase, point.rank) == ("forward", 0) and point.step in wanted:
            slots.write_text(f"localhost:{wanted.pop(point.step)}\n")
            return "resize_wanted"

    options = ["-n", 2, "--servers", 2, "--feeders", 1, "--min-workers", 1, "--max-workers", 3]
    options += ["--discovery-script", f"cat {slots}"]
    run = Run(tmp_path / "resized", options, arguments, on_point=on_point).finish()
    assert list(dict.fromkeys(point.workers for point in run.steps())) == [2, 3, 1], run.log
    for step, expected in enumerate(reference.steps()):
        samples = [index for point in run.steps() if point.step == step for index in point.detail]
        assert sorted(samples) == sorted(expected.detail)
    [found], [expected] = run.final(), reference.final()
    for name in expected.keys() - {"random"}:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-5, err_msg=name)
