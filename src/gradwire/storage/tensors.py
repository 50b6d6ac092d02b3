"""Dense tensors as the bytes, types and shapes of a safetensors file."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import TypeVar

import numpy as np
import torch

from gradwire.storage import memory, tensor_file

Key = TypeVar("Key")

CODE_BY_DTYPE = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.complex64: "C64",
}
_DTYPE_BY_CODE = {code: dtype for dtype, code in CODE_BY_DTYPE.items()}


def flat_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The elements in row-major order, as uint8. No copy is made of a contiguous tensor."""
    dense = tensor.resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _content(tensor: torch.Tensor) -> np.ndarray:
    # Not `.numpy()`, after which the script's own tensor could never be resized.
    return np.from_dlpack(flat_bytes(tensor.cpu())) if tensor.numel() else np.empty(0, np.uint8)


def source(tensor: torch.Tensor) -> tensor_file.Source:
    return tensor_file.Source(CODE_BY_DTYPE[tensor.dtype], tuple(tensor.shape), partial(_content, tensor))


def fingerprint(tensor: torch.Tensor) -> str:
    """Equal for tensors of the same type, shape and bits."""
    return f"{CODE_BY_DTYPE[tensor.dtype]}{list(tensor.shape)}{tensor_file.checksum(_content(tensor))}"


def from_bytes(content: torch.Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    """A tensor over these bytes. It is no view of them, so autograd treats it as a tensor of its own."""
    if not content.numel():
        return torch.empty(shape, dtype=dtype)
    return content.view(dtype).view(shape).detach()


def from_stored(stored: tensor_file.Stored) -> torch.Tensor:
    return from_bytes(torch.from_numpy(stored.content), _DTYPE_BY_CODE[stored.dtype], stored.shape)


class Snapshots:
    """Copies tensors into one block of host memory, which is kept: fresh pages cost more than the copy."""

    def __init__(self) -> None:
        self._block = torch.empty(0, dtype=torch.uint8)

    def release(self) -> None:
        self._block = torch.empty(0, dtype=torch.uint8)

    def take(self, tensors: Mapping[Key, torch.Tensor]) -> dict[Key, torch.Tensor]:
        """Copies that are valid until the next call. Tied tensors are copied once."""
        originals = {_identity(tensor): tensor for tensor in tensors.values()}
        spans = [tensor.nbytes + -tensor.nbytes % memory.ALIGNMENT for tensor in originals.values()]
        if sum(spans) > len(self._block):
            self.release()
            self._block = torch.from_numpy(memory.allocate(sum(spans)))
        copies, offset = {}, 0
        with torch.inference_mode():  # the block may date from a call made in that mode
            for (identity, tensor), span in zip(originals.items(), spans, strict=True):
                room = self._block[offset : offset + tensor.nbytes]
                copies[identity] = from_bytes(room, tensor.dtype, tuple(tensor.shape)).copy_(tensor)
                offset += span
        return {key: copies[_identity(tensor)] for key, tensor in tensors.items()}


def _identity(tensor: torch.Tensor) -> object:
    view = (tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
    return tensor.device, tensor.data_ptr(), view
