"""Pins a batch and copies it to the device, ahead of the step that uses it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import PackedSequence

from gradwire.feed.batch.containers import map_items
from gradwire.runtime.torch_compat import dense_parts


class PlacedBatch(NamedTuple):
    batch: Any
    copied: torch.cuda.Event | None = None


class BatchPlacer:
    """`prepare` runs on whichever thread has the batch first, and `hand_over` on the script's."""

    def __init__(self, pin_memory: bool, device: torch.device | None) -> None:
        if device is not None and device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        self._device = None if device is None or device.type == "cpu" else device
        self._stream = torch.cuda.Stream(device) if device is not None and device.type == "cuda" else None
        # A new thread starts on GPU 0, and pinning there would cost every worker a context on it.
        self._pin_on = torch.cuda.current_device() if pin_memory and torch.cuda.is_available() else None

    def prepare(self, batch: Any) -> PlacedBatch:
        if self._stream is not None:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                batch = map_tensors(lambda tensor: _pinned(tensor).to(self._device, non_blocking=True), batch)
                return PlacedBatch(batch, self._stream.record_event())
        if self._device is not None:
            return PlacedBatch(map_tensors(lambda tensor: tensor.to(self._device), batch))
        if self._pin_on is not None:
            with torch.cuda.device(self._pin_on):
                return PlacedBatch(map_tensors(_pinned, batch))
        return PlacedBatch(batch)

    def hand_over(self, placed: PlacedBatch) -> Any:
        if placed.copied is None:
            return placed.batch
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(placed.copied)

        def claim(tensor: torch.Tensor) -> torch.Tensor:
            # The allocator would otherwise reuse this memory for the next copy while the step still reads it.
            for part in dense_parts(tensor):
                part.record_stream(stream)
            return tensor

        return map_tensors(claim, placed.batch)


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.pin_memory() if tensor.is_cpu and tensor.layout is torch.strided else tensor


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], nest: Any) -> Any:
    if isinstance(nest, torch.Tensor):
        return function(nest)
    if isinstance(nest, PackedSequence):  # torch keeps its batch sizes on the CPU
        data, order, inverse = map_tensors(function, [nest.data, nest.sorted_indices, nest.unsorted_indices])
        return type(nest)(data, nest.batch_sizes, order, inverse)
    return map_items(lambda item: map_tensors(function, item), nest)
