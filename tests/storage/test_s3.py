"""What is special about S3, against a real MinIO."""

import logging
import multiprocessing
import os
import random
import threading
import traceback
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

import gradwire as gw
from gradwire import storage
from gradwire.storage import s3_client, s3_streams
from gradwire.storage.urls import locate
from tests.storage.minio import SECRET_KEY, free_port, unfinished_uploads
from tests.storage.test_files import read, write

pytestmark = pytest.mark.service

MB = 1 << 20
THREE_PARTS = random.Random(0).randbytes(MB + 1) * 19


def watch(client, operation):
    """The parameters of every such call that the client makes from now on."""
    calls = []
    client.meta.events.register(
        f"provide-client-params.s3.{operation}", lambda params, **_: calls.append(dict(params))
    )
    return calls


def in_forks(count, function):
    """The results of `function()` in forked children that run at the same time."""
    context = multiprocessing.get_context("fork")
    results, start = context.Queue(), context.Barrier(count)

    def child():
        start.wait(60)
        results.put(function())

    children = [context.Process(target=child, daemon=True) for _ in range(count)]
    for process in children:
        process.start()
    collected = [results.get(timeout=60) for _ in children]
    for process in children:
        process.join()
    return collected


def test_listing_and_deleting_over_a_thousand_keys(minio, bucket):
    names = [f"many/{index:04}" for index in range(1010)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda name: write(f"{bucket}/{name}", b""), names))
    minio.admin.put_object(Bucket=bucket[5:], Key="many/marker/", Body=b"")
    assert storage.list(f"{bucket}/many") == [f"{bucket}/{name}" for name in names]
    storage.delete(f"{bucket}/many", recursive=True)
    assert minio.admin.list_objects_v2(Bucket=bucket[5:])["KeyCount"] == 0


def test_parts_travel_in_parallel_and_copies_stay_on_the_server(minio, bucket):
    client = minio.client()
    together = threading.Barrier(3, timeout=60)

    def meet(**_):
        together.wait()

    client.meta.events.register("before-send.s3.UploadPart", meet)
    with storage.open(f"{bucket}/big", "wb", client=client) as file:
        file.write(THREE_PARTS)
    gets = watch(client, "GetObject")
    storage.copy(f"{bucket}/big", f"{bucket}/copy", client=client)
    assert {call["Range"] for call in gets} == {"bytes=0-0"}
    with storage.open(f"{bucket}/copy", "rb", client=client) as file:
        client.meta.events.register("before-send.s3.GetObject", meet)
        assert file.read() == THREE_PARTS


def test_a_small_read_fetches_only_a_range(minio, bucket):
    write(f"{bucket}/big", THREE_PARTS)
    client = minio.client()
    gets = watch(client, "GetObject")
    with storage.open(f"{bucket}/big", "rb", client=client) as file:
        file.seek(10 * MB)
        assert file.read(100) == THREE_PARTS[10 * MB :][:100]
    spans = [call["Range"].removeprefix("bytes=").split("-") for call in gets]
    assert sum(int(last) - int(first) + 1 for first, last in spans) <= MB // 2


def test_memory_does_not_grow_with_the_object(bucket, monkeypatch):
    monkeypatch.setattr(s3_streams, "PARALLEL_REQUESTS", 2)
    write(f"{bucket}/warm", b"")
    block = bytes(MB)
    tracemalloc.start()
    try:
        with storage.open(f"{bucket}/big", "wb") as file:
            for _ in range(160):
                file.write(block)
        with storage.open(f"{bucket}/big", "rb") as file:
            assert sum(chunk == block for chunk in iter(lambda: file.read(MB), b"")) == 160
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 64 * MB


def test_a_failed_upload_leaves_no_object_and_no_parts(minio, bucket):
    with pytest.raises(ZeroDivisionError), storage.open(f"{bucket}/big", "wb") as file:
        file.write(THREE_PARTS)
        assert len(unfinished_uploads(minio, bucket, "big")) == 1
        raise ZeroDivisionError
    assert not storage.exists(f"{bucket}/big")
    assert unfinished_uploads(minio, bucket, "big") == []


def test_a_refused_exclusive_upload_leaves_no_parts(minio, bucket):
    write(f"{bucket}/big", b"first")
    with pytest.raises(storage.ExistsError), storage.open(f"{bucket}/big", "xb") as file:
        file.write(THREE_PARTS)
    assert read(f"{bucket}/big") == b"first"
    assert unfinished_uploads(minio, bucket, "big") == []


def test_the_parts_of_a_killed_writer_can_be_discarded(minio, bucket):
    for key in ("dead/file", "alive/file"):
        minio.admin.create_multipart_upload(Bucket=bucket[5:], Key=key)
    locate(f"{bucket}/dead").discard_unpublished()
    assert [len(unfinished_uploads(minio, bucket, f"{name}/file")) for name in ("dead", "alive")] == [0, 1]


def test_transfers_survive_a_restart_of_the_server(minio, bucket):
    client = s3_client.client_for(None)
    part_stored, refused = threading.Event(), threading.Event()
    client.meta.events.register("after-call.s3.UploadPart", lambda **_: part_stored.set())
    client.meta.events.register("after-call-error.s3", lambda **_: refused.set())

    def outage(threads):
        minio.kill()
        refused.clear()
        return threads.submit(lambda: (refused.wait(60), minio.start())[0])

    with ThreadPoolExecutor(1) as threads:
        with storage.open(f"{bucket}/big", "wb") as file:
            file.write(THREE_PARTS[: 9 * MB])
            assert part_stored.wait(60)
            restart = outage(threads)
            file.write(THREE_PARTS[9 * MB :])
        assert restart.result()
        with storage.open(f"{bucket}/big", "rb") as file:
            start = file.read(MB)
            restart = outage(threads)
            assert start + file.read() == THREE_PARTS
        assert restart.result()
    assert unfinished_uploads(minio, bucket, "big") == []


