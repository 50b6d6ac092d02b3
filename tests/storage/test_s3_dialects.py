"""MinIO, made to refuse what AWS, Google, Backblaze and R2 are documented to refuse."""

import io

import pytest
from botocore.awsrequest import AWSResponse
from urllib3 import HTTPResponse

from gradwire import storage
from gradwire.storage import s3_client, s3_streams
from gradwire.storage.s3 import S3Key
from gradwire.storage.urls import locate
from tests.storage.minio import unfinished_uploads
from tests.storage.test_files import read, write
from tests.storage.test_s3 import MB, THREE_PARTS, watch

pytestmark = pytest.mark.service


def refuse(client, operation, status, code, when):
    """Answer in the server's place whenever `when(request)`. Returns the refused requests."""
    refused = []

    def answer(request, **_):
        if when(request):
            refused.append(request)
            body = io.BytesIO(f"<Error><Code>{code}</Code></Error>".encode())
            return AWSResponse(request.url, status, {}, HTTPResponse(body, preload_content=False))

    client.meta.events.register(".".join(filter(None, ["before-send.s3", operation])), answer)
    return refused


def first(count):
    left = iter(range(count))
    return lambda _: next(left, None) is not None


def test_throttling_of_the_first_request_gets_the_long_patience(minio, bucket, monkeypatch):
    monkeypatch.setattr(s3_client, "FIRST_CONTACT_PATIENCE_S", 0)
    client = minio.client()
    refused = refuse(client, "PutObject", 503, "SlowDown", first(2))
    locate(f"{bucket}/file", client).write_bytes(b"data")
    assert len(refused) == 2 and read(f"{bucket}/file") == b"data"


def test_a_directory_bucket_is_listed_by_whole_folders(minio, bucket):
    for name in ("run/checkpoint-1/a", "run/checkpoint-2/a", "run/notes"):
        write(f"{bucket}/{name}", b"")
    client = minio.client()
    calls = watch(client, "ListObjectsV2")
    # boto would open a session with AWS for such a name.
    client.meta.events.register(
        "provide-client-params.s3.ListObjectsV2", lambda params, **_: params | {"Bucket": bucket[5:]}
    )
    entries = S3Key("fast--usw2-az1--x-s3", "run", client).walk("checkpoint-")
    assert sorted(entry.name for entry in entries) == ["checkpoint-1/a", "checkpoint-2/a"]
    assert [call["Prefix"] for call in calls] == ["run/"]


@pytest.mark.parametrize(("operation", "size"), [("PutObject", 9), ("CompleteMultipartUpload", 9 * MB)])
def test_an_exclusive_copy_is_made_again_after_a_conflict(minio, bucket, tmp_path, operation, size):
    (tmp_path / "model").write_bytes(THREE_PARTS[:size])
    client = minio.client()
    uploads = watch(client, "CreateMultipartUpload")
    refused = refuse(client, operation, 409, "ConditionalRequestConflict", first(1))
    locate(tmp_path / "model").copy_to(locate(f"{bucket}/model", client), size, None, exclusive=True)
    assert refused and read(f"{bucket}/model") == THREE_PARTS[:size]
    assert len(uploads) == (2 if size > s3_streams.PART_BYTES else 0)
    assert unfinished_uploads(minio, bucket, "model") == []


@pytest.mark.parametrize(("taken", "message"), [(False, "write it again"), (True, "it exists")])
def test_a_conflict_at_the_end_of_a_stream_says_what_to_do(minio, bucket, taken, message):
    client = minio.client()
    refuse(client, "CompleteMultipartUpload", 409, "ConditionalRequestConflict", first(1))
    if taken:
        write(f"{bucket}/big", b"first")
    with (
        pytest.raises(storage.StorageError, match=message),
        storage.open(f"{bucket}/big", "xb", client=client) as file,
    ):
        file.write(THREE_PARTS[: 9 * MB])
    assert storage.exists(f"{bucket}/big") == taken


def test_a_store_that_refuses_checksums_works(bucket, monkeypatch):
    monkeypatch.setenv("AWS_DEFAULT_OUTPUT", "json")  # any change gives this test a default client of its own
    refused = refuse(
        s3_client.client_for(None),
        None,
        400,
        "InvalidArgument",
        lambda request: any(
            "checksum" in name.lower() or "trailer" in name.lower() for name in request.headers
        ),
    )
    write(f"{bucket}/set/small", b"data")
    write(f"{bucket}/set/big", THREE_PARTS)
    assert read(f"{bucket}/set/small") == b"data" and read(f"{bucket}/set/big") == THREE_PARTS
    assert not refused
    storage.delete(f"{bucket}/set", recursive=True)
    assert len(refused) == 1 and not storage.exists(f"{bucket}/set")


@pytest.mark.parametrize(("on_r2", "sizes"), [(False, [8, 11]), (True, [6, 6, 6, 1])])
def test_parts_grow_except_on_r2(minio, bucket, monkeypatch, on_r2, sizes):
    monkeypatch.setattr(s3_streams, "_PARTS_PER_DOUBLING", 1)
    monkeypatch.setattr(s3_streams, "_R2_PART_BYTES", 6 * MB)
    if on_r2:  # only the name: requests still go to MinIO
        monkeypatch.setattr(S3Key, "endpoint", "https://account.r2.cloudflarestorage.com")
    client, sent = minio.client(), {}
    client.meta.events.register(
        "provide-client-params.s3.UploadPart",
        lambda params, **_: sent.update({params["PartNumber"]: len(params["Body"]) // MB}),
    )
    locate(f"{bucket}/big", client).write_bytes(THREE_PARTS)
    assert [sent[number] for number in sorted(sent)] == sizes and read(f"{bucket}/big") == THREE_PARTS
