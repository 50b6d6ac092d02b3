import json
import os
from dataclasses import replace

import pytest

from gradwire import DeadlineError, UsageError, sagemaker
from gradwire.job import Settings
from gradwire.job.hosts import Host, parse_hosts
from gradwire.launch.clusters.sagemaker import assign_roles
from gradwire.launch.sagemaker.host import run_host
from gradwire.launch.spec import JobSpec

RESOURCES = {
    "current_host": "algo-2",
    "hosts": ["algo-1", "algo-10", "algo-2"],
    "instance_groups": [
        {"instance_group_name": "data", "instance_type": "ml.c5.9xlarge", "hosts": ["algo-1"]},
        {"instance_group_name": "dnn", "instance_type": "ml.p3.8xlarge", "hosts": ["algo-10", "algo-2"]},
    ],
}
HYPERPARAMETERS = {
    "pin": "False",
    "lr": "1",
    "steps": "1e3",
    "tag": "007",
    "n": "2.5",
    "sagemaker_program": '"x.py"',
}


@pytest.fixture
def base(tmp_path):
    (tmp_path / "input/config").mkdir(parents=True)
    inputs = {"my-val": {"TrainingInputMode": "Pipe"}, "train": {"S3DistributionType": "ShardedByS3Key"}}
    for name, config in [
        ("resourceconfig", RESOURCES),
        ("hyperparameters", HYPERPARAMETERS),
        ("inputdataconfig", inputs),
    ]:
        (tmp_path / f"input/config/{name}.json").write_text(json.dumps(config))
    return tmp_path


def read(base):
    return sagemaker.environment({"SAGEMAKER_BASE_DIR": str(base)})


def test_the_files_alone_describe_the_job(base):
    view = read(base)
    assert (view.hosts, view.current_group) == (("algo-1", "algo-2", "algo-10"), "dnn")
    assert view.hyperparameters == {"pin": "False", "lr": 1, "steps": 1000.0, "tag": "007", "n": 2.5}
    assert view.channels["train"].is_sharded and view.channels["train"].files() == []
    assert view.checkpoint_dir == base / "checkpoints"
    (base / "input/config/checkpointconfig.json").write_text('{"LocalPath": "/elsewhere"}')
    assert str(read(base).checkpoint_dir) == "/elsewhere"
    job = {"SAGEMAKER_BASE_DIR": str(base), "TRAINING_JOB_NAME": "job"}
    assert Settings.from_environment(job).engine.name == "sagemaker"


def test_a_hyperparameter_takes_its_defaults_type(base):
    get = read(base).hyperparameter
    values = [
        get("pin", True),
        get("lr", 0.1),
        get("steps", 1),
        get("tag", ""),
        get("lr", ""),
        get("absent", 3),
    ]
    assert list(map(repr, values)) == ["False", "1.0", "1000", "'007'", "'1'", "3"]
    unset = replace(read(base), hyperparameters={"resume": None}).hyperparameter
    assert [unset("resume", default) for default in ("", 5, None)] == ["", 5, None]
    for name, default in [("n", 1), ("tag", False), ("pin", 0.5), ("lr", [])]:
        with pytest.raises(UsageError, match=f"{name!r} must be of type"):
            get(name, default)


def test_a_pipe_is_waited_for(base):
    channel = read(base).channels["my-val"]
    with pytest.raises(DeadlineError, match="my-val_0"):
        channel.pipe(0, timeout_s=0)
    (base / "input/data").mkdir()
    os.mkfifo(base / "input/data/my-val_0")
    assert channel.pipe(0).is_fifo()


def test_a_damaged_file_is_named(base):
    (base / "input/config/hyperparameters.json").write_text("{")
    with pytest.raises(UsageError, match=r"hyperparameters\.json as JSON"):
        read(base)


def test_gpu_hosts_train_and_the_others_feed_unless_the_roles_say_otherwise(base):
    view = read(base)
    facts = {host: {"gpus": 0 if host == "algo-1" else 4, "cpus": 36} for host in view.hosts}
    assert assign_roles(view, None, facts) == [
        Host("algo-1", feeders=36),
        Host("algo-2", 4),
        Host("algo-10", 4),
    ]
    without_gpus = {host: {"gpus": 0, "cpus": 36} for host in view.hosts}
    assert assign_roles(view, None, without_gpus) == [Host(host, 1) for host in view.hosts]
    roles = parse_hosts("dnn:2,data:servers=1")
    assert assign_roles(view, roles, facts) == [
        Host("algo-2", 2),
        Host("algo-10", 2),
        Host("algo-1", servers=1),
    ]
    with pytest.raises(UsageError, match=r"'gpu'.* data, dnn"):
        assign_roles(view, parse_hosts("gpu:1"), facts)


def test_torchrun_on_some_groups_only_is_refused_in_the_failure_file(base, monkeypatch):
    monkeypatch.setenv("SAGEMAKER_BASE_DIR", str(base))
    monkeypatch.setenv("SM_IS_HETERO", "true")
    monkeypatch.setenv("SM_FRAMEWORK_PARAMS", '{"sagemaker_torch_distributed_enabled": true}')
    with pytest.raises(UsageError):
        run_host(JobSpec(command=["true"]))
    assert "remove `distribution`" in (base / "output/failure").read_text()
