import contextlib

import pytest

from tests.launch.clusters.checks import ALL_ROLES, PLACE, check_all_roles, places, run_together
from tests.launch.scripts import worker_script
from tests.support.jobs import finish, run_command, started

pytestmark = pytest.mark.service
PRIVATE_FOLDER = {"GRADWIRE_RENDEZVOUS_DIR": "/run/private"}


def process(host, script, role, root="host2", **variables):
    job = {"DMLC_PS_ROOT_URI": root, "DMLC_PS_ROOT_PORT": 9091, "DMLC_NUM_WORKER": 2, "DMLC_ROLE": role}
    return host.command("python", script), job | variables


def test_every_role_runs_the_same_script(network):
    job = {"DMLC_NUM_SERVER": 1, "DMLC_NUM_FEEDER": 1, "GRADWIRE_SECRET": "x" * 16, **PRIVATE_FOLDER}
    outcomes = run_together(
        *(process(network[n], ALL_ROLES, "worker", DMLC_WORKER_ID=n, **job) for n in range(2)),
        *(process(network[2], ALL_ROLES, role, **job) for role in ("server", "feeder", "scheduler")),
    )
    check_all_roles(["host0", "host1"], *outcomes)


def test_on_one_host_workers_are_numbered_as_they_come_and_need_no_secret(network, tmp_path):
    script = worker_script(tmp_path, PLACE)
    roles = ("worker", "worker", "scheduler")
    outcomes = run_together(*(process(network[0], script, role, "127.0.0.1") for role in roles))
    assert places(*outcomes) == [["host0", "127.0.0.1", rank, 2, 0] for rank in range(2)]


def test_a_shared_folder_carries_the_secret_and_is_left_empty(network, tmp_path):
    script, folder = worker_script(tmp_path, PLACE), {"GRADWIRE_RENDEZVOUS_DIR": tmp_path / "shared"}
    roles = ("worker", "worker", "scheduler")
    outcomes = run_together(*(process(network[n], script, role, **folder) for n, role in enumerate(roles)))
    assert sorted(place[1] for place in places(*outcomes)) == ["10.77.0.1", "10.77.0.2"]
    assert not any((tmp_path / "shared").iterdir())


def test_without_a_way_to_share_the_secret_the_job_does_not_start(network, tmp_path):
    command, job = process(network[0], worker_script(tmp_path), "worker", **PRIVATE_FOLDER)
    outcome = run_command(command, env=job | {"GRADWIRE_START_TIMEOUT_S": 0.1})
    assert outcome.status == 1 and "the same GRADWIRE_SECRET" in outcome.stderr


def test_a_host_that_vanishes_is_noticed_on_both_sides(network, tmp_path):
    body = "barrier('start')\nreport('ready')\nmember.get('never', owner=(Role.WORKER, 1 - rank))"
    script = worker_script(tmp_path, body)
    impatient = "import gradwire.membership.network as network; network._UNACKNOWLEDGED_LIMIT_S = 2\n"
    script.write_text(impatient + script.read_text())
    with contextlib.ExitStack() as stack:
        processes = []
        for n, role in enumerate(("worker", "worker", "scheduler")):
            command, job = process(network[n], script, role, DMLC_WORKER_ID=n, GRADWIRE_SECRET="x" * 16)
            processes.append(stack.enter_context(started(command, env=job)))
        assert [worker.stdout.readline() for worker in processes[:2]] == [b'"ready"\n'] * 2
        with network.unplugged(network[1]):
            survivor, vanished, _ = map(finish, processes)
    assert "worker 1 ended without notice" in survivor.stderr and "lost the coordinator" in vanished.stderr
