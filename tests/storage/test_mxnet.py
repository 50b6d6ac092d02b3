"""Files that the real MXNet wrote: see `sample_mxnet.py`."""

from contextlib import suppress
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from gradwire import UsageError, storage

FIXTURES = Path(__file__).parent / "fixtures/mxnet"
MATRIX = torch.arange(6.0).reshape(2, 3)


def test_every_type_and_layout_is_read(place):
    storage.copy(FIXTURES / "arrays.params", f"{place}/arrays.params")
    holes = torch.tensor([[0.0, 0], [1, 2], [0, 0], [0, 3]])
    types = ("float16", "bfloat16", "float32", "float64", "uint8", "int8", "int32", "int64", "bool")
    expected = {name: MATRIX.to(getattr(torch, name)) for name in types}
    for layout, dimensions in (("row_sparse", 1), ("csr", 2)):
        expected[layout] = holes.to_sparse(dimensions)
        expected[f"empty {layout}"] = torch.zeros(4, 2).to_sparse(dimensions)
    assert_close(storage.load(f"{place}/arrays.params"), expected, rtol=0, atol=0)


def test_lists_and_numpys_shapes_are_read():
    assert_close(storage.load(FIXTURES / "list.params"), [MATRIX, MATRIX[1]])
    expected = {"scalar": torch.tensor(7.0), "no rows": torch.zeros(0, 3)}
    assert_close(storage.load(FIXTURES / "numpy.params"), expected)


def test_a_gluon_network_gives_the_same_outputs_in_torch():
    weights = storage.load(FIXTURES / "gluon.params")
    renamed = {
        name.replace("gamma", "weight").replace("beta", "bias"): each for name, each in weights.items()
    }
    network = nn.Sequential(nn.Embedding(5, 2), nn.Linear(2, 3), nn.BatchNorm1d(3)).eval()
    network.load_state_dict(renamed)
    results = storage.load(FIXTURES / "results.params")
    assert_close(network(results["ids"].long()), results["outputs"])

    exported = storage.load(FIXTURES / "exported-0000.params")
    assert_close(exported["arg:net_embedding0_weight"], weights["0.weight"])
    assert_close(exported["aux:net_batchnorm0_running_var"], weights["2.running_var"])


def test_a_short_or_garbled_file_gives_no_other_error_than_damage(tmp_path):
    content, path = (FIXTURES / "arrays.params").read_bytes(), tmp_path / "bad.params"
    for position in range(0, len(content), 3):
        path.write_bytes(content[:position])
        with pytest.raises(storage.DamagedError, match=r"bad\.params"):
            storage.load(path)
        path.write_bytes(content[:position] + b"\xf1" + content[position + 1 :])
        with suppress(storage.DamagedError):  # the format has no checksum
            storage.load(path)


def test_it_is_not_written(tmp_path):
    with pytest.raises(UsageError, match="only read"):
        storage.save(tmp_path / "new.params", {"matrix": MATRIX})
    assert not storage.list(tmp_path)
