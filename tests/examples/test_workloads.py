"""Brief forms of the reference workloads. Their commands are those of docs/examples.md, with less to do."""

import importlib
import json
import re
import shlex
import sys

import numpy as np
import pytest
import torch

import gradwire as gw
from tests.support.jobs import run_command
from tests.support.pool import shared_pool
from tests.support.requirements import ROOT, require_data

PAGE = (ROOT / "docs/examples.md").read_text()
COMMANDS = [shlex.split(line) for line in re.findall(r"^\$ (.*)", PAGE.replace("\\\n", ""), re.M)]


def example(name):
    """Imports it as a script would find its neighbours."""
    sys.path.insert(0, str(ROOT / "examples"))
    try:
        return importlib.import_module(name)
    finally:
        sys.path.pop(0)


def located(words):
    """The page's paths, as they are here."""
    places = {"data": require_data, "examples": lambda name: ROOT / "examples" / name}
    parts = [word.partition("/") for word in words]
    return [str(places[top](rest)) if top in places else top + slash + rest for top, slash, rest in parts]


def run(name, *arguments):
    """On two workers, who must agree on the metrics."""
    first, second = shared_pool(2, servers=1).run(lambda: example(name).main(list(map(str, arguments))))
    assert first == second
    return first


def printed(name):
    """The arguments of the page's first command for an example."""
    words = next(words for words in COMMANDS if f"examples/{name}.py" in words)
    return located(words[words.index(f"examples/{name}.py") + 1 :])


def test_the_page_lists_every_example():
    scripts = {path.name for path in (ROOT / "examples").glob("*.py")} - {"common.py"}
    assert {name for name in scripts if f"examples/{name}" not in PAGE} == set()


def test_the_tour():
    shown = json.loads(re.search(r'^\[0\] (\{"init".*)', PAGE, re.M)[1])
    assert run("kvstore_tour", *printed("kvstore_tour")) == shown


@pytest.mark.parametrize(
    ("store", "model"),
    [("dist_sync", "cnn"), ("dist_async", "cnn"), ("dist_device_sync", "mlp"), ("horovod", "mlp")],
)
def test_cifar10_learns_on_every_store(store, model):
    brief = ["--limit", 1001, "--epochs", 2, "--batch-size", 50, "--lr", 0.02]
    assert run("cifar10", *printed("cifar10"), "--store", store, "--model", model, *brief)["accuracy"] > 0.17


def test_cifar10_trains_the_standard_resnet18():
    params = list(example("cifar10").resnet18().parameters())
    assert (len(params), sum(param.numel() for param in params)) == (62, 11_181_642)
    assert run("cifar10", *printed("cifar10"), "--limit", 9, "--epochs", 1)["model"] == "resnet18"


def test_voc_learns_the_background():
    assert run("voc_segmentation", *printed("voc_segmentation"), "--epochs", 2)["pixel_accuracy"] > 0.4


@pytest.mark.parametrize("shape", [(281, 500), (500, 334), (320, 480), (9, 9)])
def test_a_crop_keeps_photograph_and_mask_aligned(shape):
    mask = torch.randint(1, 21, shape)
    photo, crop = example("voc_segmentation").random_crop(mask[None].float(), mask)
    assert crop.shape == (320, 480) and (crop != 255).sum() == min(shape[0], 320) * min(shape[1], 480)
    assert torch.equal(photo[0].long(), crop.where(crop != 255, 0))


def test_adult_reaches_its_figure_in_one_epoch():
    metrics = run("adult", *printed("adult"), "--epochs", 1)
    assert metrics["auc"] > 0.905 and (metrics["test_rows"], metrics["synthetic"]) == (16_281, False)


@pytest.mark.slow
def test_adult_on_synthetic_records():
    alone = json.loads(run_command(located(COMMANDS[-1])).succeeded().stdout.splitlines()[-1])
    assert alone["auc"] > 0.8 and (alone["store"], alone["synthetic"]) == ("local_allreduce_device", True)
    assert run("adult", "--synthesize", "--store", "dist_async", "--epochs", 2)["auc"] > 0.8
    with pytest.raises(gw.UsageError, match="for one process"):
        run("adult", "--synthesize", "--store", "local_allreduce_device")


def test_lstnet_scores_the_reference_split():
    def baseline():
        lstnet = example("lstnet")
        # Not training saves time, and the baseline does not depend on it.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                lstnet, "fit", lambda *_: lstnet.LSTNet(torch.zeros(8), torch.ones(8)).to(gw.device())
            )
            return lstnet.main(arguments)

    arguments = printed("lstnet")
    metrics = shared_pool(2, servers=1).run(baseline)[0]
    assert (metrics["test_rows"], round(metrics["last_value_rse"], 4)) == (1518, 0.0329)


@pytest.mark.slow
def test_lstnet_beats_the_baseline_on_waves_through_sagemaker(tmp_path):
    np.savetxt(tmp_path / "waves", np.sin(np.arange(702)[:, None] / [3, 5]))
    write, rehearse = (words for words in COMMANDS if "channels" in " ".join(words))
    write[write.index("--data") + 1] = "waves"
    rehearse[2:2] = ["--hyperparameter", "epochs=3", "--hyperparameter", "batch_size=16"]
    counts = json.loads(run_command(located(write), cwd=tmp_path).succeeded().stdout)
    assert counts == {"train_rows": 421 - 179, "test_rows": 141}
    metrics = json.loads(run_command(located(rehearse), cwd=tmp_path).succeeded().lines(0)[-1])
    assert metrics["test_rows"] == 141 and metrics["rse"] < metrics["last_value_rse"] / 3
    assert "skip_gru.weight_hh_l0" in torch.load(tmp_path / "sagemaker-output/model/model.pt")


@pytest.mark.gpu
def test_they_run_on_a_gpu(tmp_path):
    np.savetxt(tmp_path / "waves", np.sin(np.arange(702)[:, None] / [3, 5]))
    assert run("lstnet", "--data", tmp_path / "waves")["rse"] < 0.5
    assert run("kvstore_tour")["allreduce"] == 36
    assert run("adult", "--synthesize", "--epochs", 2)["auc"] > 0.8
    assert run("cifar10", *printed("cifar10"), "--store", "dist_device_sync")["accuracy"] > 0.38
    assert run("voc_segmentation", *printed("voc_segmentation"))["pixel_accuracy"] > 0.9
