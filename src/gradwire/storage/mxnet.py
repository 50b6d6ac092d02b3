"""Reading the files of MXNet's `nd.save`, `save_parameters`, `export` and `save_checkpoint`.

All numbers are little-endian. A *list* is a uint64 count and then its items, and a *shape* is an int32 count
and then int64 extents.

    file     uint64 0x112, 8 unused bytes, a list of arrays, a list of names (none, or one for each array)
    name     a list of UTF-8 bytes
    array    uint32 magic, int32 layout, the shape of the values if sparse, the shape, 8 bytes for the device,
             int32 type, each index array's type and shape, the values, each index array's elements

Before MXNet 0.12 an array had no layout. Before 0.11 it had no magic either, and its extents were uint32.
"""

from __future__ import annotations

import io
import math
import struct
from typing import IO, Any

import torch

_FILE_MAGIC = 0x112
_WITHOUT_LAYOUT, _WITH_LAYOUT, _WITH_NUMPY_SHAPES = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_DENSE, _ROW_SPARSE, _CSR = range(3)  # each is also its number of index arrays
_DTYPES = {
    0: torch.float32,
    1: torch.float64,
    2: torch.float16,
    3: torch.uint8,
    4: torch.int32,
    5: torch.int8,
    6: torch.int64,
    7: torch.bool,
    12: torch.bfloat16,
}


def read(source: IO[bytes]) -> dict[str, torch.Tensor] | list[torch.Tensor]:
    """Tensors by name, or a list if they have none. Raises ValueError or RuntimeError for a damaged file."""
    file = _Reader(source)
    if file.numbers("Q", 2)[0] != _FILE_MAGIC:
        raise ValueError("it does not begin as MXNet's parameter files do")
    arrays = [file.array() for _ in range(file.number("Q"))]
    names = [file.take(file.number("Q")).decode() for _ in range(file.number("Q"))]
    if names and len(names) != len(arrays):
        raise ValueError(f"it has {len(names)} names for {len(arrays)} arrays")
    return dict(zip(names, arrays, strict=True)) if names or not arrays else arrays


class _Reader:
    """Allocates nothing that the rest of the file could not fill, since any count may be damaged."""

    def __init__(self, source: IO[bytes]) -> None:
        self._source = source
        self._left = source.seek(0, io.SEEK_END)
        source.seek(0)

    def take(self, size: int) -> bytearray:
        if not 0 <= size <= self._left:
            raise ValueError("it ends early")
        content = bytearray(size)
        if self._source.readinto(content) != size:  # type: ignore[attr-defined]
            raise ValueError("it ends early")
        self._left -= size
        return content

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        content = self.take(count * struct.calcsize(f"<{code}"))
        return struct.unpack(f"<{count}{code}", content)

    def number(self, code: str) -> int:
        return int(self.numbers(code, 1)[0])

    def array(self) -> torch.Tensor:
        magic = self.number("I")
        layout = self.number("i") if magic in (_WITH_LAYOUT, _WITH_NUMPY_SHAPES) else _DENSE
        if layout not in (_DENSE, _ROW_SPARSE, _CSR):
            raise ValueError(f"it has an array that was never filled, or of the unknown layout {layout}")
        values_shape = self._shape() if layout != _DENSE else None
        has_magic = magic in (_WITHOUT_LAYOUT, _WITH_LAYOUT, _WITH_NUMPY_SHAPES)
        shape = self._shape() if has_magic else self.numbers("I", magic)
        if not shape and magic != _WITH_NUMPY_SHAPES:  # only there does that mean a scalar
            return torch.empty(0)
        self.take(8)
        dtype = self._dtype()
        described = [(self._dtype(), self._shape()) for _ in range(layout)]
        values = self._tensor(dtype, shape if values_shape is None else values_shape)
        indices = [self._tensor(*description).long() for description in described]
        if layout == _DENSE:
            return values
        if layout == _CSR:
            starts, columns = indices
            rows = torch.searchsorted(starts, torch.arange(len(columns)), right=True) - 1
            indices = [rows, columns]
        return torch.sparse_coo_tensor(torch.stack(indices), values, shape, check_invariants=True).coalesce()

    def _shape(self) -> tuple[int, ...]:
        shape = self.numbers("q", self.number("i"))
        if min(shape, default=0) < 0:
            raise ValueError(f"it has an array of the shape {shape}")
        return shape

    def _dtype(self) -> torch.dtype:
        if (code := self.number("i")) not in _DTYPES:
            raise ValueError(f"it has an array of the unknown type {code}")
        return _DTYPES[code]

    def _tensor(self, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
        content = self.take(math.prod(shape) * dtype.itemsize)
        return (
            torch.frombuffer(content, dtype=dtype).view(shape) if content else torch.empty(shape, dtype=dtype)
        )
