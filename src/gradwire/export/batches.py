"""Batches of other sizes, made from the user's example.

Most tensors have one row for each sample. A bag's ids may instead run on from sample to sample, divided by
offsets. The model shows which tensors those are, by what it passes to its bags.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from gradwire.errors import UsageError
from gradwire.export.tables import BagCall


class Batches:
    """`free_widths` are the positions of the inputs that hold a bag in each row, of any length."""

    def __init__(self, tensors: Sequence[Tensor], calls: Sequence[BagCall]) -> None:
        self._tensors = tensors
        # By position: where each sample's bag starts, and where the last one ends.
        self._bounds_of_offsets: dict[int, Tensor] = {}
        self._bounds_of_values: dict[int, Tensor] = {}
        self.free_widths = {
            position
            for call in calls
            if call.offsets is None
            for position in self._positions(call.ids, call.weights)
        }
        self._find_flat_bags([(call, call.offsets) for call in calls if call.offsets is not None])
        bounds = self._bounds_of_offsets | self._bounds_of_values
        sizes = {
            len(bounds[position]) - 1 if position in bounds else len(tensor) if tensor.ndim else 0
            for position, tensor in enumerate(tensors)
        }
        if len(sizes) > 1 or 0 in sizes:
            raise UsageError(
                "the example's tensors must share a first axis, the batch, unless they are the ids, offsets "
                "or weights of a gw.kv.EmbeddingBag with one bag for each sample; "
                f"their shapes are {[tuple(tensor.shape) for tensor in tensors]}"
            )
        self.size = sizes.pop()
        self.has_offsets = bool(bounds)

    def resized(self, rows: int, extra_width: int = 0) -> tuple[Tensor, ...]:
        """A fresh batch of `rows` samples, repeating the given ones, and the ids of a bag, as needed."""
        samples = _cycle(rows, self.size)
        batch = []
        for position, tensor in enumerate(self._tensors):
            if (bounds := self._bounds_of_offsets.get(position)) is not None:
                starts = _starts(bounds.diff()[samples])
                batch.append((starts if len(tensor) > self.size else starts[:-1]).to(tensor))
            elif (bounds := self._bounds_of_values.get(position)) is not None:
                lengths = bounds.diff()[samples]
                shifts = (bounds[samples] - _starts(lengths)[:-1]).repeat_interleave(lengths)
                batch.append(tensor[shifts + torch.arange(len(shifts), device="cpu")])
            elif position in self.free_widths:
                batch.append(tensor[samples][:, _cycle(tensor.shape[1] + extra_width, tensor.shape[1])])
            else:
                batch.append(tensor[samples])
        return tuple(batch)

    def _positions(self, *arguments: Tensor | None) -> list[int]:
        return [i for i, tensor in enumerate(self._tensors) if any(tensor is each for each in arguments)]

    def _find_flat_bags(self, calls: Sequence[tuple[BagCall, Tensor]]) -> None:
        """A tensor that the model converts before it passes it on is known by its values, or its length."""
        found = []
        for call, offsets in calls:
            bounds = offsets.long().cpu()
            if not call.include_last_offset:
                bounds = torch.cat([bounds, bounds.new_tensor([len(call.ids)])])
            positions = self._positions(offsets)
            if not positions and bool((bounds.diff() == 1).all()):
                continue  # the model makes a bag of each id
            positions = positions or [
                position
                for position, tensor in enumerate(self._tensors)
                if tensor.shape == offsets.shape and bool((tensor == offsets).all())
            ]
            self._bounds_of_offsets |= dict.fromkeys(positions, bounds)
            self._bounds_of_values |= dict.fromkeys(self._positions(call.ids, call.weights), bounds)
            found.append((len(call.ids), bounds))
        for length, bounds in found:
            for position, tensor in enumerate(self._tensors):
                is_known = position in self._bounds_of_offsets or position in self._bounds_of_values
                if not is_known and tensor.shape[:1] == (length,) and length != len(bounds) - 1:
                    self._bounds_of_values[position] = bounds


def _cycle(count: int, period: int) -> Tensor:
    return torch.arange(count, device="cpu") % period


def _starts(lengths: Tensor) -> Tensor:
    """With the end of the last."""
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
