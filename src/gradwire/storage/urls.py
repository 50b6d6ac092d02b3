"""From what a user writes to a `Location`."""

from __future__ import annotations

import os
import re
from typing import Any
from urllib.parse import unquote

from gradwire.errors import UsageError
from gradwire.storage.fsspec_path import PACKAGE_BY_SCHEME, FsspecPath
from gradwire.storage.local import LocalPath
from gradwire.storage.location import Location
from gradwire.storage.s3 import S3Key

Url = str | os.PathLike[str]

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://(.*)", re.DOTALL)


def locate(url: Url, client: Any = None) -> Location:
    """Parse a path or a URL. The key of an `s3://bucket/key` is literal: `%`, `?` and `#` too."""
    if not isinstance(url, str | os.PathLike) or not isinstance(text := os.fspath(url), str) or not text:
        raise UsageError(f"expected a path or a URL, not {url!r}")
    if "\0" in text:
        raise UsageError("a path or URL cannot hold a NUL character")
    # The errors below do not repeat the URL, which may hold a password or a signature.
    match = _SCHEME.fullmatch(text)
    if match is None:
        if text.lstrip().lower().startswith("s3:/"):
            raise UsageError(
                "an S3 URL starts with exactly s3://; pathlib drops a slash, so pass it as a str"
            )
        if (start := text.partition(":/")[0]) != text and start in PACKAGE_BY_SCHEME:
            raise UsageError(f"this URL must start with {start}://; pathlib drops a slash, so pass a str")
        return LocalPath(os.path.expanduser(text))
    scheme, rest = match[1].lower(), match[2]
    if scheme == "file" and rest.startswith("/"):
        return LocalPath(unquote(rest))
    if scheme in PACKAGE_BY_SCHEME and rest:
        return FsspecPath(text, scheme)
    if scheme != "s3":
        raise UsageError(
            f"cannot use this {scheme}:// URL: give a path, file:///path, s3://bucket/key, "
            "or a gs://, az://, hf:// or https:// URL"
        )
    bucket, _, key = rest.partition("/")
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,255}", bucket):
        raise UsageError(
            "an S3 URL is s3://bucket/key, with no host or password in it: "
            "the endpoint comes from AWS_ENDPOINT_URL, and credentials from the standard AWS settings"
        )
    return S3Key(bucket, key, client)