@pytest.mark.parametrize(
    ("operation", "size"), [("PutObject", 10), ("CompleteMultipartUpload", len(THREE_PARTS))]
)
def test_a_lost_reply_does_not_fail_an_exclusive_write(minio, bucket, operation, size):
    client = minio.client()
    replies = []

    def lose_the_first(**_):
        replies.append(operation)
        if len(replies) == 1:
            raise ConnectionResetError

    client.meta.events.register(f"after-call.s3.{operation}", lose_the_first)
    with storage.open(f"{bucket}/once", "xb", client=client) as file:
        file.write(THREE_PARTS[:size])
    assert len(replies) == 2 and read(f"{bucket}/once") == THREE_PARTS[:size]


def test_a_reader_never_mixes_two_revisions(bucket):
    write(f"{bucket}/file", b"a" * MB)
    with storage.open(f"{bucket}/file", "rb") as file:
        write(f"{bucket}/file", b"b" * MB)
        with pytest.raises(storage.StorageError, match="replaced"):
            file.read()


@pytest.mark.parametrize("explicit", [False, True])
def test_forked_children_get_the_bytes_they_ask_for(minio, bucket, explicit):
    client = minio.client() if explicit else None
    for index in range(4):
        with storage.open(f"{bucket}/{index}", "wb", client=client) as file:
            file.write(bytes([index]) * 20_000)

    def count_correct_reads():
        rng = random.Random(os.getpid())
        correct = 0
        for index in rng.choices(range(4), k=25):
            with storage.open(f"{bucket}/{index}", "rb", client=client) as file:
                correct += file.read() == bytes([index]) * 20_000
        return correct

    assert in_forks(3, count_correct_reads) == [25] * 3
    assert count_correct_reads() == 25


def test_the_cache_downloads_once_for_all_processes(minio, bucket, tmp_path):
    write(f"{bucket}/data.bin", b"1" * MB)
    client = minio.client()
    gets = watch(client, "GetObject")

    def fetch():
        path = storage.cached(f"{bucket}/data.bin", cache_dir=tmp_path, client=client)
        return path, any(call["Range"] != "bytes=0-0" for call in gets)

    paths, downloaded = zip(*in_forks(3, fetch), strict=True)
    assert sorted(downloaded) == [False, False, True]
    assert len(set(paths)) == 1 and paths[0].name == "data.bin" and paths[0].read_bytes() == b"1" * MB

    write(f"{bucket}/data.bin", b"2")
    assert fetch()[0].read_bytes() == b"2" and not paths[0].exists()


def test_the_cache_holds_folders_and_replaces_deleted_files(bucket, tmp_path):
    write(f"{bucket}/set/train/x", b"x")
    write(f"{bucket}/set/y", b"y")
    folder = storage.cached(f"{bucket}/set", cache_dir=tmp_path)
    (folder / "y").unlink()
    assert storage.cached(f"{bucket}/set/", cache_dir=tmp_path) == folder
    assert [read(url) for url in storage.list(folder)] == [b"x", b"y"]


CALLS = [storage.exists, storage.list, storage.delete, read, lambda url: write(url, b"")]


@pytest.mark.parametrize("call", CALLS)
def test_a_missing_bucket_is_not_a_missing_key(bucket, call):
    with pytest.raises(storage.MissingBucketError, match="s3://absent/key") as caught:
        call("s3://absent/key")
    assert not isinstance(caught.value, FileNotFoundError)


@pytest.mark.parametrize(
    "change",
    [
        {"AWS_SECRET_ACCESS_KEY": "hunter2-wrong"},
        {"AWS_ACCESS_KEY_ID": "nobody"},
        {"AWS_SESSION_TOKEN": "hunter2-token"},
        {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""},
        {"AWS_SECRET_ACCESS_KEY": ""},
    ],
)
def test_bad_credentials_are_named_but_never_shown(bucket, monkeypatch, caplog, change):
    for name, value in change.items():
        monkeypatch.setenv(name, value)
    with caplog.at_level(logging.DEBUG), pytest.raises(storage.CredentialsError) as caught:
        storage.exists(f"{bucket}/key")
    shown = caplog.text + "".join(traceback.format_exception(caught.value))
    assert "botocore" in caplog.text and "AWS_ACCESS_KEY_ID" in str(caught.value)
    assert "hunter2" not in shown and SECRET_KEY not in shown


def test_an_unreachable_endpoint_is_named_without_its_password(bucket, monkeypatch, caplog):
    address = f"127.0.0.1:{free_port()}"
    password = "hunter2"
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://user:{password}@{address}")
    monkeypatch.setattr(s3_client, "FIRST_CONTACT_PATIENCE_S", 0.1)
    with caplog.at_level(logging.DEBUG), pytest.raises(storage.UnreachableError, match=address) as caught:
        storage.exists(f"{bucket}/key")
    assert password not in caplog.text + "".join(traceback.format_exception(caught.value))


def test_an_explicit_client_beats_the_environment(minio, bucket, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    storage.save(f"{bucket}/a.npy", [1], client=minio.admin)
    assert storage.list(bucket, client=minio.admin) == [f"{bucket}/a.npy"]


def test_names_that_cannot_be_keys_are_refused(bucket):
    for name in ("k" * 1025, "folder/"):
        with pytest.raises(gw.UsageError):
            write(f"{bucket}/{name}", b"")
