"""URLs that go through fsspec: a web server of our own, and a folder that stands in for a bucket."""

import importlib
import os

import numpy as np
import pytest
from fsspec.implementations.local import LocalFileSystem

import gradwire as gw
from gradwire import storage
from gradwire.storage import fsspec_path
from tests.support.web import web_server

REGISTRY = importlib.import_module("fsspec.registry")


@pytest.fixture
def web(tmp_path, monkeypatch):
    pytest.importorskip("aiohttp")
    monkeypatch.setattr(fsspec_path, "RETRY_PAUSES_S", (0, 0))
    (tmp_path / "data.bin").write_bytes(os.urandom(3 << 20))
    with web_server(tmp_path) as server:
        yield server


@pytest.fixture(params=["gs", "az"])
def stand_in(request, tmp_path, monkeypatch):
    class Bucket(LocalFileSystem):
        cachable = False

        def __init__(self):
            super().__init__(auto_mkdir=True)

        @classmethod
        def _strip_protocol(cls, path):
            return str(path).replace(f"{request.param}://", f"{tmp_path}/").rstrip("/")

    monkeypatch.setitem(REGISTRY._registry, request.param, Bucket)
    return f"{request.param}://bucket"


def test_a_web_file_is_read_copied_and_cached(web, tmp_path):
    url, content = f"{web.url}/data.bin?signature=x", (tmp_path / "data.bin").read_bytes()
    with storage.open(url, "rb") as file:
        file.seek(-10, os.SEEK_END)
        assert file.read() == content[-10:] and sum(web.sent) == 10
    storage.copy(url, f"{tmp_path}/copies/")
    assert (tmp_path / "copies/data.bin").read_bytes() == content
    assert storage.exists(url) and not storage.exists(f"{web.url}/absent")
    assert storage.cached(url, cache_dir=tmp_path / "cache").read_bytes() == content
    web.sent.clear()
    assert storage.cached(url, cache_dir=tmp_path / "cache").name == "data.bin" and not sum(web.sent)


def test_a_reader_never_mixes_revisions(web, tmp_path):
    with storage.open(f"{web.url}/data.bin", "rb") as file:
        file.read(10)
        (tmp_path / "data.bin").write_bytes(os.urandom(3 << 20))
        with pytest.raises(storage.StorageError, match="was replaced"):
            file.read()


@pytest.mark.parametrize(
    ("status", "kind"),
    [(403, storage.CredentialsError), (503, storage.UnreachableError), (404, storage.MissingKeyError)],
)
def test_a_failure_has_its_class_and_shows_no_secret(web, status, kind):
    web.failures += [status] * 20
    with pytest.raises(kind, match=r"data\.bin") as caught:
        storage.open(f"{web.url.replace('//', '//me:hunter2@')}/data.bin?signature=hunter2", "rb")
    assert "hunter2" not in str(caught.value) and caught.value.__context__ is None


def test_a_passing_failure_is_retried(web):
    web.failures += [503] * 3
    assert storage.exists(f"{web.url}/data.bin")


def test_a_server_that_ignores_ranges_gives_an_error_and_no_wrong_bytes(web):
    web.serves_ranges = False
    with (
        storage.open(f"{web.url}/data.bin", "rb") as file,
        pytest.raises(storage.StorageError, match="range"),
    ):
        file.seek(2 << 20)
        file.read(10)


def test_the_web_is_for_reading_only(web):
    with pytest.raises(gw.UsageError, match="reading only"):
        storage.open(f"{web.url}/new", "w")


def test_a_bucket_is_written_listed_and_deleted(stand_in):
    storage.save(f"{stand_in}/run/a/x.npy", np.arange(3))
    with pytest.raises(KeyError), storage.open(f"{stand_in}/run/b.txt", "w") as file:
        file.write("half")
        raise KeyError
    assert storage.list(f"{stand_in}/run") == [f"{stand_in}/run/a/x.npy"]
    assert storage.load(f"{stand_in}/run/a/x.npy").tolist() == [0, 1, 2]
    with pytest.raises(gw.UsageError, match="exclusively"):
        storage.open(f"{stand_in}/run/c", "x")
    storage.delete(f"{stand_in}/run", recursive=True)
    assert not storage.exists(f"{stand_in}/run")


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(REGISTRY.known_implementations, "gs", {"class": "no_such_module.FileSystem"})
    with pytest.raises(gw.UsageError, match="pip install gcsfs"):
        storage.exists("gs://bucket/key")
