import pytest

from tests.launch.scripts import reports, worker_script
from tests.support.jobs import gradwire_run


def rehearse(folder, *arguments):
    return gradwire_run("--on", "sagemaker-local", "--output-dir", folder / "out", *arguments)


def test_each_file_of_each_channel_has_one_reader(tmp_path):
    (tmp_path / "data/deeper").mkdir(parents=True)
    for name in ("a", "b", "c", "d", "deeper/e"):
        (tmp_path / "data" / name).touch()
    script = worker_script(
        tmp_path,
        """
        from gradwire import sagemaker
        names = ["".join(file.name for file in sagemaker.worker_files(name)) for name in ("whole", "parts")]
        report([settings.host, sys.argv[1:], *names])
        """,
    )
    channels = ["--channel", f"whole={tmp_path}/data", "--sharded-channel", f"parts={tmp_path}/data"]
    cluster = ["--group", "idle=1", "--group", "dnn=2", "--hosts", "dnn:workers=2"]
    outcome = rehearse(tmp_path, *cluster, *channels, "--hyperparameter", "lr=1e-3", script)
    shares = [
        ("127.0.0.1", "ae", "ae"),
        ("127.0.0.1", "b", "c"),
        ("127.0.0.2", "c", "b"),
        ("127.0.0.2", "d", "d"),
    ]
    assert reports(outcome, 4) == [[host, ["--lr", "0.001"], *files] for host, *files in shares]


def test_a_failure_is_reported_as_sagemaker_would(tmp_path):
    outcome = rehearse(
        tmp_path, "--hosts", "a,b", worker_script(tmp_path, "assert rank == 0, 'why'\nbarrier('end')")
    )
    assert outcome.status == 1 and outcome.stderr.endswith("AssertionError: why\n")
    assert "AssertionError: why" in (tmp_path / "out/output/failure").read_text()[:1024]


def test_an_argument_that_the_adapter_cannot_give_is_explained(tmp_path):
    script = worker_script(
        tmp_path, "from gradwire import sagemaker\nsagemaker.run(lambda hosts, epochs: None)"
    )
    outcome = rehearse(tmp_path, script)
    assert outcome.status == 1 and "'epochs'" in outcome.stderr and "channel_input_dirs" in outcome.stderr


@pytest.mark.slow
def test_a_restarted_job_resumes_from_checkpoint_folders_that_its_hosts_did_not_share(tmp_path):
    script = worker_script(
        tmp_path,
        """
        import torch
        import gradwire as gw

        def train(checkpoint_dir, **others):
            state = gw.State(model=torch.nn.Linear(1, 1, bias=False), epoch=0)
            resumed = state.load(checkpoint_dir)
            report([resumed, state.epoch, sorted(others)])
            while state.epoch < 3:
                state.epoch += 1
                torch.nn.init.constant_(state.model.weight, state.epoch)
                state.save(checkpoint_dir)
                if state.epoch == 2:
                    gw.barrier()
                    os.kill(os.getpid(), signal.SIGKILL)
            return state.model

        gw.sagemaker.run(train)
        """,
    )
    assert "SIGKILL" in rehearse(tmp_path, "--hosts", "a,b", script).stderr
    outcome = rehearse(tmp_path, "--hosts", "a,b", script)
    others = (
        "channel_input_dirs current_host hosts hyperparameters input_data_config model_dir num_cpus num_gpus"
    )
    assert reports(outcome, 2) == [[True, 2, [*others.split(), "output_data_dir"]]] * 2
    import torch

    assert torch.load(tmp_path / "out/model/model.pt")["weight"].item() == 3
