"""The frame format: a prefix, the payloads' sizes, a msgpack header, then the raw payloads.

    u32 header bytes | u32 payload count | u32 descriptor count | u64 size, per payload | header | payloads

Every length is checked against the receiver's `Limits` before anything is allocated for it.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgpack

from gradwire.errors import ProtocolError

# Anything C-contiguous with the buffer protocol: bytes, a memoryview, a NumPy array.
Buffer = Any

PREFIX = struct.Struct("<III")
MAX_DESCRIPTORS = 16


@dataclass(frozen=True)
class Limits:
    """The largest frame that a receiver takes."""

    header_bytes: int = 16 << 20
    payload_count: int = 1 << 16
    payload_bytes: int = 1 << 30  # of all payloads together


class Head(NamedTuple):
    """A frame up to its payloads. The receiver owns the descriptors, and closes them."""

    header: Any
    sizes: tuple[int, ...]
    descriptors: list[int]


class Frame(NamedTuple):
    """A whole frame. The receiver owns the writable payloads and the descriptors."""

    header: Any
    payloads: list[memoryview]
    descriptors: list[int]


def byte_view(buffer: Buffer) -> memoryview:
    view = memoryview(buffer)
    # memoryview refuses to cast a shape that holds a zero.
    return view.cast("B") if view.nbytes else memoryview(bytearray())


def encode_head(header: Any, sizes: Sequence[int] = (), descriptor_count: int = 0) -> bytes:
    packed: bytes = msgpack.packb(header)
    return struct.pack(f"<III{len(sizes)}Q", len(packed), len(sizes), descriptor_count, *sizes) + packed


def head_length(data: Buffer, limits: Limits) -> int:
    """The length of the head that starts `data`, which holds at least a prefix."""
    header_bytes, payload_count, descriptor_count = PREFIX.unpack_from(data)
    if header_bytes > limits.header_bytes:
        raise ProtocolError(f"a header of {header_bytes} bytes is over the limit of {limits.header_bytes}")
    if payload_count > limits.payload_count:
        raise ProtocolError(f"{payload_count} payloads are over the limit of {limits.payload_count}")
    if descriptor_count > MAX_DESCRIPTORS:
        raise ProtocolError(f"{descriptor_count} descriptors are over the limit of {MAX_DESCRIPTORS}")
    return int(PREFIX.size + 8 * payload_count + header_bytes)


def decode_head(data: Buffer, limits: Limits) -> tuple[Any, tuple[int, ...], int]:
    """The header, payload sizes and descriptor count of `data`, which is exactly one head."""
    _, payload_count, descriptor_count = PREFIX.unpack_from(data)
    sizes = struct.unpack_from(f"<{payload_count}Q", data, PREFIX.size) if payload_count else ()
    if sum(sizes) > limits.payload_bytes:
        raise ProtocolError(f"a payload of {sum(sizes)} bytes is over the limit of {limits.payload_bytes}")
    try:
        header = msgpack.unpackb(data[PREFIX.size + 8 * payload_count :], strict_map_key=False)
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        raise ProtocolError(f"a frame's header is malformed: {error!r}") from None
    return header, sizes, descriptor_count
