"""Adding a version to a model's folder, so that a polling server sees all of it or none."""

from __future__ import annotations

import errno
import os
import re
from pathlib import Path

from gradwire import storage
from gradwire.export.config import FILE_NAME, Config
from gradwire.export.errors import ExportError
from gradwire.storage import local
from gradwire.storage.location import Location
from gradwire.storage.progress import ProgressBar

_VERSION = re.compile(r"[1-9][0-9]*")  # Triton ignores any other name, "01" too
_ATTEMPTS = 100


def check_config(folder: Location, config: Config) -> bool:
    """Whether the folder has a config. Raises if the model does not fit it."""
    try:
        existing = (folder / FILE_NAME).read_bytes()
    except storage.MissingKeyError:
        return False
    config.check_fit(existing, (folder / FILE_NAME).url)
    return True


def publish(folder: Location, config: Config, model: Path) -> int:
    """Add the file or folder `model` as the next version, after the config that it needs."""
    if model.is_dir() and not isinstance(folder, local.LocalPath):
        raise ExportError(
            "an ONNX model this large needs two files, which S3 cannot publish at one moment: "
            'use format="torchscript", or export to a local folder'
        )
    if not check_config(folder, config):
        try:
            (folder / FILE_NAME).write_bytes(config.text().encode(), exclusive=True)
        except storage.ExistsError:
            check_config(folder, config)
    return _rename_in(folder, model) if isinstance(folder, local.LocalPath) else _upload(folder, model)


def _next_version(names: list[str]) -> int:
    return max((int(name) for name in names if _VERSION.fullmatch(name)), default=0) + 1


def _rename_in(folder: Location, model: Path) -> int:
    staging = folder / local.unpublished_name()
    try:
        storage.copy(model, (staging / model.name).url)
        with local.translated("add a version to", folder.url):
            for _ in range(_ATTEMPTS):
                version = _next_version(os.listdir(folder.url))
                try:
                    os.rename(staging.url, (folder / str(version)).url)
                except OSError as error:
                    if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                        raise
                else:
                    local.sync_folder(folder.url)
                    return version
    finally:
        staging.delete_folder()
    raise _crowded(folder)


def _upload(folder: Location, model: Path) -> int:
    """A version is one object, and an object is invisible until it is complete."""
    source, size = local.LocalPath(str(model)), model.stat().st_size
    for _ in range(_ATTEMPTS):
        version = _next_version([entry.name.partition("/")[0] for entry in folder.walk()])
        try:
            with ProgressBar(model.name, size) as progress:
                source.copy_to(folder / str(version) / model.name, size, progress, exclusive=True)
        except storage.ExistsError:
            continue
        return version
    raise _crowded(folder)


def _crowded(folder: Location) -> ExportError:
    return ExportError(
        f"other writers took the next version of {folder} {_ATTEMPTS} times: export again later"
    )
