"""Hosts that each start `gradwire run`, as on Kubernetes."""

import os
import signal
import socket

import pytest

from tests.launch.elastic.jobs import counting, ranks_before, results
from tests.support.hosts import Network
from tests.support.jobs import GRADWIRE, finish, gradwire_run, run_command, started, wait_until

SECRET = {"GRADWIRE_SECRET": "a secret of the test's own"}


@pytest.fixture
def master():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": probe.getsockname()[1], **SECRET}


def test_kubeflows_variables_make_a_job_with_a_host_for_servers_only(tmp_path, master):
    where = "(FOLDER / 'server').write_text(member.wait_for(Role.SERVER, 1, 60)[0].host)"
    command = counting(tmp_path, "--hosts 1:servers=1", [0, 1, where])
    variables = master | {"PET_NNODES": 3, "PET_NPROC_PER_NODE": 2}
    with (
        started(command, env=variables | {"PET_NODE_RANK": 1}) as second,
        started(command, env=variables | {"PET_NODE_RANK": 2, "PET_NPROC_PER_NODE": 1}) as third,
    ):
        reports = results(run_command(command, env=variables | {"PET_NODE_RANK": 0}), 3)
        finish(second).succeeded(), finish(third).succeeded()
    assert [report["host"] for report in reports] == ["node-0", "node-0", "node-2"]
    assert (tmp_path / "server").read_text() == "node-1"


def test_every_node_ends_with_the_jobs_failure_and_a_stranger_is_refused(master):
    def node(rank, count=2):
        return [*GRADWIRE, "run", "--nnodes", count, "--node_rank", rank, "sh", "-c", "exit $((7 * RANK))"]

    with started(node(0), env=master) as first:
        assert "--nnodes 3, but node 0 has 2" in run_command(node(1, 3), env=master).stderr
        stranger = run_command(node(1), env=master | {"GRADWIRE_SECRET": "x" * 16}, timeout_s=30)
        assert stranger.status == 1 and "secret" in stranger.stderr, stranger
        outcomes = [run_command(node(1), env=master), finish(first)]
    assert all(one.status == 7 and "First cause: worker 1" in one.stderr for one in outcomes), outcomes


@pytest.mark.parametrize(
    ("options", "variables", "words"),
    [
        (["--node-rank", 0], {"GRADWIRE_SECRET": ""}, "needs the same GRADWIRE_SECRET"),
        (["--node-rank", 2], {}, "--node-rank from 0 to 1"),
        (["--node-rank", 0, "--hosts", "gpu1:2"], {}, "hosts go by node rank"),
        (["--node-rank", 0, "--start-timeout", 0.2], {}, "node-1 did not call"),
    ],
)
def test_a_job_that_cannot_form_says_why(master, options, variables, words):
    outcome = gradwire_run("--nnodes", 2, *options, "true", env=master | variables)
    assert outcome.status and words in outcome.stderr, outcome


@pytest.mark.service
def test_a_node_that_returns_with_another_address_rejoins(tmp_path):
    def node(host, rank):
        options = f"--nnodes 2 --node-rank {rank} --master-addr host0 --max-restarts 1"
        return host.command(*counting(tmp_path, options, [1, 3, "wait(bool)"]))

    with Network(3) as network, started(node(network[0], 0), env=SECRET) as first:
        with started(node(network[1], 1), env=SECRET):
            wait_until((tmp_path / "fault-0-0").exists, "step 3")
            with network.unplugged(network[1]):  # so that node 0 hears nothing of the loss
                for pid in network[1].pids():
                    os.kill(pid, signal.SIGKILL)
                run_command(node(network[2], 1), env=SECRET).succeeded()
        reports = results(finish(first), 2)
    assert ranks_before(reports[0]) == [[0, None]] and reports[1]["host"] == "node-1"
