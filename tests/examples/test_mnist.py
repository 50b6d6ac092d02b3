import gzip
import http.server
import json
import struct
import sys
import threading
from functools import partial

import pytest
import torch

import gradwire as gw
from examples import mnist
from tests.support.jobs import gradwire_run, run_command
from tests.support.requirements import ROOT, require_data


def idx(tensor):
    return (
        struct.pack(f">{1 + tensor.dim()}I", 0x800 + tensor.dim(), *tensor.shape) + tensor.numpy().tobytes()
    )


@pytest.fixture
def files():
    images, labels = torch.randint(256, (5, 28, 28), dtype=torch.uint8), torch.arange(5, dtype=torch.uint8)
    return {
        name: idx(tensor)
        for names in mnist.FILES.values()
        for name, tensor in zip(names, (images, labels), strict=True)
    }


@pytest.mark.slow
def test_two_workers_learn_real_digits():
    # 2,049 images give one worker a batch more than the other.
    arguments = ["--data", require_data("mnist"), "--epochs", 1, "--limit", 2049]
    outcome = gradwire_run("-n", 2, ROOT / "examples/mnist.py", *arguments).succeeded()
    assert json.loads(outcome.lines(0)[-1])["accuracy"] > 0.8


def test_the_demo():
    outcome = gradwire_run("-n", 2, ROOT / "examples/digits.py").succeeded()
    assert json.loads(outcome.lines(0)[-1])["accuracy"] > 0.95


@pytest.mark.slow
def test_download_and_training_alone(tmp_path, files):
    for name, data in files.items():
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress(data))
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        options = [
            "--download",
            "--mirror",
            f"http://127.0.0.1:{server.server_port}",
            "--data",
            tmp_path / "new",
        ]
        outcome = run_command([sys.executable, ROOT / "examples/mnist.py", *options], env={"no_proxy": "*"})
        server.shutdown()
    assert json.loads(outcome.succeeded().stdout.splitlines()[-1])["workers"] == 1


def test_plain_files_load_and_damaged_ones_are_named(tmp_path, files):
    with pytest.raises(gw.UsageError, match="--download"):
        mnist.load_mnist(tmp_path, "test")
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    assert mnist.load_mnist(tmp_path, "test")[:][1].tolist() == [0, 1, 2, 3, 4]
    name = "t10k-images-idx3-ubyte"
    for damaged in (files[name][:-1], gzip.compress(files[name])[:-20], b"<html>", b""):
        (tmp_path / name).write_bytes(damaged)
        with pytest.raises(gw.UsageError, match=name):
            mnist.load_mnist(tmp_path, "test")
