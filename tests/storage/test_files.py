"""One suite for both kinds of storage, then what is special about local files."""

import errno
import gc
import io
import os
import random
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import gradwire as gw
from gradwire import storage
from gradwire.storage import progress


def write(url, data):
    with storage.open(url, "wb") as file:
        file.write(data)


def read(url):
    with storage.open(url, "rb") as file:
        return file.read()


@pytest.mark.parametrize("name", ["plain", "a b/ü%20?x=1#y+z", "[bold]*"])
@pytest.mark.parametrize("data", [b"", b"\0\xff\n" * 100])
def test_round_trip(place, name, data):
    write(f"{place}/{name}", data)
    assert read(f"{place}/{name}") == data
    assert storage.list(place) == [f"{place}/{name}"]


def test_text_is_utf8_and_a_byte_order_mark_is_dropped(place):
    with storage.open(f"{place}/a.txt", "w") as file:
        print("größe", file=file)
    assert read(f"{place}/a.txt") == "größe\n".encode()
    write(f"{place}/b.txt", b"\xef\xbb\xbfone\r\ntwo")
    with storage.open(f"{place}/b.txt") as file:
        assert list(file) == ["one\n", "two"]


def test_seeks_and_reads_match_an_in_memory_file(place):
    rng = random.Random(0)
    data = rng.randbytes(3_000_000)
    write(f"{place}/data", data)
    reference = io.BytesIO(data)
    with storage.open(f"{place}/data", "rb") as file:
        for _ in range(60):
            if rng.random() < 0.4:
                target = rng.choice([(rng.randrange(len(data) + 9), 0), (-rng.randrange(9999), 2)])
                assert file.seek(*target) == reference.seek(*target)
            count = rng.choice([0, 1, 100, 70_000, 600_000, -1])
            assert file.read(count) == reference.read(count)
            assert file.tell() == reference.tell()


@pytest.mark.parametrize(("mode", "data"), [("wb", b"new"), ("w", "new")])
def test_a_failed_write_keeps_the_old_content(place, mode, data):
    write(f"{place}/file", b"old")
    with pytest.raises(KeyboardInterrupt), storage.open(f"{place}/file", mode) as file:
        file.write(data)
        file.flush()
        assert read(f"{place}/file") == b"old"
        assert storage.list(place) == [f"{place}/file"]
        raise KeyboardInterrupt
    assert read(f"{place}/file") == b"old"
    if not place.startswith("s3://"):
        assert os.listdir(place) == ["file"]


@pytest.mark.parametrize(("mode", "data"), [("wb", b"half"), ("w", "half")])
def test_a_file_that_is_never_closed_warns_and_is_not_published(place, mode, data):
    with pytest.warns(RuntimeWarning, match="never closed"):
        storage.open(f"{place}/file", mode).write(data)
        gc.collect(0)
    assert not storage.exists(f"{place}/file")


def test_one_of_several_exclusive_writers_wins(place):
    def create(index):
        try:
            with storage.open(f"{place}/once", "x") as file:
                file.write(str(index))
        except storage.ExistsError:
            return None
        return str(index).encode()

    with ThreadPoolExecutor(4) as threads:
        winners = [result for result in threads.map(create, range(4)) if result]
    assert winners == [read(f"{place}/once")]


def test_folders_are_whole_names_not_prefixes(place):
    for name in ("run/b", "run/a/deep", "run2/c"):
        write(f"{place}/{name}", name.encode())
    expected = [f"{place}/run/a/deep", f"{place}/run/b"]
    assert storage.list(f"{place}/run") == storage.list(f"{place}/run/") == expected
    assert storage.list(f"{place}/run/b") == [f"{place}/run/b"]
    assert storage.list(f"{place}/ru") == []
    assert [storage.exists(f"{place}/{name}") for name in ("run", "run/b", "ru", "run/b/c")] == [1, 1, 0, 0]

    with pytest.raises(gw.UsageError, match="recursive=True"):
        storage.delete(f"{place}/run")
    storage.delete(f"{place}/run/b")
    storage.delete(f"{place}/run/b")
    assert storage.list(f"{place}/run") == expected[:1]
    storage.delete(f"{place}/run", recursive=True)
    assert storage.list(place) == [f"{place}/run2/c"]


