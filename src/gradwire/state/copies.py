"""Copies of tensors, in memory that is used again and again: fresh pages cost more than the copy."""

import ctypes
import pickle
import struct
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from gradwire.state.checkpoint.tensors import from_bytes
from gradwire.storage import memory

_LENGTH = struct.Struct("Q")


class Buffer:
    """Host memory that grows when it must."""

    def __init__(self) -> None:
        self._block = torch.empty(0, dtype=torch.uint8)

    def first(self, nbytes: int) -> Tensor:
        """Its first bytes, with any contents. What was handed out before must no longer be in use."""
        if nbytes > len(self._block):
            del self._block
            with torch.inference_mode(False):
                # The slack is for plain values that grow, such as a list of losses.
                self._block = torch.from_numpy(memory.allocate(nbytes + min(nbytes // 4, 1 << 20)))
        return self._block[:nbytes]


def pack(outline: Any, tensors: Mapping[Hashable, Tensor], buffer: Buffer) -> Tensor:
    """A parcel: one run of bytes with plain data and a copy of each tensor, ready to be sent."""
    layout, end = {}, 0
    for key, tensor in tensors.items():
        layout[key] = (end, tensor.dtype, tuple(tensor.shape))
        end += _aligned(tensor.nbytes)
    pickled = pickle.dumps((outline, layout), pickle.HIGHEST_PROTOCOL)
    header = _LENGTH.pack(len(pickled)) + pickled
    start = _aligned(len(header))
    parcel = buffer.first(start + end)
    ctypes.memmove(parcel.data_ptr(), header, len(header))
    for (offset, dtype, shape), tensor in zip(layout.values(), tensors.values(), strict=True):
        at = start + offset
        if _is_plain_memory(tensor):
            ctypes.memmove(parcel.data_ptr() + at, tensor.data_ptr(), tensor.nbytes)
        else:
            from_bytes(parcel[at : at + tensor.nbytes], dtype, shape).copy_(tensor)
    return parcel


def unpack(parcel: Tensor) -> tuple[Any, Callable[[Hashable], Tensor]]:
    """The outline, and a function that gives a fresh copy of a tensor. Parcels come only from the job."""
    (length,) = _LENGTH.unpack(ctypes.string_at(parcel.data_ptr(), _LENGTH.size))
    outline, layout = pickle.loads(ctypes.string_at(parcel.data_ptr() + _LENGTH.size, length))
    start = _aligned(_LENGTH.size + length)

    def take(key: Hashable) -> Tensor:
        offset, dtype, shape = layout[key]
        at, nbytes = start + offset, torch.Size(shape).numel() * dtype.itemsize
        return from_bytes(parcel[at : at + nbytes], dtype, shape).clone()

    return outline, take


def mirror(tensors: Mapping[Hashable, Tensor], earlier: Mapping[Hashable, Tensor]) -> dict[Hashable, Tensor]:
    """A copy of each tensor on its own device, written over the `earlier` one where that fits."""
    copies, targets, sources = {}, [], []
    for key, tensor in tensors.items():
        copy = earlier.get(key)
        if copy is None or _form(copy) != _form(tensor):
            with torch.inference_mode(False):
                copy = torch.empty_like(tensor, requires_grad=False)
        copies[key] = copy
        if _is_plain_memory(tensor) and copy.is_contiguous():
            ctypes.memmove(copy.data_ptr(), tensor.data_ptr(), tensor.nbytes)
        else:
            targets.append(copy)
            sources.append(tensor.detach())
    if targets:
        torch._foreach_copy_(targets, sources)
    return copies


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _is_plain_memory(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % memory.ALIGNMENT
