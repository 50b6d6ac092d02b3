"""What a script that was written for torchrun finds under `gradwire run`. No process here imports torch."""

import json
import os
import socket
import sys

import psutil
import pytest

import gradwire as gw
from gradwire.job import Settings, usable_cores
from tests.launch.scripts import read_reports, reports
from tests.support.jobs import GRADWIRE, finish, gradwire_run, started, write_script

SHOW = [sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))"]
PLACE = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE"]
OUTER = {"RANK": 5, "WORLD_SIZE": 6, "MASTER_PORT": 1, "TORCHELASTIC_ERROR_FILE": "/outer"}


def places(environments):
    return [" ".join(environment[name] for name in PLACE) for environment in environments]


def test_workers_get_torchruns_variables_in_the_place_of_an_outer_jobs():
    seen = reports(gradwire_run("-H", "localhost:1,127.0.0.1:2", "--max-restarts", 2, *SHOW, env=OUTER), 3)
    assert places(seen) == ["0 3 0 1 0 2", "1 3 0 2 1 2", "2 3 1 2 1 2"]
    for rank, environment in enumerate(seen):
        expected = {
            "ROLE_NAME": "default",
            "ROLE_RANK": str(rank),
            "ROLE_WORLD_SIZE": "3",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": seen[0]["MASTER_PORT"],
            "TORCHELASTIC_RUN_ID": seen[0]["TORCHELASTIC_RUN_ID"],
            "TORCHELASTIC_RESTART_COUNT": "0",
            "TORCHELASTIC_MAX_RESTARTS": "2",
            "TORCHELASTIC_ERROR_FILE": None,
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
        }
        assert {name: environment.get(name) for name in expected} == expected
        assert environment["MASTER_PORT"] != "1"
    # They are nobody else's, even to a process that has been kept out of the job.
    alone = Settings.from_environment({k: v for k, v in seen[1].items() if not k.startswith("GRADWIRE_")})
    assert (alone.engine, alone.workers) == (None, 1)


def test_gw_run_sets_them_too():
    assert gw.run(lambda: os.environ["RANK"] + os.environ["WORLD_SIZE"], workers=2) == ["02", "12"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--nproc_per_node=2"], ["0 2 0 2 0 1", "1 2 1 2 0 1"]),
        (
            ["--nproc-per-node", 2, "-H", "localhost,127.0.0.1:7", "-n", 3],
            ["0 3 0 2 0 2", "1 3 1 2 0 2", "2 3 0 1 1 2"],
        ),
        (["--nproc-per-node", 2, "--discovery-script", "echo localhost"], ["0 2 0 2 0 1", "1 2 1 2 0 1"]),
    ],
)
def test_nproc_per_node_counts_the_workers_of_each_host(options, expected):
    assert places(reports(gradwire_run(*options, *SHOW), len(expected))) == expected


def test_nproc_per_node_can_count_the_cores():
    outcome = gradwire_run("--nproc-per-node", "cpu", "sh", "-c", "echo $WORLD_SIZE").succeeded()
    assert outcome.lines(0) == [str(usable_cores())]


def test_two_jobs_have_ports_of_their_own_and_pay_for_no_store_that_they_do_not_use():
    command = [*GRADWIRE, "run", "sh", "-c", "echo $MASTER_PORT; read line"]
    with started(command, stdin=-1) as one, started(command, stdin=-1) as other:
        ports = [read_reports(launcher, 1)[0] for launcher in (one, other)]
        assert ports[0] != ports[1]
        for launcher, port in zip((one, other), ports, strict=True):
            agent, _worker = psutil.Process(launcher.pid).children(recursive=True)
            assert [s.laddr for s in agent.net_connections() if s.status == "LISTEN"] == [("127.0.0.1", port)]
            launcher.stdin.write(b"\n")
            finish(launcher).succeeded()
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(("127.0.0.1", port))


def test_a_store_that_cannot_start_fails_the_job_with_the_reason(tmp_path):
    write_script(tmp_path, "raise ImportError('a broken installation')", "torch.py")
    call = """if True:
        import os, socket, time
        socket.create_connection((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
        time.sleep(99)
    """
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    outcome = gradwire_run(sys.executable, "-c", call, env={"PYTHONPATH": path})
    assert outcome.status == 1, outcome
    assert "serves torch's store ended with status 1: ImportError: a broken installation" in outcome.stderr


def test_the_users_sitecustomize_still_runs_and_ours_imports_nothing(tmp_path):
    write_script(tmp_path, "MINE = True", "sitecustomize.py")
    program = """if True:
        import json, sitecustomize, sys
        ours = [name for name in sys.path if name.endswith("torchrun/site")]
        print(json.dumps([sitecustomize.MINE, ours, "gradwire" in sys.modules]))
    """
    outcome = gradwire_run("-e", f"PYTHONPATH={tmp_path}", sys.executable, "-c", program).succeeded()
    assert json.loads(*outcome.lines(0)) == [True, [], False] and not outcome.stderr
