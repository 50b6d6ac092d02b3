"""Objects in an S3 bucket. A folder is the keys that start with its name and a slash."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from gradwire.errors import UsageError
from gradwire.storage import s3_client, s3_streams
from gradwire.storage.errors import MissingKeyError, StorageError
from gradwire.storage.location import Entry, Location, Writer
from gradwire.storage.progress import ProgressBar
from gradwire.storage.tasks import parallel_map

_KEYS_PER_DELETE = 1000
_MAX_KEY_BYTES = 1024
_DIRECTORY_BUCKETS = ("--x-s3", "--xa-s3")  # how their names end, and those of their access points


class S3Key(Location):
    chunk_bytes = s3_streams.PART_BYTES * s3_streams.PARALLEL_REQUESTS

    def __init__(self, bucket: str, key: str, client: Any) -> None:
        if len(key.encode()) > _MAX_KEY_BYTES:
            raise UsageError(f"the key {key[:40]}... is longer than S3's limit of {_MAX_KEY_BYTES} bytes")
        self.bucket = bucket
        self.key = key
        self.client = client  # None stands for this process's default client
        self.url = f"s3://{bucket}/{key}"
        self._folder = key if not key or key.endswith("/") else f"{key}/"

    def __truediv__(self, name: str) -> S3Key:
        return S3Key(self.bucket, self._folder + name, self.client)

    def absolute(self) -> S3Key:
        return S3Key(self.bucket, self._folder.removesuffix("/"), self.client)

    @property
    def endpoint(self) -> str:
        return s3_client.client_for(self.client).meta.endpoint_url

    def call(self, verb: str, method: str, **parameters: Any) -> dict[str, Any]:
        """One request about this bucket, with retries. `verb` completes "cannot ... URL" in an error."""
        return s3_client.request(
            self.client,
            f"{verb} {self.url}",
            lambda client: getattr(client, method)(Bucket=self.bucket, **parameters),
        )

    def stat(self) -> Entry | None:
        try:
            with s3_streams.S3Reader(self, first_bytes=1) as reader:
                return Entry(self.name, reader.size, reader.revision)
        except MissingKeyError:
            return None

    def walk(self, prefix: str = "") -> Iterator[Entry]:
        for item in self._objects(prefix):
            if not item["Key"].endswith("/"):  # consoles mark folders with such keys
                yield Entry(item["Key"][len(self._folder) :], item["Size"], item["ETag"])

    def _objects(self, prefix: str = "") -> Iterator[Any]:
        wanted = self._folder + prefix
        # A directory bucket lists only whole folders.
        listed = self._folder if self.bucket.endswith(_DIRECTORY_BUCKETS) else wanted
        items = self._pages("list_objects_v2", "Contents", ["ContinuationToken"], {"Prefix": listed})
        return (item for item in items if item["Key"].startswith(wanted))

    def _pages(
        self, method: str, field: str, cursors: list[str], parameters: dict[str, str]
    ) -> Iterator[Any]:
        while True:
            page = self.call("list", method, **parameters)
            yield from page.get(field, ())
            if not page.get("IsTruncated"):
                return
            # A directory bucket has no UploadIdMarker.
            onward = {cursor: page[f"Next{cursor}"] for cursor in cursors if page.get(f"Next{cursor}")}
            if not onward:
                raise StorageError(
                    f"cannot list {self.url}: {self.endpoint} sent a part, and no way to the rest"
                )
            parameters = parameters | onward

    def reader(self, progress: ProgressBar | None = None) -> io.RawIOBase:
        return s3_streams.S3Reader(self, progress)

    def writer(self, *, exclusive: bool = False, progress: ProgressBar | None = None) -> s3_streams.S3Writer:
        if self.key == self._folder:
            raise UsageError(f"cannot write {self.url}: it is a folder; name a file in it")
        return s3_streams.S3Writer(self, exclusive, progress)

    def _send_to(self, sink: Writer, size: int) -> None:
        if not isinstance(sink, s3_streams.S3Writer) or size <= s3_streams.PART_BYTES:
            return super()._send_to(sink, size)
        with s3_streams.S3Reader(self, first_bytes=1) as source:
            sink.copy_on_server(self, source.size, source.revision)

    def delete(self) -> None:
        self._delete_one({"Key": self.key})

    def delete_files(self, names: Iterable[str]) -> None:
        self._delete_keys(self._folder + name for name in names)

    def delete_folder(self) -> None:
        self._delete_keys(item["Key"] for item in self._objects())

    def _delete_keys(self, keys: Iterator[str]) -> None:
        while batch := [{"Key": key} for key in islice(keys, _KEYS_PER_DELETE)]:
            try:
                reply = self.call("delete", "delete_objects", Delete={"Objects": batch, "Quiet": True})
            except s3_client.RefusedError:
                # boto always gives this request a CRC, which some stores refuse. Others lack the request.
                parallel_map(self._delete_one, batch, s3_streams.PARALLEL_REQUESTS)
                continue
            for failure in reply.get("Errors", ()):
                raise StorageError(f"cannot delete s3://{self.bucket}/{failure['Key']}: {failure['Code']}")

    def _delete_one(self, item: dict[str, str]) -> None:
        with suppress(MissingKeyError):  # Google's answer, where AWS deletes nothing
            self.call("delete", "delete_object", **item)

    def discard_unpublished(self) -> None:
        uploads = partial(self._pages, "list_multipart_uploads", "Uploads", ["KeyMarker", "UploadIdMarker"])
        with suppress(StorageError):
            # MinIO finds nothing under a prefix, but does list the whole bucket.
            for upload in list(uploads({"Prefix": self._folder})) or uploads({}):
                if upload["Key"].startswith(self._folder):
                    self.call(
                        "clean", "abort_multipart_upload", Key=upload["Key"], UploadId=upload["UploadId"]
                    )
