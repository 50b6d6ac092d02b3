"""Against the real toolkit, with one base folder for each host."""

import contextlib
import json
import sys

import pytest

from gradwire.launch.sagemaker.rehearsal import _arguments, toolkit_variables
from tests.launch.clusters.checks import ALL_ROLES, check_all_roles, run_together
from tests.launch.scripts import worker_script
from tests.support.hosts import Network
from tests.support.jobs import finish, run_command, started, write_script
from tests.support.requirements import TOOLS, missing

pytestmark = pytest.mark.service

TOOLKIT = f"""
import sys
sys.path.append({str(TOOLS / "sagemaker")!r})
from sagemaker_training.cli.train import main
main()
"""
# The first host, which launches, is deliberately not one that trains.
GROUPS = {"data": ["host0"], "dnn": ["host1", "host2"]}


@pytest.fixture
def hosts():
    if not (TOOLS / "sagemaker").is_dir():
        missing("needs SageMaker's training toolkit: run .ci/setup/clusters.sh")
    with Network(3) as network:
        yield network


def container(host, root, script, roles, groups=GROUPS, hyperparameters=None, name=None):
    """Lays out a host's folder as the platform does. Returns the command and variables that start it."""
    base, name = root / host.name, name or host.name
    for folder in ("input/config", "input/data/train", "model", "output/data", "code"):
        (base / folder).mkdir(parents=True)
    (base / "code/train.py").write_text(script.read_text())
    configs = {
        "hyperparameters": {"sagemaker_program": "train.py", **(hyperparameters or {})},
        "inputdataconfig": {"train": {"TrainingInputMode": "File", "S3DistributionType": "ShardedByS3Key"}},
        "resourceconfig": {
            "current_host": name,
            "hosts": sorted(member for members in groups.values() for member in members),
            "network_interface_name": "eth0",
            "current_instance_type": "ml.c5.xlarge",
            "current_group_name": next(group for group, members in groups.items() if name in members),
            "instance_groups": [
                {"instance_group_name": group, "instance_type": "ml.c5.xlarge", "hosts": members}
                for group, members in groups.items()
            ],
        },
    }
    for file, config in configs.items():
        (base / f"input/config/{file}.json").write_text(json.dumps(config))
    variables = {
        "SAGEMAKER_BASE_DIR": base,
        "TRAINING_JOB_NAME": "job",
        "GRADWIRE_ROLES": roles,
        "HOME": base,
    }
    return host.command(sys.executable, "-c", TOOLKIT, cwd=base / "code"), variables


def test_groups_take_their_roles_and_all_hosts_end_with_the_training(hosts, tmp_path):
    roles = "dnn:workers=1,data:servers=1:feeders=1"
    check_all_roles(
        ["host1", "host2"], *run_together(*(container(h, tmp_path, ALL_ROLES, roles) for h in hosts))
    )
    for host in hosts:
        assert (tmp_path / host.name / "output/success").exists() and not host.pids()


def test_the_adapter_divides_shards_within_hosts_and_saves_once(hosts, tmp_path):
    script = write_script(
        tmp_path,
        """
        import json, os
        from gradwire import sagemaker

        def train(hyperparameters, hosts, current_host, output_data_dir):
            rank = os.environ["GRADWIRE_RANK"]
            files = [file.name for file in sagemaker.worker_files("train")]
            with open(f"{output_data_dir}/{rank}", "w") as file:
                json.dump([hyperparameters, hosts, current_host, files], file)
            return f"model of rank {rank}"

        def save(model, model_dir):
            with open(f"{model_dir}/model", "x") as file:
                file.write(model)

        sagemaker.run(train, save)
        """,
    )
    containers = [
        container(host, tmp_path, script, "dnn:2", hyperparameters={"lr": "1e-3"}) for host in hosts
    ]
    for file in ("host0/stray", "host1/a", "host1/b", "host1/c"):
        (tmp_path / file.replace("/", "/input/data/train/")).touch()
    first, *_ = [outcome.succeeded() for outcome in run_together(*containers)]
    seen = [json.loads(file.read_text()) for file in sorted(tmp_path.glob("*/output/data/*"))]
    shares = [("host1", ["a", "c"]), ("host1", ["b"]), ("host2", []), ("host2", [])]
    assert seen == [[{"lr": 0.001}, ["host1", "host2"], host, files] for host, files in shares]
    assert [(f.parts[-3], f.read_text()) for f in tmp_path.glob("*/model/*")] == [
        ("host1", "model of rank 0")
    ]
    assert "none will read its shard" in first.stdout + first.stderr


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("deep(40)", "ValueError: the real cause"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "killed by SIGKILL"),
    ],
)
def test_every_host_fails_with_the_real_cause(hosts, tmp_path, fault, cause):
    body = f"""
        def deep(n):
            if n == 0:
                raise ValueError("the real cause")
            return (lambda: deep(n - 1))()
        rank and {fault}
        barrier("end")
    """
    script = worker_script(tmp_path, body)
    outcomes = run_together(*(container(host, tmp_path, script, "dnn:1") for host in hosts))
    for host, outcome in zip(hosts, outcomes, strict=True):
        reason = (tmp_path / host.name / "output/failure").read_text()[:1024]
        assert outcome.status != 0 and "worker 1" in reason and cause in reason, outcome


def test_without_the_toolkit_names_may_resolve_late_and_must_match_their_addresses(hosts, tmp_path):
    script, groups = worker_script(tmp_path, "barrier('all')"), {"dnn": ["algo-1", "algo-2"]}

    def start(host, name):
        _, variables = container(host, tmp_path, script, "dnn:1", groups, name=name)
        return stack.enter_context(started(host.command("python", script), env=variables))

    with contextlib.ExitStack() as stack:
        first, misplaced = start(hosts[0], "algo-1"), start(hosts[2], "algo-2")
        hosts[0].wait_for_port(7778)
        with hosts.hosts_file.open("a") as names:
            names.write(f"{hosts[0].address} algo-1\n{hosts[1].address} algo-2\n")
        assert "refused" in finish(misplaced).stderr
        finish(start(hosts[1], "algo-2")).succeeded()
        finish(first).succeeded()


def test_our_view_and_our_rehearsal_agree_with_the_toolkit(hosts, tmp_path):
    source = """
        import json, os, sys
        from gradwire import sagemaker
        from_variables = sagemaker.environment({k: v for k, v in os.environ.items() if k.startswith("SM_")})
        from_files = sagemaker.environment({"SAGEMAKER_BASE_DIR": os.environ["SAGEMAKER_BASE_DIR"]})
        assert from_variables == from_files
        json.dump([dict(os.environ), sys.argv[1:]], open("seen", "w"))
    """
    stored = {
        "a": "false",
        "b-c": "1.10",
        "text": '"a b"',
        "none": "null",
        "list": '[1,"x"]',
        "map": '{"b":1,"a":2}',
    }
    command, variables = container(
        hosts[1], tmp_path, write_script(tmp_path, source), "", hyperparameters=stored
    )
    run_command(command, env=variables).succeeded()
    environment, arguments = json.loads((tmp_path / "host1/code/seen").read_text())
    ours = toolkit_variables(tmp_path / "host1")
    assert {name: environment.get(name) for name in ours} == ours
    assert _arguments(stored) == arguments