def test_copy_files_and_folders_in_both_directions(place, tmp_path):
    write(tmp_path / "source/a", b"A")
    write(tmp_path / "source/sub/b", b"B")
    storage.copy(tmp_path / "source", f"{place}/one")
    storage.copy(f"{place}/one", f"{place}/two")
    storage.copy(f"{place}/two/a", f"{place}/two/sub/")
    storage.copy(f"{place}/two", tmp_path / "back")
    copied = {os.path.relpath(url, tmp_path / "back"): read(url) for url in storage.list(tmp_path / "back")}
    assert copied == {"a": b"A", "sub/a": b"A", "sub/b": b"B"}


def test_a_missing_file_is_named(place):
    for call in (storage.open, storage.cached, lambda url: storage.copy(url, f"{place}/to")):
        with pytest.raises(storage.MissingKeyError, match="place/absent") as caught:
            call(f"{place}/absent")
        assert isinstance(caught.value, FileNotFoundError) and isinstance(caught.value, gw.Error)


@pytest.mark.parametrize(
    "url",
    ["", None, "s3://", "s3:/bucket/key", "s3://id:hunter2@bucket/key", "ftp://127.0.0.1/key?sig=hunter2"],
)
def test_a_bad_url_is_refused_without_being_repeated(url):
    with pytest.raises(gw.UsageError) as caught:
        storage.exists(url)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("mode", ["a", "r+", "wbt", ""])
def test_modes_that_objects_cannot_offer_are_refused(tmp_path, mode):
    with pytest.raises(gw.UsageError, match="mode"):
        storage.open(tmp_path / "file", mode)


def test_replacing_keeps_links_and_permissions_and_spares_devices(tmp_path):
    write(f"file://{tmp_path}/real", b"old")
    (tmp_path / "real").chmod(0o600)
    (tmp_path / "link").symlink_to("real")
    write(tmp_path / "link", b"new")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real").read_bytes() == b"new"
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o600
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(gw.UsageError, match="regular file"):
        write(tmp_path / "pipe", b"")


def test_listing_follows_links_but_not_in_circles(tmp_path):
    write(tmp_path / "elsewhere/file", b"")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/loop").symlink_to(tmp_path / "data")
    assert storage.list(tmp_path / "data") == [f"{tmp_path}/data/linked/file"]


def test_a_write_error_that_the_caller_swallows_still_publishes_nothing(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with (
        pytest.raises(storage.StorageError, match="not published"),
        storage.open(tmp_path / "f", "wb") as file,
    ):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            with pytest.raises(storage.StorageError) as caught:
                file.write(bytes(100_000))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    ("quiet_s", "terminal", "shown"), [(0, True, True), (999, True, False), (0, False, False)]
)
def test_only_a_long_transfer_on_a_terminal_shows_a_bar(tmp_path, monkeypatch, quiet_s, terminal, shown):
    write(tmp_path / "[big].bin", bytes(3_000_000))
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress, "QUIET_S", quiet_s)
    storage.copy(tmp_path / "[big].bin", tmp_path / "copy")
    assert ("[big].bin" in screen.getvalue() and "3.0/3.0 MB" in screen.getvalue()) == shown
    assert bool(screen.getvalue()) == shown


def test_local_files_need_neither_torch_nor_boto3(tmp_path):
    program = f"""
import sys
sys.modules.update(torch=None, boto3=None, botocore=None)
import gradwire as gw, gradwire.storage.shards
gw.storage.save({str(tmp_path / "a.npy")!r}, [1, 2])
print(gw.storage.load({str(tmp_path / "a.npy")!r}))
try:
    gw.storage.exists("s3://bucket/key")
except gw.UsageError as error:
    print(error)
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "[1 2]" in output and 'pip install ".[s3]"' in output
