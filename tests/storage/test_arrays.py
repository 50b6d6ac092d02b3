import pickle

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import gradwire as gw
from gradwire import storage
from gradwire.storage import shards, tensor_file
from tests.storage.test_files import read, write


class TouchesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_arrays_and_tensors_round_trip(place):
    array = np.asfortranarray(np.arange(6.0).reshape(2, 3))
    storage.save(f"{place}/a.npy", torch.tensor(array, requires_grad=True))
    np.testing.assert_array_equal(storage.load(f"{place}/a.npy"), array, strict=True)

    arrays = {"file": array, "names": np.array(["a", "bc"]), "empty": np.zeros((0, 2))}
    storage.save(f"{place}/a.npz", arrays)
    np.testing.assert_equal(storage.load(f"{place}/a.npz"), arrays)

    weight = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3)
    tensors = {"weight": weight, "tied": weight, "transposed": weight.T}
    storage.save(f"{place}/a.safetensors", tensors | {"array": array})
    torch.testing.assert_close(
        storage.load(f"{place}/a.safetensors"), tensors | {"array": torch.tensor(array)}
    )

    storage.save(f"{place}/a.pt", tensors)
    torch.testing.assert_close(storage.load(f"{place}/a.pt", allow_pickle=True), tensors)


def test_every_type_is_written_as_the_safetensors_library_writes_it(tmp_path):
    content = torch.arange(32, dtype=torch.uint8).remainder(2).reshape(2, 16)
    for name in [*tensor_file.PORTABLE_TYPES, *tensor_file._RECENT_TYPES]:
        named = {"x": content.view(getattr(torch, name))}
        storage.save(tmp_path / "a.safetensors", named)
        ours = safetensors.deserialize((tmp_path / "a.safetensors").read_bytes())
        assert ours == safetensors.deserialize(safetensors.torch.save(named)), name


@pytest.mark.parametrize("name", ["a.pkl", "a.pt", "objects.npy", "objects.npz", "disguised.npy"])
def test_a_pickle_runs_only_after_the_opt_in(tmp_path, name):
    payload, path = TouchesAFile(tmp_path / "ran"), tmp_path / name
    if name.startswith("objects"):
        (np.save if name.endswith("npy") else np.savez)(path, np.array([payload]))
    elif name.startswith("disguised"):
        path.write_bytes(pickle.dumps(payload))
    else:
        storage.save(path, payload)
    with pytest.raises(gw.UsageError, match="allow_pickle=True"):
        storage.load(path)
    assert not payload.path.exists()
    storage.load(path, allow_pickle=True)
    assert payload.path.exists()


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.safetensors", "a.pt"])
def test_a_truncated_file_is_named(place, name):
    url = f"{place}/{name}"
    storage.save(url, np.ones(3000) if name == "a.npy" else {"x": torch.ones(3000)})
    write(url, read(url)[:-3000])
    with pytest.raises(storage.DamagedError, match=name):
        storage.load(url, allow_pickle=name == "a.pt")


def test_a_garbled_header_or_compressed_stream_is_named(tmp_path):
    plain, compressed = tmp_path / "a.npy", tmp_path / "a.npz"
    np.save(plain, np.arange(3000))
    plain.write_bytes(plain.read_bytes().replace(b"}", b"(", 1))
    np.savez_compressed(compressed, x=np.arange(3000))
    content = bytearray(compressed.read_bytes())
    content[30 + content[26] + content[28]] = 0xFF  # follows the member's name and extra field
    compressed.write_bytes(content)
    for path in (plain, compressed):
        with pytest.raises(storage.DamagedError, match=path.name):
            storage.load(path)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("a.csv", [1]),
        ("a.npy", {"x": 1}),
        ("a.npz", np.ones(1)),
        ("a.npy", torch.ones(1).bfloat16()),
        ("a.safetensors", {"x": np.array(["text"])}),
        ("a.safetensors", {"x": torch.ones(1, dtype=torch.complex128)}),
        ("a.safetensors", {"x": torch.eye(2).to_sparse()}),
        ("a.safetensors", {"__metadata__": torch.ones(1)}),
    ],
)
def test_a_value_that_does_not_fit_the_format_writes_nothing(tmp_path, name, value):
    with pytest.raises(gw.UsageError):
        storage.save(tmp_path / name, value)
    assert list(tmp_path.iterdir()) == []


SHARD = {
    "odd": np.arange(3, dtype=np.uint8),
    "empty": np.zeros((0, 4), np.float32),
    "strided": np.arange(12.0).reshape(3, 4)[:, ::2],
    "scalar": np.array(7),
}


def test_shard_files_are_ordinary_safetensors(place):
    file = shards.write_shard(f"{place}/s.safetensors", SHARD, {"version": "1"})
    shards.verify_shard(file)
    assert shards.read_shard_metadata(file) == {"version": "1"}
    with storage.open(file.url, "rb") as source:
        by_the_library = safetensors.numpy.load(source.read())
    metadata, unchecked = shards.read_arrays(file.url)
    assert metadata == {"version": "1"}
    for loaded in (by_the_library, unchecked, dict(shards.read_shard(file))):
        assert loaded.keys() == SHARD.keys()
        for name, array in SHARD.items():
            np.testing.assert_array_equal(loaded[name], array, strict=True)


def test_a_change_to_any_byte_of_a_shard_is_noticed(tmp_path):
    path = tmp_path / "s.safetensors"
    file = shards.write_shard(str(path), SHARD, {})
    good = path.read_bytes()
    flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in range(len(good))]
    for damaged in [*flipped, good[:-1], good + b"\0", b""]:
        path.write_bytes(damaged)
        with pytest.raises(storage.DamagedError, match=path.name):
            dict(shards.read_shard(file))
        with pytest.raises(storage.DamagedError, match=path.name):
            shards.verify_shard(file)
