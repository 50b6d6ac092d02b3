import os
import signal

import pytest

from tests.launch.clusters.checks import ALL_ROLES, COMPANIONS, ONE_AND_TWO, PLACE, check_all_roles, places
from tests.launch.scripts import LINGERING, read_reports, worker_script
from tests.support.hosts import Network
from tests.support.jobs import Outcome, is_running, run_command, started, wait_until
from tests.support.requirements import require_program

pytestmark = pytest.mark.service

CONFIG = """\
ClusterName=test
SlurmctldHost=host2
SlurmUser=root
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/spool
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
GresTypes=gpu
NodeName=host0 CPUs=4 Gres=gpu:2
NodeName=host1 CPUs=4
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@pytest.fixture(scope="module")
def slurm():
    """Runs a command on the login node, host2, of a cluster whose nodes are host0 and host1."""
    munged = require_program("munged", "install munge")
    programs = ("slurmctld", "slurmd", "sinfo", "srun", "sbatch", "salloc", "scontrol")
    slurmctld, slurmd, *_ = (require_program(name, "install slurm-wlm") for name in programs)
    with Network(3) as network:
        folder = network.folder
        (folder / "slurm.conf").write_text(CONFIG)
        # Slurm asks only that a GPU be a device file.
        (folder / "gres.conf").write_text("NodeName=host0 Name=gpu File=/dev/full,/dev/zero\n")
        (folder / "munge.key").write_bytes(os.urandom(32))
        variables = {"SLURM_CONF": str(folder / "slurm.conf")}
        for host in network:
            files = [f"--key-file={folder}/munge.key", "--seed-file=/run/seed", "--log-file=/run/munge.log"]
            host.shell(f"mkdir /run/munge /run/state /run/spool; {munged} --force {' '.join(files)}")
        network[2].start(slurmctld, "-D", log=folder / "slurm.log", env=variables)
        network[2].wait_for_port(6817)
        for host in network[:2]:
            host.start(slurmd, "-D", log=folder / "slurm.log", env=variables)

        def command(*words):
            return network[2].command("env", f"SLURM_CONF={folder}/slurm.conf", f"HOME={folder}", *words)

        wait_until(lambda: run_command(command("sinfo", "-ho", "%t %D")).stdout == "idle 2\n", "idle nodes")
        yield command


def test_plain_srun_with_all_roles(slurm):
    check_all_roles(
        ["host0", "host1"], run_command(slurm("srun", "-N2", "python", ALL_ROLES), env=COMPANIONS)
    )


def test_plain_srun_on_one_node_or_unevenly_on_two(slurm, tmp_path):
    script = worker_script(tmp_path, PLACE)
    outcome = run_command(slurm("srun", "-whost1", "-N1", "-n2", "python", script))
    assert places(outcome) == [["host1", "127.0.0.1", rank, 2, 0] for rank in range(2)]
    uneven = ["--distribution=arbitrary", "-whost0,host1,host1", "-n3"]
    assert places(run_command(slurm("srun", *uneven, "python", script))) == ONE_AND_TWO


def test_a_batch_script_gives_roles_to_its_nodes(slurm, tmp_path):
    script = f"gradwire run --hosts 0:servers=1:feeders=1,1:workers=2 {ALL_ROLES}; echo STATUS $?"
    log = tmp_path / "log"
    run_command(slurm("sbatch", "-N2", "--exclusive", "-o", log, "--wrap", script)).succeeded()
    wait_until(lambda: log.exists() and "STATUS" in log.read_text(), "the batch job", 150)
    check_all_roles(["host1", "host1"], Outcome(int(log.read_text().split()[-1]), log.read_text(), ""))


def test_an_allocations_tasks_become_workers(slurm, tmp_path):
    command = slurm("salloc", "-N2", "--ntasks-per-node=2", "gradwire", "run", worker_script(tmp_path, PLACE))
    assert [place[0] for place in places(run_command(command))] == ["host0", "host0", "host1", "host1"]


def test_nproc_per_node_fills_each_node(slurm):
    show = ["sh", "-c", "echo $RANK $LOCAL_RANK $GROUP_RANK $MASTER_ADDR"]
    outcome = run_command(slurm("salloc", "-N2", "gradwire", "run", "--nproc-per-node", 2, *show)).succeeded()
    assert [outcome.lines(r) for r in range(4)] == [[f"{r} {r % 2} {r // 2} 10.77.0.1"] for r in range(4)]


def test_a_killed_launcher_leaves_nothing_in_an_allocation_that_goes_on(slurm, tmp_path):
    script = f"gradwire run {worker_script(tmp_path, LINGERING)} & echo '] '$!; read line"
    with started(slurm("salloc", "-N2", "sh", "-c", script), stdin=-1) as shell:
        launcher, *reports = read_reports(shell, 3)
        os.kill(launcher, signal.SIGKILL)
        wait_until(
            lambda: not any(is_running(pid) for report in reports for pid in report), "the nodes to clear"
        )
        shell.communicate(b"\n", timeout=60)


SHOW_GPUS = ["sh", "-c", "echo $SLURMD_NODENAME ${CUDA_VISIBLE_DEVICES:-none}"]


@pytest.mark.parametrize(
    ("wish", "seen"),
    [
        (["-n2", "-whost0", "--gpus-per-task=1"], ["host0 0,1", "host0 0,1"]),
        (["-N1", "--exclusive", "--gpus=1"], ["host0 0,1"]),
        (["-N1", "--gpus=2"], ["host0 0,1"]),
        (["-N1", "--gres=gpu:1"], ["host0 0"]),
    ],
)
def test_workers_see_all_gpus_that_the_job_has_on_their_node(slurm, wish, seen):
    outcome = run_command(slurm("salloc", *wish, "gradwire", "run", *SHOW_GPUS)).succeeded()
    assert [line for rank in range(4) for line in outcome.lines(rank)] == seen


def test_gpus_that_slurm_keeps_from_steps_get_a_warning(slurm):
    outcome = run_command(slurm("salloc", "-N2", "--exclusive", "gradwire", "run", *SHOW_GPUS)).succeeded()
    assert outcome.lines(0) == ["host0 none"] and "--gpus-per-node=2" in outcome.stderr


def test_a_heterogeneous_job_trains_on_its_gpu_nodes_and_feeds_from_the_others(slurm):
    wish = ["-N1", "-whost1", ":", "-n2", "--gpus=2"]
    outcome = run_command(slurm("salloc", *wish, "gradwire", "run", *SHOW_GPUS)).succeeded()
    assert [outcome.lines(rank) for rank in range(3)] == [["host0 0,1"], ["host0 0,1"], []]
    roles = ["--servers=1", "--feeders=1", ALL_ROLES]
    check_all_roles(["host0", "host0"], run_command(slurm("salloc", *wish, "gradwire", "run", *roles)))


def test_mpichs_mpirun_in_an_allocation_forms_one_job(slurm, tmp_path):
    mpirun = require_program("mpiexec.hydra", "run .ci/setup/clusters.sh")
    ranks = ["-launcher", "slurm", "-localhost", "host2", "-hosts", "host0:1,host1:2", "-n", 3]
    command = slurm("salloc", "-N2", mpirun, *ranks, "python", worker_script(tmp_path, PLACE))
    assert places(run_command(command)) == ONE_AND_TWO
