import pytest

from tests.launch.clusters.checks import (
    ALL_ROLES,
    COMPANIONS,
    ONE_AND_TWO,
    PLACE,
    check_all_roles,
    found_reports,
    places,
    run_together,
)
from tests.launch.scripts import worker_script
from tests.support.jobs import run_command, wait_until

pytestmark = pytest.mark.service
GLOO = {"GLOO_SOCKET_IFNAME": "fabric"}  # for the script's own torch.distributed


def torchrun(host, node, workers, port, *arguments):
    master = "127.0.0.1" if node == 0 else "host0"  # as people often write it
    options = ["--nnodes=2", f"--node-rank={node}", f"--master-addr={master}", f"--master-port={port}"]
    return host.command("torchrun", *options, f"--nproc-per-node={workers}", *arguments)


def test_all_roles_on_two_hosts_beside_torch_distributed_and_horovod(network):
    commands = [torchrun(network[n], n, 1, 29501, ALL_ROLES, "--beside-others", "env://") for n in range(2)]
    check_all_roles(
        ["host0", "host1"], *run_together(*((command, COMPANIONS | GLOO) for command in commands))
    )


def test_one_host_uses_loopback_and_a_restart_gets_a_new_secret(network, tmp_path):
    restart = "barrier('reported')\nassert rank or os.environ['TORCHELASTIC_RESTART_COUNT'] == '1'"
    options = [
        "--standalone",
        "--nproc-per-node=2",
        "--max-restarts=1",
        worker_script(tmp_path, PLACE, restart),
    ]
    reports = found_reports(run_command(network[0].command("torchrun", *options)))
    assert [r["place"] for r in reports] == [["host0", "127.0.0.1", rank, 2, 0] for rank in (0, 0, 1, 1)]
    assert len({report["secret"] for report in reports}) == 2


def test_torchs_variables_alone_suffice_and_a_given_secret_stays_out_of_the_store(network, tmp_path):
    """Kubeflow and Ray Train set the variables, and leave the store to rank 0."""
    spy = """
        import torch.distributed
        class Spy(torch.distributed.TCPStore):
            def set(self, key, value):
                print("POSTED", value)
                super().set(key, value)
        torch.distributed.TCPStore = Spy
    """
    script = worker_script(tmp_path, PLACE)
    script.write_text(f"if True:{spy}\n{script.read_text()}")
    secret = "a secret of the user's own"
    job = {"WORLD_SIZE": 3, "MASTER_ADDR": "host0", "MASTER_PORT": 29502, "GRADWIRE_SECRET": secret}
    outcomes = run_together(
        *((network[min(r, 1)].command("python", script), job | {"RANK": r}) for r in range(3))
    )
    assert places(*outcomes) == ONE_AND_TWO
    assert {report["secret"] for report in found_reports(*outcomes)} == {secret.encode().hex()}
    assert '"secret": null' in outcomes[0].stdout


def test_only_rank_0_may_have_localhost_for_the_masters_address(network, tmp_path):
    """As under Kubeflow's PyTorchJob."""
    script, job = worker_script(tmp_path, PLACE), {"WORLD_SIZE": 3, "MASTER_PORT": 29503}
    commands = [
        (network[min(r, 1)].command("python", script), job | {"RANK": r, "MASTER_ADDR": address})
        for r, address in enumerate(["localhost", "host0", "host0"])
    ]
    assert places(*run_together(*commands)) == ONE_AND_TWO


def test_a_rank_that_never_comes_is_named(network, tmp_path):
    job = {"WORLD_SIZE": 3, "MASTER_ADDR": "localhost", "MASTER_PORT": 1, "GRADWIRE_START_TIMEOUT_S": 0.2}
    command = network[0].command("python", worker_script(tmp_path))
    assert "for workers 1, 2 to join" in run_command(command, env=job | {"RANK": 0}).stderr
    assert "no invitation from worker 0" in run_command(command, env=job | {"RANK": 1}).stderr


def test_the_others_go_on_after_worker_0_has_finished(network, tmp_path):
    body = """
        while rank and not member.departure(Role.WORKER, 0):
            time.sleep(0.01)
        assert member.add(f"still here {rank}", 1) == 1
    """
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": "localhost", "MASTER_PORT": 2}
    command = network[0].command("python", worker_script(tmp_path, body))
    for outcome in run_together(*((command, job | {"RANK": rank}) for rank in range(2))):
        outcome.succeeded()


def test_a_killed_worker_0_is_named_and_leaves_no_coordinator(network, tmp_path):
    body = "barrier('start')\nrank or os.kill(os.getpid(), signal.SIGKILL)\nbarrier('end')"
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": "localhost", "MASTER_PORT": 3}
    before, command = set(network[0].pids()), network[0].command("python", worker_script(tmp_path, body))
    _, survivor = run_together(*((command, job | {"RANK": rank}) for rank in range(2)))
    assert "PeerError: worker 1: worker 0 ended without notice" in survivor.stderr
    wait_until(lambda: set(network[0].pids()) <= before, "the coordinator to end")
