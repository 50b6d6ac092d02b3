"""Copies of tables as plain torch modules, which compute in an exported model what evaluation does here.

They use only operations that ONNX has, no branch on a size or a value, and nothing that creates a tensor on
a named device, which tracing would write into the model.
"""

import math

import torch
from torch import Tensor, nn

_FAN_OUT = 32
_LARGEST_ID = 2**63 - 1
_GOLDEN = 0x9E3779B97F4A7C15


class FixedRows(nn.Module):
    weight: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.count = len(weight)  # tracing warns of a `len` in `forward`

    def forward(self, ids: Tensor) -> Tensor:
        # ONNX would count a negative id from the end. One past the end is an error there, as it is here.
        return nn.functional.embedding(ids.masked_fill(ids < 0, self.count), self.weight)


class GrownRows(nn.Module):
    """The rows of ascending `ids`, and for any other id its first value. `weight` has one spare row.

    ONNX has no search, so the ids are the leaves of a tree, and each level costs a few operations. A node
    lists the largest id under each of its children. Every level ends in the largest int64, so no search
    leaves the tree, and none ends beyond the spare row.
    """

    weight: Tensor

    def __init__(self, ids: Tensor, weight: Tensor, seed: int, std: float) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.first_values = _FirstValues(weight.shape[1], seed, std)
        self.count, self.depth = len(ids), 0
        while not self.depth or len(ids) > 1:
            spare = _FAN_OUT - len(ids) % _FAN_OUT
            level = nn.functional.pad(ids, (0, spare))
            level[-spare:] = _LARGEST_ID
            self.register_buffer(f"level{self.depth}", level.view(-1, _FAN_OUT))
            ids, self.depth = level[_FAN_OUT - 1 :: _FAN_OUT], self.depth + 1

    def forward(self, ids: Tensor) -> Tensor:
        ids = ids.unsqueeze(-1)
        keys = getattr(self, f"level{self.depth - 1}")[0]
        position = (keys < ids).sum(-1)
        for height in reversed(range(self.depth - 1)):
            keys = nn.functional.embedding(position, getattr(self, f"level{height}"))
            position = position * _FAN_OUT + (keys < ids).sum(-1)
        is_known = ((keys == ids).sum(-1) > 0) & (position < self.count)
        rows = nn.functional.embedding(position, self.weight)
        return torch.where(is_known.unsqueeze(-1), rows, self.first_values(ids))


class _FirstValues(nn.Module):
    """`kernels.rows.fill_normal` for ids of the shape (..., 1), in int64, which wraps as uint64 does."""

    start: Tensor
    strides: Tensor
    first_factor: Tensor
    second_factor: Tensor

    def __init__(self, width: int, seed: int, std: float) -> None:
        super().__init__()
        self.width, self.std = width, std
        pairs = range(1, (width + 1) // 2 + 1)
        self.register_buffer("first_factor", _as_int64(0xBF58476D1CE4E5B9))
        self.register_buffer("second_factor", _as_int64(0x94D049BB133111EB))
        self.register_buffer("strides", _as_int64(*(pair * _GOLDEN for pair in pairs)))
        self.register_buffer("start", self._mix(_as_int64(seed + _GOLDEN)))

    def forward(self, ids: Tensor) -> Tensor:
        bits = self._mix(self._mix(self.start ^ ids) + self.strides)
        uniform = (_shifted(bits, 32).double() + 0.5) / 2.0**32
        radius = (-2.0 * uniform.log()).sqrt().float() * self.std
        angle = (bits & 0xFFFFFFFF).float() * (2.0 * math.pi / 2.0**32)
        return torch.stack([radius * angle.cos(), radius * angle.sin()], -1).flatten(-2)[..., : self.width]

    def _mix(self, x: Tensor) -> Tensor:
        x = (x ^ _shifted(x, 30)) * self.first_factor
        x = (x ^ _shifted(x, 27)) * self.second_factor
        return x ^ _shifted(x, 31)


def _shifted(x: Tensor, bits: int) -> Tensor:
    """To the right, as if unsigned."""
    return (x >> bits) & ((1 << (64 - bits)) - 1)


def _as_int64(*numbers: int) -> Tensor:
    return torch.tensor([(number + 2**63) % 2**64 - 2**63 for number in numbers], device="cpu")


class Lookup(nn.Module):
    """Stands in for an `Embedding`."""

    def __init__(self, rows: FixedRows | GrownRows, padding_idx: int | None) -> None:
        super().__init__()
        self.rows, self.padding_idx = rows, padding_idx

    def forward(self, ids: Tensor) -> Tensor:
        ids = ids.long()
        rows: Tensor = self.rows(ids)
        if self.padding_idx is None:
            return rows
        return rows.masked_fill((ids == self.padding_idx).unsqueeze(-1), 0.0)


class BagLookup(nn.Module):
    """Stands in for an `EmbeddingBag`. Torch's own operation becomes a slow loop in ONNX."""

    zero: Tensor

    def __init__(self, lookup: Lookup, mode: str, include_last_offset: bool) -> None:
        super().__init__()
        self.lookup, self.mode, self.include_last_offset = lookup, mode, include_last_offset
        self.register_buffer("zero", torch.zeros(1, dtype=torch.float32, device="cpu"))

    def forward(self, ids: Tensor, offsets: Tensor | None, weights: Tensor | None) -> Tensor:
        ids, padding_idx = ids.long(), self.lookup.padding_idx
        rows = self.lookup(ids)
        if weights is not None:
            rows = rows * weights.unsqueeze(-1)
        is_real = (ids == ids if padding_idx is None else ids != padding_idx).unsqueeze(-1)
        if self.mode == "max":
            rows = rows.masked_fill(~is_real, -math.inf)
        if offsets is None:
            pooled = rows.amax(1) if self.mode == "max" else rows.sum(1)
            counts = is_real.float().sum(1)
        else:
            pooled, counts = self._pool_by_offsets(rows, is_real.float(), offsets.long())
        if self.mode == "max":
            pooled = pooled.masked_fill(counts == 0, 0.0)
        result: Tensor = pooled / counts.clamp(min=1) if self.mode == "mean" else pooled
        return result

    def _pool_by_offsets(self, rows: Tensor, is_real: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """An id's bag is the number of offsets up to its position, less one."""
        starts = self.zero.long().expand(rows.shape[0] + 1).scatter_add(0, offsets, offsets * 0 + 1)
        bags = (starts.cumsum(0)[:-1] - 1).unsqueeze(-1)
        counts = self.zero.expand(offsets.shape[0], 1).scatter_add(0, bags, is_real)
        empty = self.zero.expand(offsets.shape[0], rows.shape[1])
        if self.mode == "max":
            pooled = (empty - math.inf).scatter_reduce(0, bags.expand_as(rows), rows, "amax")
        else:
            pooled = empty.scatter_add(0, bags.expand_as(rows), rows)
        return (pooled[:-1], counts[:-1]) if self.include_last_offset else (pooled, counts)
