"""Scripts that use `torch.distributed`, unchanged, under `gradwire run`."""

import json
import socket
from pathlib import Path

import psutil
import pytest

from tests.launch.clusters.checks import found_reports
from tests.support.jobs import GRADWIRE, finish, gradwire_run, run_command, started, wait_until, write_script

pytestmark = pytest.mark.slow

FIVE_KINDS = Path(__file__).with_name("five_kinds.py")


@pytest.mark.timeout(400)
def test_five_kinds_of_script_train_as_under_torchrun(tmp_path):
    options = {"cwd": tmp_path, "timeout_s": 190}
    variables = {"OMP_NUM_THREADS": 1, "HF_HUB_OFFLINE": 1}
    outcome = gradwire_run("--nproc-per-node", 2, FIVE_KINDS, env=variables, **options)
    first, second = ours = found_reports(outcome)
    assert first["weights"] == second["weights"] and "separate models" not in outcome.stderr
    for kind in ("accelerate", "ddp", "fsdp2", "lit"):  # Trainer shuffles, and has an optimizer of its own
        assert first["weights"][kind] == pytest.approx(first["weights"]["one_process"], abs=1e-6), kind
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "PET_LOCAL_ADDR": "127.0.0.1"}
    command = ["torchrun", "--standalone", "--nproc-per-node", 2, FIVE_KINDS]
    assert ours == found_reports(run_command(command, env=variables, **options))


RESTARTED = """
import os, sys, torch, torch.distributed as dist

store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
assert store.add(f"starts/{os.environ['RANK']}", 1) == 1, "the store has outlived a restart"
if sys.argv[1] == "gloo":
    dist.init_process_group("gloo")
else:
    import gradwire as gw
    gw.init_process_group()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(16):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    if (os.environ["TORCHELASTIC_RESTART_COUNT"], dist.get_rank(), step) == ("0", 1, 3):
        raise OSError("a flaky disk")
if dist.get_rank() == 0:
    print("trained")
    input()
dist.barrier()
"""


@pytest.mark.parametrize("backend", ["gloo", "gradwire"])
def test_a_ddp_script_restarts_whole_keeps_to_loopback_and_shows_its_steps(tmp_path, backend):
    command = [*GRADWIRE, "run", "-n", 2, "--max-restarts", 1, write_script(tmp_path, RESTARTED), backend]
    with started(command, stdin=-1, env={"GRADWIRE_RUNS_DIR": tmp_path}) as launcher:
        assert b"[0] trained\n" in launcher.stdout, finish(launcher)  # some versions of Gloo print too
        job = [psutil.Process(launcher.pid), *psutil.Process(launcher.pid).children(recursive=True)]
        addresses = [s.laddr.ip for process in job for s in process.net_connections() if s.status == "LISTEN"]
        # The coordinator, torch's store, and each worker.
        assert len(addresses) >= 4 and set(addresses) == {"127.0.0.1"}

        def shows_steps():
            status = json.loads(run_command([*GRADWIRE, "status", "--json", launcher.pid]).succeeded().stdout)
            return [2 <= (member["step"] or 0) <= 16 for member in status["members"]] == [True, True]

        wait_until(shows_steps, "the steps")
        launcher.stdin.write(b"\n")
        outcome = finish(launcher).succeeded()
    assert "worker 1 raised OSError: a flaky disk; starting the job again (restart 1 of 1)" in outcome.stderr
    assert "gradwire: 16 steps in" in outcome.stderr
    assert ("includes Gloo's collectives" if backend == "gloo" else "moved per step") in outcome.stderr
    report = run_command([*GRADWIRE, "report"], env={"GRADWIRE_RUNS_DIR": tmp_path})
    assert "16 steps in" in report.stdout, report


OWN_PORT = """
import sys, torch, torch.distributed as dist
import gradwire as gw
from accelerate import Accelerator

dist.init_process_group("gloo", f"tcp://127.0.0.1:{sys.argv[1]}", rank=gw.rank(), world_size=gw.size())
dist.all_reduce(total := torch.ones(()))
print(int(total), Accelerator().num_processes)
"""


def test_a_script_may_serve_a_store_of_its_own_and_lone_accelerators_are_pointed_out(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    script = write_script(tmp_path, OWN_PORT)
    outcome = gradwire_run("-n", 2, script, port, env={"CUDA_VISIBLE_DEVICES": ""}).succeeded()
    assert outcome.lines(0)[-1] == outcome.lines(1)[-1] == "2 1"
    assert outcome.stderr.count("it trains 2 separate models. On CPUs it needs Accelerator(cpu=True)") == 1
