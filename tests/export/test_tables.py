"""Models with tables. The reference is the model itself, in evaluation."""

import re

import onnxruntime
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gradwire as gw
from tests.export.models import Recommender
from tests.support.pool import shared_pool

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit")
FORMATS = ["torchscript", pytest.param("onnx", marks=pytest.mark.slow)]
EXTREMES = torch.tensor([0, 1, -1, 2**63 - 1, -(2**63)])


def exported(model, example, repository, file_format="torchscript"):
    """A function of the flat inputs, and the config's `dims`."""
    version = gw.export.triton(model, example, repository, "m", format=file_format)
    dims = re.findall(r"dims: (.*)", (repository / "m/config.pbtxt").read_text())
    if file_format == "torchscript":
        return torch.jit.load(repository / f"m/{version}/model.pt"), dims
    session = onnxruntime.InferenceSession(repository / f"m/{version}/model.onnx")
    names = [port.name for port in session.get_inputs()]

    def run(*tensors):
        return torch.tensor(
            session.run(None, dict(zip(names, map(torch.Tensor.numpy, tensors), strict=True)))[0]
        )

    return run, dims


@torch.no_grad()
def evaluated(model, *arguments):
    return model.eval()(*arguments)


def learnt(ids, **options):
    table = gw.kv.Embedding(None, 5, optimizer=gw.kv.optimizer("sgd", learning_rate=1), std=0.3, **options)
    table(ids).sum().backward()
    return table


@pytest.mark.parametrize(
    ("form", "file_format"),
    [
        *((form, "torchscript") for form in ("offsets", "last offset", "padded")),
        *(pytest.param(form, "onnx", marks=pytest.mark.slow) for form in ("last offset", "padded")),
    ],
)
def test_bags_of_any_length_and_unknown_ids_are_served_as_evaluated(tmp_path, file_format, form):
    model, is_padded = Recommender(include_last_offset=form == "last offset"), form == "padded"
    run, dims = exported(model, model.batch([1, 1], seed=1, is_padded=is_padded), tmp_path, file_format)
    assert dims == (["[1]", "[-1]", "[-1]", "[9]"] if is_padded else [*["[-1]"] * 4, "[-1, 9]"])
    assert len(model.user.ids()) == 40 and model.training
    for lengths in ([3], [1], [0, 5, 0, 0, 2, 0], [*range(9)] * 5, *([] if is_padded else [[0], [0, 0]])):
        user, tags = model.batch(lengths, seed=2, is_padded=is_padded)
        assert_close(run(user, *(each for each in tags if each is not None)), evaluated(model, user, tags))


@pytest.mark.parametrize(
    ("count", "file_format"),
    [
        *((count, "torchscript") for count in (0, 31, 32, 1023, 1024)),
        pytest.param(1024, "onnx", marks=pytest.mark.slow),
    ],
)
def test_any_int64_finds_its_row_or_its_first_value(tmp_path, count, file_format):
    drawn = torch.randint(-(2**63), 2**63 - 1, (2000,), generator=torch.Generator().manual_seed(count))
    ids = torch.cat([EXTREMES, drawn]).roll(0 if count % 2 else -5)
    table = learnt(ids[:count])
    run, _ = exported(table, ids[:5].view(1, 5), tmp_path, file_format)
    assert_close(run(ids.view(-1, 5)), evaluated(table, ids.view(-1, 5)))


def serve_a_loaded_table(repository):
    gw.State(table=learnt(EXTREMES, seed=1)).save(repository / "run")
    table = learnt(EXTREMES[:1], seed=2, max_rows=30)
    gw.State(table=table).load(repository / "run")
    if gw.rank() == 0:
        ids = torch.arange(-3, 9, dtype=torch.int32)
        assert_close(exported(table, ids[3:5], repository)[0](ids), evaluated(table, ids))
        assert len(table.ids()) == len(EXTREMES)


def test_one_worker_exports_from_all_shards_with_the_seed_that_was_loaded(tmp_path):
    shared_pool(workers=2).run(serve_a_loaded_table, tmp_path)


@pytest.mark.parametrize("file_format", FORMATS)
def test_an_id_that_a_fixed_table_lacks_is_an_error(tmp_path, file_format):
    run, _ = exported(gw.kv.Embedding(5, 2, "local"), torch.arange(5), tmp_path, file_format)
    for stray in (-1, 5):
        with pytest.raises(Exception, match="out of"):
            run(torch.tensor([stray]))


class Hashed(gw.kv.EmbeddingBag):
    def forward(self, ids, lengths):
        self.prefetch(ids % 5)
        return super().forward(ids % 5, lengths.cumsum(0) - lengths)


def test_a_subclass_may_compute_its_ids_and_offsets(tmp_path):
    model = Hashed(5, 2, "local")
    model.register_forward_hook(lambda module, inputs, output: 2 * output)
    run, _ = exported(model, (torch.arange(7), torch.tensor([3, 0, 4])), tmp_path)
    batch = torch.arange(20, 23), torch.tensor([1, 2])
    assert_close(run(*batch), evaluated(model, *batch))
    assert not list(model.children()) and "instance_group" not in (tmp_path / "m/config.pbtxt").read_text()


def test_a_bag_keeps_its_width_if_the_rest_of_the_model_needs_that(tmp_path):
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.bag = gw.kv.EmbeddingBag(9, 3, "local")

        def forward(self, ids):
            return self.bag(ids) + ids

    assert exported(Both(), torch.arange(6).view(2, 3), tmp_path)[1] == ["[3]", "[3]"]


def test_what_triton_could_not_batch_is_refused(tmp_path):
    bag, example = gw.kv.EmbeddingBag(9, 3, "local"), (torch.arange(5), torch.tensor([0, 2]))
    with pytest.raises(gw.UsageError, match="cannot batch ids that are divided by offsets"):
        gw.export.triton(bag, example, tmp_path, "m", format="torchscript", max_batch_size=8)
    for _ in range(2):
        exported(bag, example, tmp_path)
    config = tmp_path / "m/config.pbtxt"
    config.write_text(config.read_text().replace("max_batch_size: 0", "max_batch_size: 8"))
    with pytest.raises(gw.export.ExportError, match="max_batch_size is 8, not 0"):
        exported(bag, example, tmp_path)


@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag"])
def test_a_renumbered_copy_warns_and_is_not_exported(tmp_path, caplog, kind):
    table = getattr(gw.kv, kind)(None, 2, optimizer=gw.kv.optimizer("sgd"))
    table(torch.tensor([[1, 2, 70]])).sum().backward()
    copy_of, example = getattr(table, "to_embedding_bag", table.to_embedding), torch.tensor([[1, 2]])
    exported(copy_of(table.ids()), example, tmp_path)
    assert "wrong rows" not in caplog.text
    with pytest.raises(gw.UsageError, match="raw ids would get other ids' rows"):
        exported(nn.Sequential(copy_of()), example, tmp_path)
    assert "wrong rows for raw ids" in caplog.text
