import os
import re
import warnings
from pathlib import Path

import onnxruntime
import pytest
import torch
from torch import nn

import gradwire as gw
from gradwire.export import ExportError, formats
from gradwire.export import repository as versions
from gradwire.export.config import Config
from gradwire.export.precision import full_precision
from gradwire.export.signature import Port
from gradwire.storage import local
from tests.export.models import Function, Ranker
from tests.support.pool import shared_pool

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore:`torch.jit:DeprecationWarning"
)

BATCH = torch.arange(1.0, 13).reshape(4, 3)


def script(model, example, repository, **options):
    return gw.export.triton(model, example, repository, "m", format="torchscript", **options)


def files(repository):
    return [os.path.relpath(url, repository) for url in gw.storage.list(repository)]


def test_onnx_is_one_file_for_any_batch_size_and_training_is_undisturbed(tmp_path):
    model = Ranker()
    model.table.eval()
    modes, random_state = [layer.training for layer in model.modules()], torch.get_rng_state()
    assert gw.export.triton(model, Ranker.batch(1), tmp_path, "ranker") == 1
    assert [layer.training for layer in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), random_state)
    assert model.layers[1].num_batches_tracked == 0

    assert files(tmp_path) == ["ranker/1/model.onnx", "ranker/config.pbtxt"]
    features, item = Ranker.batch(7)
    session = onnxruntime.InferenceSession(tmp_path / "ranker/1/model.onnx")
    served = session.run(["logits", "best"], {"features": features.numpy(), "item": item.numpy()})
    torch.testing.assert_close(list(map(torch.tensor, served)), list(model.eval()(features, item).values()))
    assert " ".join((tmp_path / "ranker/config.pbtxt").read_text().split()) == (
        'name: "ranker" platform: "onnxruntime_onnx" max_batch_size: 256 '
        'input { name: "features" data_type: TYPE_FP32 dims: [4] } '
        'input { name: "item" data_type: TYPE_INT64 dims: [1] reshape { shape: [] } } '
        'output { name: "logits" data_type: TYPE_FP32 dims: [3] } '
        'output { name: "best" data_type: TYPE_INT64 dims: [1] reshape { shape: [] } }'
    )


def test_a_large_onnx_model_is_a_folder_and_so_cannot_go_to_s3(place, monkeypatch):
    monkeypatch.setattr(formats, "ONNX_SINGLE_FILE_BYTES", 1000)
    if place.startswith("s3://"):
        with pytest.raises(ExportError, match="two files"):
            gw.export.triton(nn.Linear(3, 500), BATCH, place, "m")
        assert files(place) == []
    else:
        gw.export.triton(nn.Linear(3, 500), BATCH, place, "m")
        assert files(place) == [
            "m/1/model.onnx/model.onnx",
            "m/1/model.onnx/model.onnx.data",
            "m/config.pbtxt",
        ]


def test_versions_count_up_as_triton_reads_them_and_the_config_is_kept(place):
    assert script(nn.Linear(3, 2), BATCH, place) == 1
    with gw.storage.open(f"{place}/m/config.pbtxt") as file:
        edited = file.read() + "dynamic_batching { }  # ours\n"
    with gw.storage.open(f"{place}/m/config.pbtxt", "w") as file:
        file.write(edited)
    for name in ("9", "10", "099", "50-old"):
        gw.storage.copy(f"{place}/m/1", f"{place}/m/{name}")

    model = nn.Linear(3, 2)
    assert script(model, BATCH, place) == 11
    with gw.storage.open(f"{place}/m/11/model.pt", "rb") as file:
        torch.testing.assert_close(torch.jit.load(file)(BATCH), model(BATCH))
    with gw.storage.open(f"{place}/m/config.pbtxt") as file:
        assert file.read() == edited

    before = files(place)
    with pytest.raises(ExportError, match=r"config.pbtxt.*'output__0' has the shape \[2\], not \[5\]"):
        script(nn.Linear(3, 5), BATCH, place)
    with pytest.raises(ExportError, match="platform is pytorch_libtorch"):
        gw.export.triton(model, BATCH, place, "m")
    assert files(place) == before


def test_a_version_that_another_writer_takes_first_is_left_alone(place, monkeypatch):
    next_version = versions._next_version

    def lose_the_race_once(names):
        monkeypatch.setattr(versions, "_next_version", next_version)
        with gw.storage.open(f"{place}/m/1/model.pt", "w") as file:
            file.write("theirs")
        return next_version(names)

    monkeypatch.setattr(versions, "_next_version", lose_the_race_once)
    assert script(nn.Linear(3, 2), BATCH, place) == 2
    with gw.storage.open(f"{place}/m/1/model.pt") as file:
        assert file.read() == "theirs"


def test_no_version_folder_shows_during_or_after_a_failed_write(tmp_path, monkeypatch):
    script(nn.Linear(3, 2), BATCH, tmp_path)
    visible = []

    def fail(writer):
        visible.extend(name for name in os.listdir(tmp_path / "m") if name.isdigit())
        raise gw.storage.StorageError("disk full")

    monkeypatch.setattr(local._LocalWriter, "_publish", fail)
    with pytest.raises(gw.storage.StorageError, match="disk full"):
        script(nn.Linear(3, 2), BATCH, tmp_path)
    assert visible == ["1"] and sorted(os.listdir(tmp_path / "m")) == ["1", "config.pbtxt"]


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (lambda x: x / len(x), "at batch size 1, 'output__0' differs"),
        (lambda x: x * 1e-9 * (2 if len(x) > 2 else 1), "at batch size 4, 'output__0' differs"),
        (lambda x: x + torch.randn_like(x), "differs"),
        (lambda x: x + torch.zeros(len(x), 3), "any batch size|differs"),
        (lambda x: x @ x.T, "only its first axis may vary"),
        (lambda x: x.sum(), "batch axis first"),
        (lambda x: x.T, "batch axis first"),
        (lambda x: x * torch.nan, "NaN"),
        (lambda x: x @ x, "fails on the example"),
    ],
)
def test_a_model_that_would_be_served_wrongly_is_not_published(tmp_path, function, complaint):
    with pytest.raises(ExportError, match=complaint):
        script(Function(function), BATCH, tmp_path)
    assert os.listdir(tmp_path) == []


def test_onnx_that_depends_on_the_batch_size_is_not_published(tmp_path):
    with pytest.raises(ExportError, match=r"any batch size|differs"):
        gw.export.triton(Function(lambda x: x + 1 if len(x) > 2 else x * 2), BATCH, tmp_path, "m")
    assert os.listdir(tmp_path) == []


def test_tolerance_admits_a_small_difference(tmp_path):
    model = Function(lambda x: x * (1 + len(x) / 100))
    with pytest.raises(ExportError, match="tolerance="):
        script(model, BATCH, tmp_path)
    assert script(model, BATCH, tmp_path, tolerance=0.05) == 1


@pytest.mark.parametrize(
    ("model", "example", "options", "names"),
    [
        (
            Ranker(),
            dict(zip(("item", "features"), Ranker.batch(3)[::-1], strict=True)),
            {},
            "item__0 features__1 logits__0 best__1",
        ),
        (
            Function(lambda x: (x["a"], x["b"] + 1)),
            {"a": BATCH, "b": BATCH},
            {},
            "a__0 b__1 output_0__0 output_1__1",
        ),
        (Function(lambda x: x.max(1)), [BATCH], {}, "x__0 output_0__0 output_1__1"),
        (nn.ReLU(), BATCH, {"input_names": ["INPUT__0"], "output_names": ["a__b_"]}, "INPUT__0 a_b__0"),
        (nn.DataParallel(nn.ReLU()), BATCH, {}, "input__0 output__0"),
    ],
)
def test_tensors_are_named_for_the_libtorch_backend(tmp_path, model, example, options, names):
    script(model, example, tmp_path, **options)
    assert re.findall(r'  name: "(.*)"', (tmp_path / "m/config.pbtxt").read_text()) == names.split()


def test_a_scripted_model_keeps_its_branches(tmp_path):
    class Branching(nn.Module):
        def forward(self, x):
            return x * 2 if x.shape[0] > 2 else x + 0

    script(torch.jit.script(Branching()), BATCH, tmp_path)
    assert torch.equal(torch.jit.load(tmp_path / "m/1/model.pt")(BATCH), BATCH * 2)


@pytest.mark.parametrize(
    "change",
    [
        {"name": "../up"},
        {"name": 'a"b'},
        {"format": "tensorrt"},
        {"max_batch_size": 0},
        {"tolerance": -1},
        {"model": len},
        {"example": (BATCH, 3)},
        {"example": (BATCH, BATCH[:2])},
        {"example": BATCH[:0]},
        {"example": BATCH.bfloat16()},
        {"input_names": "x"},
        {"input_names": ["same"], "output_names": ["same"]},
    ],
    ids=lambda change: "-".join(change),
)
def test_bad_arguments_are_refused(tmp_path, change):
    with pytest.raises(gw.UsageError):
        gw.export.triton(
            **{"model": nn.ReLU(), "example": BATCH, "repository": tmp_path, "name": "m"} | change
        )
    assert os.listdir(tmp_path) == []


def precision_switches():
    backends = torch.backends
    newer = [
        backends,
        backends.cudnn,
        backends.cudnn.conv,
        backends.cudnn.rnn,
        backends.cuda.matmul,
        backends.mkldnn.matmul,
    ]
    values = [switch.fp32_precision for switch in newer]
    for older in (lambda: backends.cudnn.allow_tf32, torch.get_float32_matmul_precision):
        try:
            values.append(older())
        except RuntimeError:
            values.append("contradicted")
    return values


@pytest.mark.parametrize(
    ("setting", "file_format"),
    [
        ("backends.fp32_precision = 'tf32'", "onnx"),
        ("backends.fp32_precision = 'ieee'", "torchscript"),
        ("backends.cudnn.fp32_precision = 'ieee'", "torchscript"),
        ("backends.cudnn.conv.fp32_precision = 'ieee'", "torchscript"),
        ("backends.cuda.matmul.fp32_precision = 'tf32'", "torchscript"),
        ("backends.cudnn.allow_tf32 = False", "torchscript"),
        ("set_float32_matmul_precision('medium')", "torchscript"),
    ],
)
def test_any_precision_setting_works_and_stays(tmp_path, setting, file_format):
    at_first = precision_switches()
    with full_precision():  # which undoes the setting
        torch.backends.cudnn.allow_tf32 = True
        exec(f"torch.{setting}")
        before = precision_switches()
        assert gw.export.triton(nn.Linear(3, 2), BATCH, tmp_path, "m", format=file_format) == 1
        assert precision_switches() == before
    assert precision_switches() == at_first


def test_torchscript_warns_of_nothing_and_is_pinned_only_to_a_device_that_it_names(tmp_path, caplog):
    config, creating = tmp_path / "m/config.pbtxt", Function(lambda x: x + torch.arange(3, device=x.device))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        script(nn.ReLU(), BATCH, tmp_path, input_names=["x"])
    assert not caught and "instance_group" not in config.read_text()
    script(creating, BATCH, tmp_path)
    assert "needs `instance_group { kind: KIND_CPU }`" in caplog.text
    config.unlink()
    caplog.clear()
    for _ in range(2):
        script(creating, BATCH, tmp_path)
    assert config.read_text().endswith("instance_group { kind: KIND_CPU }\n") and not caplog.text


def test_a_model_that_names_a_gpu_needs_a_config_for_that_one():
    ports = [Port("x__0", "TYPE_FP32", (4,))]
    config = Config("m", formats.TorchScript(), None, ports, ports, device=torch.device("cuda", 1))
    config.check_fit(config.text().encode(), "config.pbtxt")
    for other in ("KIND_CPU", "KIND_GPU gpus: [0, 1]"):
        with pytest.raises(ExportError, match="creates tensors on cuda:1"):
            config.check_fit(config.text().replace("KIND_GPU gpus: [1]", other).encode(), "config.pbtxt")


def test_a_job_writes_one_version_whether_or_not_all_ranks_call(tmp_path):
    def work():
        gw.init()
        first = gw.export.triton(nn.Linear(3, 2), BATCH, tmp_path, "m", format="torchscript")
        if gw.rank() == 0:
            gw.export.triton(nn.Linear(3, 2), BATCH, tmp_path, "m", format="torchscript")
        return first

    assert shared_pool(workers=2).run(work) == [1, None]
    assert files(tmp_path) == ["m/1/model.pt", "m/2/model.pt", "m/config.pbtxt"]


@pytest.mark.gpu
@pytest.mark.parametrize("file_format", ["onnx", "torchscript"])
def test_a_model_on_the_gpu_stays_there(tmp_path, file_format):
    model = Ranker().cuda()
    assert gw.export.triton(model, Ranker.batch(4), tmp_path, "m", format=file_format) == 1
    assert model.table.weight.is_cuda


@pytest.mark.gpu
def test_torchscript_that_creates_tensors_on_the_gpu_is_pinned_to_it(tmp_path):
    script(Function(lambda x: x + torch.arange(3, device=x.device)), BATCH.to("cuda:0"), tmp_path)
    assert "kind: KIND_GPU gpus: [0]" in (tmp_path / "m/config.pbtxt").read_text()


EDITED = Path(__file__).with_name("edited_config.pbtxt").read_text()


def check_fit(text, max_batch_size=None):
    inputs = [Port("features", "TYPE_FP32", (4,)), Port("item", "TYPE_INT64", ())]
    outputs = [Port("logits", "TYPE_FP32", (3,)), Port("best", "TYPE_INT64", ())]
    Config("ranker", formats.Onnx(), max_batch_size, inputs, outputs).check_fit(text.encode(), "config.pbtxt")


@pytest.mark.parametrize(
    "text",
    [
        EDITED,
        "\ufeff" + EDITED.replace("\n", "\r\n"),
        "max_batch_size: 4 dynamic_batching {}",
        "input <name: 'features' data_type: TYPE_FP32 dims: -1 dims: 4>; input {name: 'item', "
        "data_type: TYPE_INT64, dims: [-1]}",
    ],
    ids=["edited", "windows", "completed-by-triton", "unbatched"],
)
def test_configs_that_people_write_fit_until_the_model_differs(text):
    check_fit(text)
    with pytest.raises(ExportError, match="its name is other"):
        check_fit(text + '\nname: "other"')


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('"onnxruntime"', '"pytorch"', "backend is pytorch"),
        ("TYPE_INT64", "TYPE_INT32", "'item' is TYPE_INT32, not TYPE_INT64"),
        ("reshape: { shape: [ ] }", "", r"'item' has the shape \[1\], not \[\]"),
        ('"item"', '"id"', "input 'id' that the model lacks; it lacks the model's input 'item'"),
        ('"logits"', '"scores"', "output 'scores' that the model lacks"),
        ("max_batch_size: 32", "max_batch_size: 0", "has the shape"),
        ("max_batch_size: 32", "max_batch_size: 64", "max_batch_size is 64, not 32"),
        ("dynamic_batching {", 'default_model_filename: "a.onnx" x {', "default_model_filename"),
        ("dims: [ 4 ]", "dims: [ 4", "not a valid"),
        ("KIND_CPU } ]", "KIND_CPU", "not a valid"),
        ("input [", "input: 3 x [", "not a valid"),
    ],
)
def test_a_config_that_does_not_fit_says_why(old, new, complaint):
    with pytest.raises(ExportError, match=complaint):
        check_fit(EDITED.replace(old, new), max_batch_size=32)
