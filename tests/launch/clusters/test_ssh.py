import os
import signal
import sys

import pytest

from gradwire.launch.agent.main import _SITE_FOLDER
from tests.launch.clusters.checks import ALL_ROLES, GLOO, ONE_AND_TWO, PLACE, check_all_roles, places
from tests.launch.elastic.jobs import counting, ranks_before, results
from tests.launch.scripts import AWKWARD, LINGERING, read_reports, reports, worker_script
from tests.support.jobs import finish, is_running, run_command, started, wait_until, write_script

pytestmark = pytest.mark.service


def launch(host, *arguments, cwd=None):
    return host.command("gradwire", "run", *arguments, cwd=cwd)


def test_roles_are_placed_by_a_hostfile(network, tmp_path):
    (tmp_path / "hosts").write_text("host0 slots=1\nhost1 slots=2\nhost2 servers=1 feeders=1\n")
    outcome = run_command(launch(network[0], "--hostfile", tmp_path / "hosts", ALL_ROLES))
    check_all_roles(["host0", "host1", "host1"], outcome)


@pytest.mark.parametrize(("launcher", "options"), [(0, []), (2, []), (0, ["--interface", "fabric"])])
def test_each_host_uses_the_interface_that_reaches_the_others(network, tmp_path, launcher, options):
    command = launch(network[launcher], *options, "-H", "host0,root@host1:2", worker_script(tmp_path, PLACE))
    assert places(run_command(command)) == ONE_AND_TWO


def test_a_script_for_torchrun_meets_on_worker_0s_host(network, tmp_path):
    command = launch(network[0], "-H", "host1,host0", write_script(tmp_path, GLOO))
    assert places(run_command(command)) == [[2, "10.77.0.2", node, "0"] for node in "01"]


def test_folder_variables_and_arguments_arrive_intact(network, tmp_path):
    folder = tmp_path / 'it\'s a $folder; "é"\n`id`'
    folder.mkdir()
    variables = {f"X{n}": text for n, text in enumerate(AWKWARD)} | {
        "odd name-1": "x",
        "PYTHONPATH": str(folder),
    }
    body = f"report([os.getcwd(), sys.argv[1:], {{n: os.environ[n] for n in {list(variables)!a}}}])"
    command = launch(network[0], "-H", "host1", worker_script(folder, body).name, *AWKWARD, cwd=folder)
    arrived = variables | {"PYTHONPATH": f"{_SITE_FOLDER}:{folder}"}  # with our `sitecustomize`
    assert reports(run_command(command, env=variables), 1) == [[str(folder), AWKWARD, arrived]]


def test_a_remote_failure_is_the_first_cause(network, tmp_path):
    script = worker_script(tmp_path, "assert rank == 0, 'far away'\nbarrier('end')")
    outcome = run_command(launch(network[0], "-H", "host0,host1", script))
    assert outcome.status == 1 and outcome.stderr.endswith("AssertionError: far away\n")
    assert "on host1) raised" in outcome.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_lost_launcher_leaves_no_remote_process(network, tmp_path, number):
    with started(launch(network[0], "-H", "host1,host2", worker_script(tmp_path, LINGERING))) as launcher:
        pids = [pid for report in read_reports(launcher, 2) for pid in report]
        assert set(pids) <= {*network[1].pids(), *network[2].pids()}
        os.kill(launcher.pid, number)
        wait_until(lambda: not any(map(is_running, pids)), "the remote processes to end")


def test_a_host_that_is_cut_off_ends_its_processes_and_is_named(network, tmp_path):
    impatient = (
        "import gradwire.launch.agents as a; a.SILENCE_LIMIT_S = 6; import gradwire.cli.main as m; m.main()"
    )
    options = [
        "--ssh-option",
        "ServerAliveInterval=1",
        "-H",
        "host0,host1",
        worker_script(tmp_path, LINGERING),
    ]
    with started(network[0].command("python", "-c", impatient, "run", *options)) as launcher:
        pids = [pid for report in read_reports(launcher, 2) for pid in report]
        with network.unplugged(network[1]):
            outcome = finish(launcher)
            wait_until(lambda: not any(map(is_running, pids)), "both hosts' processes to end")
    assert outcome.status == 1 and "worker 1" in outcome.stderr and "on host1) was lost" in outcome.stderr


@pytest.mark.parametrize(("hosts", "refuge"), [("host0,host1,host2", "host2"), ("host0,host1", "host0")])
def test_a_host_that_is_cut_off_is_evicted_and_refused_when_it_returns(network, tmp_path, hosts, refuge):
    options = f"-n 2 -H {hosts} --max-restarts 1 --evict-after 2"
    stay = "(FOLDER / 'pid').write_text(str(os.getpid())); wait(bool)"
    faults = [1, 3, stay], [0, 4, "wait((FOLDER / 'plugged').exists)"]
    with started(network[0].command(*counting(tmp_path, options, *faults))) as launcher:
        pid = int(
            wait_until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text(), "step 3")
        )
        with network.unplugged(network[1]):
            wait_until((tmp_path / "fault-1-0").exists, "the job to go on")
            assert is_running(pid)
        wait_until(lambda: not is_running(pid), "the evicted worker to end")
        (tmp_path / "plugged").touch()
        outcome = finish(launcher)
    reports = results(outcome, 2)
    assert ranks_before(reports[0]) == [[0, None]] and reports[1]["host"] == refuge
    assert "worker 1 on host1 was evicted: its host did not answer for 2 s" in outcome.stderr


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--ssh-port", 2222], "Connection refused"),
        (["--python", "/no/python"], "/no/python"),
        (["--interface", "docker0"], "host1 cannot reach the coordinator"),
    ],
)
def test_a_bad_host_is_named_before_anything_starts(network, tmp_path, options, complaint):
    outcome = run_command(launch(network[0], *options, "-H", "host0,host1", "touch", tmp_path / "started"))
    assert outcome.status == 1 and "the host host1" in outcome.stderr and complaint in outcome.stderr, outcome
    assert not (tmp_path / "started").exists()


def test_an_unknown_interface_is_refused_with_the_choices(network):
    outcome = run_command(launch(network[0], "--interface", "ib0", "-H", "host1", "true"))
    assert outcome.status == 2 and "no interface 'ib0'" in outcome.stderr and "fabric" in outcome.stderr


def test_a_host_with_another_version_is_named_despite_its_shells_chatter(network, tmp_path):
    source = f"""\
        #!{sys.executable}
        import sys, gradwire._version
        print("Welcome!\\nno newline", end="", flush=True)
        gradwire._version.__version__ = "0.0.1"
        exec(sys.argv[2])
    """
    python = write_script(tmp_path, source, "python")
    python.chmod(0o755)
    outcome = run_command(launch(network[0], "--python", python, "-H", "host0,host2", "true"))
    assert outcome.status == 1 and "the host host2 has gradwire 0.0.1" in outcome.stderr, outcome


def test_horovodrun_reaches_other_hosts(network, tmp_path):
    command = network[0].command(
        "horovodrun", "-np", 3, "-H", "host0:1,host1:2", "python", worker_script(tmp_path, PLACE)
    )
    assert places(run_command(command)) == ONE_AND_TWO
