"""The safetensors files of a key-value store, which hold NumPy arrays."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import safetensors.numpy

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


class StoreCheckpoint(Protocol):
    """The `_shards` methods are called on rank 0, while all workers wait; the others on every worker."""

    def settle(self) -> None:
        """Return once everything that this worker pushed is applied. Precedes a save and a load."""

    def commit(self, number: int) -> None:
        """Settle, and have the shards mark a commit. A barrier must follow. Shards keep the last two."""

    def suspend(self) -> Any:
        """Leave the generation, and drop the step under way. Returns plain facts, or None in a newcomer."""

    def resume(self, facts: Any, number: int | None) -> bool:
        """Reconnect with a survivor's facts, and take the shards back to a commit. A barrier must follow.

        False, on all workers alike, means that a shard lacks it. The store is then unusable until a load.
        """

    def worker_state(self) -> Any:
        """What only this worker holds, as a nest of plain values, tensors and arrays. Needs no copies."""

    def load_worker_state(self, state: Any, *, resized: bool) -> None:
        """Follows `load_shards`. `resized` means another number of workers; new ranks get rank 0's state."""

    def save_shards(self, prefix: str, *, background: bool) -> Callable[[], list[ShardFile]]:
        """Have shard i write `{prefix}.shard-{i}.safetensors`, from a copy if `background`.

        The result is called once, perhaps from another thread while training goes on. It waits until every
        shard has finished or failed.
        """

    def check_shards(self, files: list[ShardFile]) -> None:
        """Change nothing. Raise `DamagedError` for a damaged file, `UsageError` if the keys do not fit."""

    def load_shards(self, files: list[ShardFile]) -> None:
        """Replace the store's contents with those of any number of saved shards."""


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
    content = locate(url).read_bytes()
    try:
        arrays = safetensors.numpy.load(content)
    except safetensors.SafetensorError as error:
        raise DamagedError(f"{url} is damaged, or is no safetensors file: {error}") from None
    # The library gives metadata only for a local path, and has just checked this header.
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return header.get(tensor_file.METADATA_KEY) or {}, arrays
