"""Copies of tensors, in memory that is used again and again: fresh pages cost more than the copy."""

import ctypes
import pickle
import struct
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradwire.runtime import torch_compat
from gradwire.storage import memory
from gradwire.storage.tensors import from_bytes

Key = TypeVar("Key")

_LENGTH = struct.Struct("Q")


class Buffer:
    """Host memory that grows when it must. Slack is for plain values that grow, such as a list of losses."""

    def __init__(self, max_slack_bytes: int = 1 << 20) -> None:
        self._max_slack_bytes = max_slack_bytes
        self.release()

    def release(self) -> None:
        self.block = torch.empty(0, dtype=torch.uint8)

    def first(self, nbytes: int) -> Tensor:
        """Its first bytes, with any contents. What was handed out before must no longer be in use."""
        if nbytes > len(self.block):
            self.release()
            with torch.inference_mode(False):
                slack = min(nbytes // 4, self._max_slack_bytes)
                self.block = torch.from_numpy(memory.allocate(nbytes + slack))
        return self.block[:nbytes]


def identity(tensor: Tensor) -> Hashable:
    """Equal for two tensors that show the same memory in the same way."""
    return tensor.data_ptr(), _form(tensor), tensor.stride(), tensor.is_conj(), tensor.is_neg()


def snapshot(tensors: Mapping[Key, Tensor], buffer: Buffer) -> dict[Key, Tensor]:
    """A copy of each tensor, in the buffer. Tied tensors are copied once."""
    originals = {identity(tensor): tensor for tensor in tensors.values()}
    block = buffer.first(sum(_aligned(tensor.nbytes) for tensor in originals.values()))
    copies, at = {}, 0
    for key, tensor in originals.items():
        copies[key] = _copy_into(block, at, tensor)
        at += _aligned(tensor.nbytes)
    return {key: copies[identity(tensor)] for key, tensor in tensors.items()}


def pack(outline: Any, tensors: Mapping[Hashable, Tensor], buffer: Buffer) -> Tensor:
    """One run of bytes with plain data and a copy of each tensor, ready to be sent."""
    layout, end = {}, 0
    for key, tensor in tensors.items():
        layout[key] = (end, tensor.dtype, tuple(tensor.shape))
        end += _aligned(tensor.nbytes)
    pickled = pickle.dumps((outline, layout), pickle.HIGHEST_PROTOCOL)
    header = _LENGTH.pack(len(pickled)) + pickled
    start = _aligned(len(header))
    packed = buffer.first(start + end)
    ctypes.memmove(packed.data_ptr(), header, len(header))
    for (offset, _, _), tensor in zip(layout.values(), tensors.values(), strict=True):
        at = start + offset
        if _is_plain_memory(tensor):
            ctypes.memmove(packed.data_ptr() + at, tensor.data_ptr(), tensor.nbytes)
        else:
            _copy_into(packed, at, tensor)
    return packed


def unpack(packed: Tensor) -> tuple[Any, Callable[[Hashable], Tensor]]:
    """The outline, and a function that gives a fresh copy of a tensor. The bytes come from the job."""
    (length,) = _LENGTH.unpack(ctypes.string_at(packed.data_ptr(), _LENGTH.size))
    outline, layout = pickle.loads(ctypes.string_at(packed.data_ptr() + _LENGTH.size, length))
    start = _aligned(_LENGTH.size + length)

    def take(key: Hashable) -> Tensor:
        offset, dtype, shape = layout[key]
        at, nbytes = start + offset, torch.Size(shape).numel() * dtype.itemsize
        return from_bytes(packed[at : at + nbytes], dtype, shape).clone()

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
        torch_compat.copy_each(targets, sources)
    return copies


def _copy_into(block: Tensor, at: int, tensor: Tensor) -> Tensor:
    return from_bytes(block[at : at + tensor.nbytes], tensor.dtype, tuple(tensor.shape)).copy_(tensor)


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _is_plain_memory(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % memory.ALIGNMENT
