"""Reading and writing one S3 object, in parallel parts and bounded memory."""

from __future__ import annotations

import errno
import io
import logging
import os
import secrets
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from gradwire.storage.errors import ConflictError, ExistsError, MissingKeyError, StorageError
from gradwire.storage.location import Writer, until_no_conflict
from gradwire.storage.progress import ProgressBar
from gradwire.storage.s3_client import FIRST_CONTACT_PATIENCE_S, RefusedError, is_on, request
from gradwire.storage.tasks import Tasks, parallel_map

if TYPE_CHECKING:
    from gradwire.storage.s3 import S3Key

PART_BYTES = 8 << 20
PARALLEL_REQUESTS = 8
_MIN_WINDOW_BYTES = 256 << 10
_MAX_WINDOW_BYTES = 4 * PART_BYTES
_MAX_PARTS = 10_000
_PARTS_PER_DOUBLING = 1000
_R2_PART_BYTES = 4 * PART_BYTES
_WRITE_ID = "gradwire-write"

logger = logging.getLogger("gradwire")


class S3Reader(io.RawIOBase):
    """Ranged reads of one revision of an object.

    Small reads are served from a window that grows while reading is sequential. Large ones go straight to
    the caller's buffer. No thread or socket is held between calls, so a reader may cross a fork.
    """

    def __init__(
        self, source: S3Key, progress: ProgressBar | None = None, first_bytes: int = _MIN_WINDOW_BYTES
    ) -> None:
        self.name = source.url
        self._source = source
        self._progress = progress
        self._position = self._window_start = 0
        self._window, self.size, self.revision = self._open(first_bytes)
        self._fetched_to = len(self._window)
        if progress and progress.total is None:
            progress.total = self.size

    def _open(self, count: int) -> tuple[memoryview, int, str]:
        # GET rather than HEAD, whose errors have no body to tell a missing key from a missing bucket.
        def get(client: Any) -> tuple[memoryview, int, str]:
            reply = client.get_object(Bucket=source.bucket, Key=source.key, Range=f"bytes=0-{count - 1}")
            with reply["Body"]:
                data = reply["Body"].read()
            size = int(reply["ContentRange"].rpartition("/")[2]) if "ContentRange" in reply else len(data)
            return memoryview(data), size, reply["ETag"]

        source = self._source
        if not source.key or source.key.endswith("/"):
            raise MissingKeyError(f"cannot read {self.name}: it is a folder")
        try:
            return request(source.client, f"read {self.name}", get)
        except RefusedError as error:
            if error.code != "InvalidRange":
                raise
            return memoryview(b""), 0, "empty"

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.size}[whence]
        if position < 0:
            raise StorageError(errno.EINVAL, f"cannot seek to {position} in {self.name}")
        self._position = position
        return position

    def readall(self) -> bytes:
        data = io.BytesIO()  # whose buffer becomes the result without a copy
        remaining = self.size - self._position
        if remaining > 0:
            data.seek(remaining - 1)
            data.write(b"\0")
            with data.getbuffer() as view:
                self.readinto(view)
        return data.getvalue()

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(self.size - self._position, 0)]
        filled = 0
        while filled < len(view):
            count = self._read_some(view[filled:])
            self._position += count
            filled += count
        return filled

    def _read_some(self, view: memoryview) -> int:
        offset = self._position - self._window_start
        if not 0 <= offset < len(self._window):
            size = 4 * len(self._window) if self._position == self._fetched_to else 0
            size = min(max(size, _MIN_WINDOW_BYTES), _MAX_WINDOW_BYTES, self.size - self._position)
            if len(view) >= size:
                self._fetch(view)
                return len(view)
            self._window = memoryview(b"")
            window = memoryview(bytearray(size))
            self._fetch(window)
            self._window, self._window_start, offset = window, self._position, 0
        count = min(len(view), len(self._window) - offset)
        view[:count] = self._window[offset : offset + count]
        return count

    def _fetch(self, view: memoryview) -> None:
        def fetch_part(offset: int) -> None:
            self._fetch_range(self._position + offset, view[offset : offset + PART_BYTES])

        parallel_map(fetch_part, range(0, len(view), PART_BYTES), PARALLEL_REQUESTS)
        self._fetched_to = self._position + len(view)

    def _fetch_range(self, start: int, view: memoryview) -> None:
        def get(client: Any) -> None:
            span = f"bytes={start}-{start + len(view) - 1}"
            reply = client.get_object(Bucket=source.bucket, Key=source.key, Range=span, IfMatch=self.revision)
            with reply["Body"]:
                if reply["ContentLength"] != len(view):
                    raise StorageError(f"cannot read {self.name}: the endpoint ignored the range {span}")
                filled = 0
                while data := reply["Body"].read(1 << 20):  # boto raises if the body ends early
                    view[filled : filled + len(data)] = data
                    filled += len(data)

        source = self._source
        try:
            request(source.client, f"read {self.name}", get)
        except RefusedError as error:
            if error.code != "PreconditionFailed":
                raise
            raise StorageError(f"{self.name} was replaced while it was being read: open it again") from None
        if self._progress:
            self._progress.advance(len(view))


