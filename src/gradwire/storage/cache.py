"""A download cache that the processes of one host share."""

from __future__ import annotations

import fcntl
import hashlib
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gradwire.storage.errors import MissingKeyError
from gradwire.storage.files import copy_files
from gradwire.storage.local import LocalPath, translated
from gradwire.storage.location import Location
from gradwire.storage.progress import ProgressBar
from gradwire.storage.s3 import S3Key
from gradwire.storage.urls import Url, locate

_LAYOUT = "downloads-v1"


def cached(url: Url, *, cache_dir: Url = "~/.cache/gradwire", client: Any = None) -> Path:
    """The local path of a file or folder, downloaded unless this host has its current content.

    Of the processes that ask at once, one downloads and the others wait for it. A local path is returned
    as it is. Treat the result as read-only; it is removed when a newer revision of `url` is fetched.
    """
    location = locate(url, client)
    if isinstance(location, LocalPath):
        if not os.path.exists(location.url):
            raise MissingKeyError(f"cannot read {location}: there is no such file or folder")
        return Path(location.url)
    file = location.stat()
    entries = [file] if file else sorted(location.walk())
    if not entries:
        raise MissingKeyError(f"cannot read {location}: there is no such key, and no key below it")

    home = Path(cache_dir).expanduser() / _LAYOUT / _digest(address_of(location))
    current = home / _digest(entries)
    name = "download" if location.name in (".", "..") else location.name
    with translated(f"cache {location} in", str(home)), _locked(home):
        if not all((current / name / ("" if file else entry.name)).exists() for entry in entries):
            staging = home / "partial"
            shutil.rmtree(staging, ignore_errors=True)
            target = LocalPath(str(staging / name))
            if file:
                with ProgressBar(name, file.size) as progress:
                    location.copy_to(target, file.size, progress)
            else:
                copy_files(location, entries, target)
            for outdated in home.iterdir():
                if outdated.is_dir() and outdated != staging:
                    shutil.rmtree(outdated)
            staging.rename(current)
    return current / name


def address_of(location: Location) -> tuple[str, str]:
    """Tells a file from all others that this host can reach."""
    return location.endpoint if isinstance(location, S3Key) else "", location.absolute().url


def try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _digest(identity: object) -> str:
    return hashlib.sha256(ascii(identity).encode()).hexdigest()[:24]


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Wait for the holder, whose requests have deadlines and whose death frees the lock."""
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "a") as file:
        while not try_lock(file.fileno()):  # a feeder that never wakes would count as hung
            time.sleep(0.05)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough if a forked child holds the file
