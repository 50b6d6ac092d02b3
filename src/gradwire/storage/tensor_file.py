"""Checksummed safetensors files, as streams and without torch.

The safetensors library builds a whole file in memory or needs a local path. Checkpoints need neither
cost: bytes go between the tensors and the storage directly, and are checksummed on the way.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import xxhash

from gradwire.storage.errors import DamagedError, MissingKeyError
from gradwire.storage.location import Location
from gradwire.storage.memory import ALIGNMENT, allocate
from gradwire.storage.progress import Progress

METADATA_KEY = "__metadata__"
ITEM_BYTES = {
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2"), 1),
    **dict.fromkeys(("U16", "I16", "F16", "BF16"), 2),
    **dict.fromkeys(("U32", "I32", "F32"), 4),
    **dict.fromkeys(("U64", "I64", "F64", "C64"), 8),
}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


class Digest(NamedTuple):
    """What a manifest records about a file."""

    size: int
    checksum: str  # XXH3, 128 bits, in hexadecimal


class Source(NamedTuple):
    """A tensor to write. `content()` gives its bytes when their turn comes, so copies are made one by one."""

    dtype: str
    shape: tuple[int, ...]
    content: Callable[[], np.ndarray]


class Stored(NamedTuple):
    """A tensor that was read. `content` is bytes that belong to the caller."""

    dtype: str
    shape: tuple[int, ...]
    content: np.ndarray


def checksum(data: bytes | np.ndarray) -> str:
    return xxhash.xxh3_128_hexdigest(memoryview(data))  # type: ignore[arg-type]


def _byte_count(dtype: str, shape: tuple[int, ...]) -> int:
    return ITEM_BYTES[dtype] * math.prod(shape)


def write(
    location: Location,
    tensors: Mapping[str, Source],
    metadata: Mapping[str, str],
    progress: Progress | None = None,
) -> Digest:
    """Publish a file of tensors. Widest types go first, which keeps every tensor aligned."""
    ordered = sorted(tensors.items(), key=lambda item: -ITEM_BYTES[item[1].dtype])
    header: dict[str, object] = {METADATA_KEY: dict(metadata)}
    offset = 0
    for name, (dtype, shape, _) in ordered:
        stop = offset + _byte_count(dtype, shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": (offset, stop)}
        offset = stop
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % ALIGNMENT)

    hasher = xxhash.xxh3_128()
    with location.writer(progress=progress) as sink:

        def emit(data: memoryview) -> None:
            for start in range(0, len(data), location.chunk_bytes):
                chunk = data[start : start + location.chunk_bytes]
                hasher.update(chunk)
                sink.write(chunk)

        emit(memoryview(len(text).to_bytes(8, "little") + text))
        for _, source in ordered:
            emit(source.content().data)
        return Digest(sink.tell(), hasher.hexdigest())


class _CheckedStream:
    """A file read from its start, which must turn out to match its digest."""

    def __init__(self, location: Location, digest: Digest, progress: Progress | None) -> None:
        self._location = location
        self._digest = digest
        self._hasher = xxhash.xxh3_128()
        self.source = location.reader(progress)

    def damaged(self, reason: str) -> DamagedError:
        return DamagedError(f"{self._location} is damaged: {reason}")

    def check_size(self) -> None:
        size = self.source.seek(0, 2)
        if size != self._digest.size:
            raise self.damaged(f"it has {size} bytes, not {self._digest.size}")
        self.source.seek(0)

    def fill(self, buffer: np.ndarray) -> np.ndarray:
        view = buffer.data
        while view:
            count = self.source.readinto(view[: self._location.chunk_bytes])
            if not count:
                raise self.damaged("it ends early")
            self._hasher.update(view[:count])
            view = view[count:]
        return buffer

    def skip(self, count: int) -> None:
        scratch = allocate(min(count, self._location.chunk_bytes))
        while count:
            count -= len(self.fill(scratch[:count]))

    def check_sum(self) -> None:
        if self._hasher.hexdigest() != self._digest.checksum:
            raise self.damaged("its checksum differs from the manifest's")

    def header(self) -> tuple[dict[str, str], list[tuple[str, str, tuple[int, ...]]]]:
        """The metadata, and each tensor's name, type and shape in file order.

        The checksum is not known yet, so nothing here may be trusted with an allocation unchecked.
        """
        length = int.from_bytes(self.fill(allocate(8)).data, "little")
        if length > min(self._digest.size - 8, _MAX_HEADER_BYTES):
            raise self.damaged("its header's length is wrong")
        text = self.fill(allocate(length)).tobytes()
        try:
            header = json.loads(text)
            metadata = dict(header.pop(METADATA_KEY, {}))
            in_order = sorted(header.items(), key=lambda item: item[1]["data_offsets"])
            layout = [(name, entry["dtype"], tuple(entry["shape"])) for name, entry in in_order]
            valid = all(type(extent) is int and extent >= 0 for *_, shape in layout for extent in shape)
            if not valid or 8 + length + sum(_byte_count(*item[1:]) for item in layout) != self._digest.size:
                raise ValueError
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise self.damaged("its header is not valid") from None
        return metadata, layout


@contextmanager
def _checked(
    location: Location, digest: Digest, progress: Progress | None = None
) -> Iterator[_CheckedStream]:
    try:
        stream = _CheckedStream(location, digest, progress)
        with stream.source:
            stream.check_size()
            yield stream
    except MissingKeyError:
        raise DamagedError(f"{location} is missing") from None


def read(
    location: Location, digest: Digest, wanted: Container[str] | None = None, progress: Progress | None = None
) -> Iterator[tuple[str, Stored]]:
    """Yield the `wanted` tensors, or all. They are known to be intact only once the iteration has ended."""
    with _checked(location, digest, progress) as stream:
        for name, dtype, shape in stream.header()[1]:
            if wanted is None or name in wanted:
                yield name, Stored(dtype, shape, stream.fill(allocate(_byte_count(dtype, shape))))
            else:
                stream.skip(_byte_count(dtype, shape))
        stream.check_sum()


def read_metadata(location: Location, digest: Digest) -> dict[str, str]:
    """The header's metadata, without checking the file's checksum."""
    with _checked(location, digest) as stream:
        return stream.header()[0]


def read_whole(location: Location, digest: Digest) -> bytes:
    """The verified content of a small file of any format."""
    with _checked(location, digest) as stream:
        content = stream.fill(allocate(digest.size))
        stream.check_sum()
    return content.tobytes()


def verify(location: Location, digest: Digest) -> None:
    """Raise `DamagedError` unless the file, of any format, matches its digest."""
    with _checked(location, digest) as stream:
        stream.skip(digest.size)
        stream.check_sum()
