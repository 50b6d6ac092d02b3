import importlib.util
import json
import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest

from tests.launch.clusters.checks import ALL_ROLES, check_all_roles
from tests.launch.elastic.jobs import counting, ranks_before, results
from tests.launch.scripts import LINGERING, read_reports, worker_script
from tests.support.hosts import Network
from tests.support.jobs import is_running, run_command, started, wait_until, write_script
from tests.support.requirements import missing

pytestmark = [pytest.mark.service, pytest.mark.slow]

# Ray's own way to run several nodes on one machine. `ray start` adds none while Ray is held to loopback.
TWO_NODES = """
import os
from ray.cluster_utils import Cluster
cluster = Cluster()
cluster.add_node(num_cpus=2, node_ip_address="127.0.0.1", gcs_server_port=6379, include_dashboard=False)
cluster.add_node(num_cpus=2, node_ip_address="127.0.0.1", num_gpus=2)
print("READY", flush=True)
for order in open(os.open(os.environ["HOME"] + "/orders", os.O_RDWR)):
    if order == "add\\n":
        third = cluster.add_node(num_cpus=2, node_ip_address="127.0.0.1")
    else:
        cluster.remove_node(third, allow_graceful=False)
"""


@pytest.fixture(scope="module")
def ray():
    """Runs a command beside a cluster of two nodes. One claims two GPUs, which Ray does not check.

    Ray calls out by default, so it gets a host with loopback only, and every such call is turned off.
    """
    if importlib.util.find_spec("ray") is None:
        missing("needs the extra `ray`")
    # Ray's socket paths must be short.
    with tempfile.TemporaryDirectory(prefix="ray") as home, Network(1) as network:
        host = network[0]
        write_script(home, "{}", "ray_bootstrap_config.yaml")
        host.start(
            sys.executable,
            "-m",
            "http.server",
            "--bind=127.0.0.1",
            8000,
            "-d",
            "/run",
            log=f"{home}/mock.log",
        )
        variables = [
            f"HOME={home}",
            f"RAY_TMPDIR={home}",
            "RAY_USAGE_STATS_ENABLED=0",
            "RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:8000/",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0",
            "RAY_ADDRESS=127.0.0.1:6379",
        ]

        def command(*words):
            return host.command("env", *variables, *words)

        # A line to this pipe adds a third node, or takes it away.
        os.mkfifo(f"{home}/orders")
        command.orders = f"{home}/orders"
        host.start("env", *variables, sys.executable, "-c", TWO_NODES, log=f"{home}/ray.log")
        wait_until(lambda: "READY" in Path(home, "ray.log").read_text(), "Ray to start", 120)
        yield command


def test_all_roles_are_placed_by_their_resources(ray):
    options = ["--on", "ray", "-n", 2, "--servers", 1, "--feeders", 1]
    check_all_roles(["host0", "host0"], run_command(ray("gradwire", "run", *options, ALL_ROLES)))


def test_gw_run_uses_the_callers_connection_and_gives_everything_back(ray, tmp_path):
    source = """
        import json, os, ray, gradwire as gw
        ray.init()
        def place():
            return [os.environ[name] for name in ("GRADWIRE_HOST", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")]
        by_gpu = gw.run(place, workers=2, on="ray")
        by_cpu = gw.run(place, workers=2, on="ray", cpus_per_worker=2, gpus_per_worker=0)
        try:
            gw.run(lambda: 1 / 0, on="ray")
        except gw.Error as error:
            print("RESULT", json.dumps([by_gpu, by_cpu, str(error), ray.is_initialized()]))
    """
    outcome = run_command(ray("python", write_script(tmp_path, source))).succeeded()
    by_gpu, by_cpu, error, is_connected = json.loads(outcome.stdout.partition("RESULT")[2].splitlines()[0])
    assert by_gpu[0] == by_gpu[1] and sorted(by_gpu[0][1].split(",")) == ["0", "1"]
    assert by_cpu[0][0] != by_cpu[1][0] and [place[1:] for place in by_cpu] == [["", "2"]] * 2
    assert error.endswith("ZeroDivisionError: division by zero") and is_connected


def test_a_job_that_does_not_fit_says_what_it_needs(ray):
    outcome = run_command(ray("gradwire", "run", "--on", "ray", "-n", 3, "--start-timeout", 1, "true"))
    assert outcome.status == 1 and "needs {'CPU': 3.0, 'GPU': 3}" in outcome.stderr, outcome


def test_a_killed_launcher_leaves_no_process(ray, tmp_path):
    with started(ray("gradwire", "run", "--on", "ray", worker_script(tmp_path, LINGERING))) as launcher:
        [pids] = read_reports(launcher, 1)
        os.kill(launcher.pid, signal.SIGKILL)
        wait_until(lambda: not any(map(is_running, pids)), "Ray to end the job")


def test_a_job_replaces_a_worker_grows_onto_a_new_node_and_shrinks_when_that_dies(ray, tmp_path):
    def order(word):
        return f"Path({ray.orders!r}).write_text('{word}\\n')"

    options = (
        "--on ray --cpus-per-worker 2 --gpus-per-worker 0 --min-workers 2 --max-workers 3 --max-restarts 1"
    )
    faults = (
        [1, 2, "kill()"],
        [0, 4, f"{order('add')}; wait(lambda: member.resize_wanted)"],
        [0, 6, f"{order('remove')}; wait(bool)"],
    )
    reports = results(run_command(ray(*counting(tmp_path, options, *faults))), 2)
    assert ranks_before(reports[0]) == [[0, None], [0, 1, None], [0, 1]]
