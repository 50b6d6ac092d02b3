import pytest

from tests.launch.clusters.checks import ALL_ROLES, ONE_AND_TWO, PLACE, check_all_roles, places
from tests.launch.scripts import worker_script
from tests.support.jobs import run_command
from tests.support.requirements import require_program

pytestmark = pytest.mark.service

OWN_MPI = "from mpi4py import MPI\nassert MPI.COMM_WORLD.allreduce(1) == 3\n"


def mpirun(host, hosts, *arguments):
    options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-H", hosts, "-x", "PATH"]
    options += ["--mca", "oob_tcp_if_include", "fabric", "--mca", "btl_tcp_if_include", "fabric"]
    # Each host has its own /run, so no file can carry the invitation.
    options += ["-x", "GRADWIRE_RENDEZVOUS_DIR=/run/private"]
    return run_command(host.command(require_program("mpirun", "install openmpi-bin"), *options, *arguments))


def test_all_roles_on_hosts_that_share_no_folder(network):
    companions = ["-x", "GRADWIRE_SERVERS=1", "-x", "GRADWIRE_FEEDERS=1"]
    own_group = [
        "-x",
        "GLOO_SOCKET_IFNAME=fabric",
        "python",
        ALL_ROLES,
        "--beside-others",
        "tcp://host1:29400",
    ]
    check_all_roles(["host1", "host2"], mpirun(network[0], "host1,host2", *companions, *own_group))


def test_one_host_uses_loopback(network, tmp_path):
    outcome = mpirun(network[0], "host0:2", "python", worker_script(tmp_path, PLACE))
    assert places(outcome) == [["host0", "127.0.0.1", rank, 2, 0] for rank in range(2)]


@pytest.mark.parametrize("order", ["before", "after"])
def test_the_script_may_use_mpi_itself(network, tmp_path, order):
    script = worker_script(tmp_path, PLACE)
    script.write_text(OWN_MPI + script.read_text() if order == "before" else script.read_text() + OWN_MPI)
    assert places(mpirun(network[0], "host0:1,host1:2", "python", script)) == ONE_AND_TWO


def test_mpich_on_one_host_uses_loopback(network, tmp_path):
    mpirun = require_program("mpiexec.hydra", "run .ci/setup/clusters.sh")
    outcome = run_command(network[0].command(mpirun, "-n", "2", "python", worker_script(tmp_path, PLACE)))
    assert places(outcome) == [["host0", "127.0.0.1", rank, 2, 0] for rank in range(2)]