class S3Writer(Writer):
    """One PUT for a small object, else a multipart upload, which is aborted unless it is completed."""

    def __init__(self, target: S3Key, exclusive: bool, progress: ProgressBar | None) -> None:
        super().__init__(target.url, progress)
        self._target = target
        self._condition = {"IfNoneMatch": "*"} if exclusive else {}
        # Lets a retry whose first attempt did succeed, unheard, recognise the object as its own.
        self._metadata = {_WRITE_ID: secrets.token_hex(8)}
        self._buffer = bytearray()
        self._upload: dict[str, str] = {}
        self._parts: list[dict[str, Any]] = []
        self._tasks = Tasks()
        self._equal_parts = is_on(target.endpoint, "r2.cloudflarestorage.com")

    @property
    def _part_bytes(self) -> int:
        if self._equal_parts:  # R2 refuses parts of several sizes, and only once all have been sent
            return _R2_PART_BYTES
        # The length is unknown, so parts grow: 10,000 of them hold 7.8 TiB.
        return PART_BYTES << (len(self._parts) // _PARTS_PER_DOUBLING)

    def _append(self, data: memoryview) -> None:
        while data:
            if len(self._buffer) == self._part_bytes:
                self._send_buffer()
            room = self._part_bytes - len(self._buffer)
            self._buffer += data[:room]
            data = data[room:]

    def _send_buffer(self) -> None:
        body, self._buffer = self._buffer, bytearray()
        limit = max(PARALLEL_REQUESTS * PART_BYTES // self._part_bytes, 2)
        self._start_part(limit, "upload_part", 0, Body=body)

    def copy_on_server(self, source: S3Key, size: int, revision: str) -> None:
        """Take the whole content from another object, without downloading it."""
        step = max(8 * PART_BYTES, -(-size // _MAX_PARTS))
        for start in range(0, size, step):
            stop = min(start + step, size)
            self._start_part(
                PARALLEL_REQUESTS,
                "upload_part_copy",
                stop - start,
                CopySource={"Bucket": source.bucket, "Key": source.key},
                CopySourceIfMatch=revision,
                CopySourceRange=f"bytes={start}-{stop - 1}",
            )

    def _start_part(self, limit: int, method: str, uncounted_bytes: int, **parameters: Any) -> None:
        target = self._target
        if len(self._parts) == _MAX_PARTS:
            raise StorageError(f"cannot write {self.name}: it needs more than {_MAX_PARTS} parts; split it")
        if not self._upload:
            reply = target.call("write", "create_multipart_upload", Key=target.key, Metadata=self._metadata)
            self._upload = {"Key": target.key, "UploadId": reply["UploadId"]}
        part: dict[str, Any] = {"PartNumber": len(self._parts) + 1}
        self._parts.append(part)
        parameters |= {"Bucket": target.bucket, **self._upload, **part}

        def send() -> None:
            reply = request(
                target.client,
                f"write {self.name}",
                lambda client: getattr(client, method)(**parameters),
                cancelled=self._tasks.cancelled,
            )
            part["ETag"] = reply.get("CopyPartResult", reply)["ETag"]
            # boto's request objects form cycles, which would hold the part until the next collection.
            with suppress(BufferError):
                parameters.get("Body", bytearray()).clear()
            if self._progress:
                self._progress.advance(uncounted_bytes)

        self._tasks.submit(limit, send)

    def _publish(self) -> None:
        parameters: dict[str, Any]
        if self._upload:
            if self._buffer:
                self._send_buffer()
            self._tasks.finish()
            method = "complete_multipart_upload"
            parameters = {**self._upload, "MultipartUpload": {"Parts": self._parts}}
        else:
            method = "put_object"
            parameters = {"Key": self._target.key, "Body": self._buffer, "Metadata": self._metadata}
        try:
            send = partial(self._target.call, "write", method, **parameters, **self._condition)
            # A conflict ends a multipart upload, whose parts are gone from memory too.
            if self._upload:
                send()
            else:
                until_no_conflict(send)
        except ConflictError:
            if self._target.stat() is None:
                raise
            if not self._is_published():
                raise ExistsError(f"cannot create {self.name}: it exists") from None
        except RefusedError as error:
            if error.code in ("PreconditionFailed", "NoSuchUpload") and self._is_published():
                return
            if error.code == "PreconditionFailed":
                raise ExistsError(f"cannot create {self.name}: it exists") from None
            raise

    def _is_published(self) -> bool:
        try:
            reply = self._target.call("look up", "head_object", Key=self._target.key)
        except RefusedError:
            return False
        return {name.lower(): value for name, value in reply["Metadata"].items()} == self._metadata

    def _clean_up(self) -> None:
        self._buffer = bytearray()
        self._tasks.cancel()  # a part that arrived after the abort would stay
        if not self._upload:
            return
        try:
            request(
                self._target.client,
                f"abort the upload of {self.name}",
                lambda client: client.abort_multipart_upload(Bucket=self._target.bucket, **self._upload),
                patience_s=FIRST_CONTACT_PATIENCE_S,
            )
        except StorageError as error:
            if getattr(error, "code", "") != "NoSuchUpload":
                logger.warning("%s. Its parts stay until the bucket's lifecycle rule removes them.", error)
