"""Copies of tensors, in memory that is used again and again: fresh pages cost more than the copy."""

import ctypes
import weakref
import zlib
from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from gradwire.collectives.transports.base import Neighbours
from gradwire.storage import memory
from gradwire.storage.tensors import from_bytes

Key = TypeVar("Key")

# Of a tensor in a run of bytes: its offset, dtype and shape as stored, and how to permute it back, if at all.
Place = tuple[int, torch.dtype, tuple[int, ...], tuple[int, ...]]

_SAMPLE_BYTES = 64
_PINNED_FROM_BYTES = 4 << 20  # smaller buffers come from the heap, and may share their pages


class Buffer:
    """Host memory that grows when it must. Slack is for plain values that grow, such as a list of losses."""

    def __init__(self, max_slack_bytes: int = 1 << 20) -> None:
        self._max_slack_bytes = max_slack_bytes
        self.release()

    def release(self) -> None:
        self.block = torch.empty(0, dtype=torch.uint8)
        self._unpinned: np.ndarray | None = None

    def first(self, nbytes: int, shared_with: Neighbours | None = None) -> Tensor:
        """Its first bytes, with any contents. What was handed out before must no longer be in use.

        Neighbours that share a buffer all make the same calls, and get the same memory.
        """
        if nbytes > self.block.numel():
            self.release()
            size = nbytes + min(nbytes // 4, self._max_slack_bytes)
            if shared_with is None:
                self._unpinned = memory.allocate(size)
            else:
                self._unpinned = np.frombuffer(shared_with.share_memory(size).view, np.uint8)
            with torch.inference_mode(False):
                self.block = torch.from_numpy(self._unpinned)
        return self.block[:nbytes]

    def pin(self, device: torch.device) -> None:
        """Lets a GPU write to it directly. torch's own pinned memory cannot be shared, and is never freed."""
        array, self._unpinned = self._unpinned, None
        if array is None or array.nbytes < _PINNED_FROM_BYTES:
            return
        runtime, address = torch.cuda.cudart(), array.ctypes.data
        with torch.cuda.device(device):
            if int(runtime.cudaHostRegister(address, array.nbytes, 1)) == 0:  # 1: for every GPU
                weakref.finalize(array, runtime.cudaHostUnregister, address).atexit = False
                return
            # Pageable memory is only slower. CUDA keeps the error for the next kernel, so give it one.
            with suppress(RuntimeError):
                torch.ones(1, device=device)


class Packing:
    """Lays tensors out in one run of bytes. They are not copied before `write`, and must not change."""

    def __init__(self) -> None:
        self.nbytes = 0
        self.gpus: set[torch.device] = set()
        self._places: dict[Hashable, Place] = {}
        self._sources: list[tuple[int, Tensor]] = []

    def add(self, tensor: Tensor) -> Place:
        """Tied tensors are stored once."""
        if (place := self._places.get(key := identity(tensor))) is not None:
            return place
        inverse: tuple[int, ...] = ()
        if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            # In the order of its memory, so that a weight with its channels last needs no copy on its device.
            order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
            inverse = tuple(map(order.index, range(tensor.dim())))
            tensor = tensor.permute(order).resolve_conj().resolve_neg().contiguous()
        if tensor.is_cuda:
            self.gpus.add(tensor.device)
        place = self._places[key] = (self.nbytes, tensor.dtype, tuple(tensor.shape), inverse)
        self._sources.append((self.nbytes, tensor))
        self.nbytes += _aligned(tensor.nbytes)
        return place

    def digest(self) -> int:
        """Of the layout, and of a few values from the middle of each tensor. Equal in every process."""
        samples, on_devices = [], []
        for _, tensor in self._sources:
            nbytes = tensor.nbytes
            start = max(nbytes - _SAMPLE_BYTES, 0) // 2
            if tensor.is_cpu:
                samples.append(ctypes.string_at(tensor.data_ptr() + start, min(nbytes, _SAMPLE_BYTES)))
            else:
                on_devices.append(_bytes(tensor)[start : start + _SAMPLE_BYTES])
        if on_devices:
            gathered = torch.cat([each.to(on_devices[0].device) for each in on_devices])
            samples.append(gathered.cpu().numpy().tobytes())
        layout = [(offset, shape, inverse) for offset, _, shape, inverse in self._places.values()]
        return hash((zlib.crc32(b"".join(samples)), *layout))  # of integers, so it is not salted

    def await_gpus(self) -> None:
        """Returns once this thread's streams have caught up."""
        for device in self.gpus:
            torch.cuda.current_stream(device).synchronize()

    def write(self, block: Tensor, part: int = 0, parts: int = 1) -> None:
        """Fills one of so many equal parts of the block, and returns when those bytes are there."""
        first, last = (_aligned(self.nbytes * each // parts) for each in (part, part + 1))
        address = block.data_ptr()
        for offset, tensor in self._sources:
            start, stop = max(offset, first), min(offset + tensor.nbytes, last)
            if start >= stop:
                continue
            if tensor.is_cpu:
                ctypes.memmove(address + start, tensor.data_ptr() + start - offset, stop - start)
            else:
                source = _bytes(tensor)[start - offset : stop - offset]
                block[start:stop].copy_(source, non_blocking=tensor.is_cuda)
        self.await_gpus()


def view(block: Tensor, place: Place) -> Tensor:
    """A tensor that a `Packing` wrote, over the block's own memory."""
    offset, dtype, shape, inverse = place
    stored = from_bytes(block[offset : offset + torch.Size(shape).numel() * dtype.itemsize], dtype, shape)
    return stored.permute(inverse) if inverse else stored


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


def _copy_into(block: Tensor, at: int, tensor: Tensor) -> Tensor:
    return from_bytes(block[at : at + tensor.nbytes], tensor.dtype, tuple(tensor.shape)).copy_(tensor)


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _bytes(contiguous: Tensor) -> Tensor:
    return contiguous.as_strided([contiguous.numel()], [1]).view(torch.uint8)


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % memory.ALIGNMENT
