"""The safetensors files of a key-value store, which hold NumPy arrays."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from gradwire.storage import tensor_file
from gradwire.storage.errors import DamagedError
from gradwire.storage.urls import locate


class ShardFile(NamedTuple):
    url: str
    size: int
    checksum: str

    @property
    def digest(self) -> tensor_file.Digest:
        return tensor_file.Digest(self.size, self.checksum)


def write_shard(url: str, arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> ShardFile:
    """Publish arrays as one safetensors file. Contiguous arrays are not copied."""
    return ShardFile(url, *tensor_file.write(locate(url), arrays, metadata))


def verify_shard(file: ShardFile) -> None:
    """Raise `DamagedError` if the file is missing, short or altered."""
    tensor_file.verify(locate(file.url), file.digest)


def read_shard_metadata(file: ShardFile) -> dict[str, str]:
    """The metadata alone. Call `verify_shard` first."""
    return tensor_file.read_metadata(locate(file.url), file.digest)


def read_shard(file: ShardFile) -> Iterator[tuple[str, np.ndarray]]:
    """Yield fresh arrays one at a time, widest type first and otherwise in the order written."""
    for name, (dtype, shape, content) in tensor_file.read(locate(file.url), file.digest):
        yield name, content.view(dtype).reshape(shape)


def read_arrays(url: str) -> tuple[dict[str, str], dict[str, np.ndarray]]:
    """The metadata and arrays of a file that no manifest lists, and that therefore has no checksum."""
    import safetensors.numpy  # late, since servers need only the rest

    content = locate(url).read_bytes()
    try:
        arrays = safetensors.numpy.load(content)
    except safetensors.SafetensorError as error:
        raise DamagedError(f"{url} is damaged, or is no safetensors file: {error}") from None
    # The library gives metadata only for a local path, and has just checked this header.
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return header.get(tensor_file.METADATA_KEY) or {}, arrays
