"""Exactly the bytes that are asked for, of one revision of a file.

A `Location`'s own reader reads ahead, which is waste when several processes divide a file among them.
"""

from __future__ import annotations

import os
from typing import Any

from gradwire.storage import s3_client
from gradwire.storage.errors import StorageError
from gradwire.storage.fsspec_path import FsspecPath
from gradwire.storage.local import file_entry, translated
from gradwire.storage.location import Entry, Location
from gradwire.storage.s3 import S3Key


def read_range(location: Location, entry: Entry, start: int, stop: int) -> bytes:
    """Bytes `start:stop`, which lie within the file. Raises if it is no longer the one that `entry` lists."""
    if start == stop:
        return b""
    if isinstance(location, FsspecPath):
        return location.read_range(entry, start, stop)
    if isinstance(location, S3Key):
        return _from_s3(location, entry, start, stop)
    with translated("read", location.url), open(location.url, "rb") as file:
        file.seek(start)
        data = file.read(stop - start)
        check_unchanged(file.fileno(), location, entry)
    return data


def check_unchanged(descriptor: int, location: Location, entry: Entry) -> None:
    """For a local file, after a read."""
    if file_entry(entry.name, os.fstat(descriptor)) != entry:
        raise _changed(location)


def _from_s3(source: S3Key, entry: Entry, start: int, stop: int) -> bytes:
    def get(client: Any) -> bytes:
        span = f"bytes={start}-{stop - 1}"
        reply = client.get_object(Bucket=source.bucket, Key=source.key, Range=span, IfMatch=entry.revision)
        with reply["Body"]:
            if reply["ContentLength"] != stop - start:
                raise StorageError(f"cannot read {source}: the endpoint ignored the range {span}")
            return reply["Body"].read()

    try:
        return s3_client.request(source.client, f"read {source}", get)
    except s3_client.RefusedError as error:
        if error.code != "PreconditionFailed":
            raise
        raise _changed(source) from None


def _changed(location: Location) -> StorageError:
    return StorageError(f"{location} has changed since it was opened; leave files as they are during a job")
