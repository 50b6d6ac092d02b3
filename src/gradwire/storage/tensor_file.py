"""Checksummed safetensors files, as streams and without torch. All that gradwire writes are written here.

The safetensors library builds a whole file in memory or needs a local path. Checkpoints need neither
cost: bytes go between the tensors and the storage directly, and are checksummed on the way.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import xxhash

from gradwire.errors import UsageError
from gradwire.storage.errors import DamagedError, MissingKeyError
from gradwire.storage.location import Location
from gradwire.storage.memory import ALIGNMENT, allocate
from gradwire.storage.progress import ProgressBar

METADATA_KEY = "__metadata__"
# By the name that NumPy and torch share: the format's own name, and the size in bytes.
_TYPES = {
    "bool": ("BOOL", 1),
    **{f"uint{bits}": (f"U{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"int{bits}": (f"I{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (f"F{bits}", bits // 8) for bits in (16, 32, 64)},
    "bfloat16": ("BF16", 2),
    "complex64": ("C64", 8),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e5m2": ("F8_E5M2", 1),
}
# Older releases of the library cannot read these, so a checkpoint holds them as plain bytes.
_RECENT_TYPES = {
    "float8_e4m3fnuz": ("F8_E4M3FNUZ", 1),
    "float8_e5m2fnuz": ("F8_E5M2FNUZ", 1),
    "float8_e8m0fnu": ("F8_E8M0", 1),
    "float4_e2m1fn_x2": ("F4", 1),
}
PORTABLE_TYPES = frozenset(_TYPES)
_NAME_BY_CODE = {code: name for name, (code, _) in _TYPES.items()}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


class Digest(NamedTuple):
    """What a manifest records about a file."""

    size: int
    checksum: str  # XXH3, 128 bits, in hexadecimal


class Stored(NamedTuple):
    """A tensor that was read. `content` is bytes that belong to the caller."""

    dtype: str  # as `type_name` gives it
    shape: tuple[int, ...]
    content: np.ndarray


def checksum(data: bytes | np.ndarray) -> str:
    return xxhash.xxh3_128_hexdigest(memoryview(data))  # type: ignore[arg-type]


def type_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _byte_count(dtype: str, shape: tuple[int, ...]) -> int:
    return _TYPES[dtype][1] * math.prod(shape)


def _format_type(name: str, dtype: object) -> tuple[str, int]:
    if found := _TYPES.get(type_name(dtype)) or _RECENT_TYPES.get(type_name(dtype)):
        return found
    raise UsageError(f"safetensors cannot hold {name!r}, which is of {dtype}; try a .pt file")


def array_bytes(array: np.ndarray) -> np.ndarray:
    """The elements in row-major order, as uint8. No copy is made of a contiguous array."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def write(
    location: Location,
    tensors: Mapping[str, Any],
    metadata: Mapping[str, str],
    progress: ProgressBar | None = None,
    bytes_of: Callable[[Any], np.ndarray] = array_bytes,
) -> Digest:
    """Publish a file of arrays or tensors. `bytes_of` is called on each in turn, so copies never add up."""
    types = {name: _format_type(name, tensor.dtype) for name, tensor in tensors.items()}
    ordered = sorted(tensors, key=lambda name: -types[name][1])  # widest first keeps every tensor aligned
    header: dict[str, object] = {METADATA_KEY: dict(metadata)}
    offset = 0
    for name in ordered:
        code, shape, stop = types[name][0], list(tensors[name].shape), offset + tensors[name].nbytes
        if code == "F4":  # torch counts pairs
            shape[-1] *= 2
        header[name] = {"dtype": code, "shape": shape, "data_offsets": (offset, stop)}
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
        for name in ordered:
            emit(bytes_of(tensors[name]).data)
        return Digest(sink.tell(), hasher.hexdigest())


class _CheckedStream:
    """A file read from its start, which must turn out to match its digest."""

    def __init__(self, location: Location, digest: Digest, progress: ProgressBar | None) -> None:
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
            layout = [
                (name, _NAME_BY_CODE[entry["dtype"]], tuple(entry["shape"])) for name, entry in in_order
            ]
            valid = all(type(extent) is int and extent >= 0 for *_, shape in layout for extent in shape)
            if not valid or 8 + length + sum(_byte_count(*item[1:]) for item in layout) != self._digest.size:
                raise ValueError
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise self.damaged("its header is not valid") from None
        return metadata, layout


@contextmanager
def _checked(
    location: Location, digest: Digest, progress: ProgressBar | None = None
) -> Iterator[_CheckedStream]:
    try:
        stream = _CheckedStream(location, digest, progress)
        with stream.source:
            stream.check_size()
            yield stream
    except MissingKeyError:
        raise DamagedError(f"{location} is missing") from None


def read(
    location: Location,
    digest: Digest,
    wanted: Container[str] | None = None,
    progress: ProgressBar | None = None,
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
