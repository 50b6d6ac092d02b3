"""Makes a table's output from the distinct rows of a batch, and each id's position among them.

A position of -1 is padding.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gradwire.errors import UsageError
from gradwire.kv.kernels import copies, pooling
from gradwire.kv.kernels.rows import add_rows
from gradwire.kv.store import tensors

_NO_WEIGHTS = np.empty(0, np.float32)


class Pooling(NamedTuple):
    """What one call of a table asks for. Without `bounds`, from `bag_bounds`, that is a row for each id."""

    ids: Tensor
    bounds: np.ndarray | None = None
    weights: Tensor | None = None
    mode: str = "sum"

    @property
    def suits_kernels(self) -> bool:
        """They are for the CPU, where torch's backward sorts the ids and takes several times as long."""
        ids, _, weights, mode = self
        has_plain_weights = weights is None or (
            mode == "sum"
            and (weights.shape, weights.dtype, weights.device) == (ids.shape, torch.float32, ids.device)
            and not weights.requires_grad
        )
        return ids.is_cpu and mode != "max" and has_plain_weights

    def for_kernels(self, positions: np.ndarray, has_padding: bool) -> "Bags":
        ids, bounds, weights, mode = self
        is_single = (bounds is None or ids.shape[1:] == (1,)) and weights is None and not has_padding
        # A copy, since the script may fill the tensor anew before backward.
        factors = _NO_WEIGHTS if weights is None else tensors.host_array(weights, torch.float32).flatten()
        if bounds is None:
            return Bags((positions, _even_bounds(len(positions), 1), factors, False), ids.shape, is_single)
        return Bags((positions, bounds, factors, mode == "mean"), (len(bounds) - 1,), is_single)

    def in_torch(self, rows: Tensor, positions: np.ndarray) -> Tensor:
        ids, bounds, weights, mode = self
        local_ids = torch.from_numpy(positions + 1).to(rows.device).view(ids.shape)
        padded = nn.functional.pad(rows, (0, 0, 1, 0))
        if bounds is None:
            return nn.functional.embedding(local_ids, padded, padding_idx=0)
        return nn.functional.embedding_bag(
            local_ids.flatten(),
            padded,
            torch.from_numpy(bounds[:-1]).to(rows.device),
            mode=mode,
            per_sample_weights=None if weights is None else _flat_like(weights, ids),
            padding_idx=0,
        )


class Bags(NamedTuple):
    members: tuple[np.ndarray, np.ndarray, np.ndarray, bool]  # as the kernels take them
    shape: tuple[int, ...]  # of the output, without its width
    is_single: bool  # each is just one row, and simpler kernels take a third of the time

    def pool(self, rows: np.ndarray) -> Tensor:
        out = np.empty((*self.shape, rows.shape[1]), np.float32)
        matrix = out if out.ndim == 2 else out.reshape(-1, rows.shape[1])
        if self.is_single:
            copies.gather(rows, self.members[0], matrix)
        else:
            pooling.pool(rows, *self.members, matrix)
        return torch.from_numpy(out)

    def unpool(self, gradient: Tensor, shape: tuple[int, int]) -> np.ndarray:
        """The gradient of rows of that shape."""
        matrix = _as_matrix(gradient)
        if self.is_single and matrix.flags.c_contiguous:
            add_rows(total := np.zeros(shape, np.float32), self.members[0], matrix)
        else:
            pooling.unpool(total := np.empty(shape, np.float32), *self.members, matrix)
        return total


# Takes the gradient of the rows of each `Bags`, or None where the backward pass did not reach the output.
Receiver = Callable[[list[np.ndarray | None]], None]


def pool_with_gradients(calls: Sequence[tuple[Bags, np.ndarray]], receive: Receiver) -> Sequence[Tensor]:
    """The outputs of one node of autograd's graph, since a node costs more than pooling a thousand rows.

    Its only input is an empty leaf. So it runs in just the passes that would give a parameter its `.grad`.
    """
    outputs: Sequence[Tensor] = _Pool.apply(torch.empty(0, device="cpu", requires_grad=True), calls, receive)
    return outputs


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, leaf: Tensor, calls: Sequence[tuple[Bags, np.ndarray]], receive: Receiver
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.calls, ctx.receive = [(bags, rows.shape) for bags, rows in calls], receive
        return tuple([bags.pool(rows) for bags, rows in calls])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, None, None]:
        pairs = zip(ctx.calls, gradients, strict=True)
        ctx.receive([None if own is None else bags.unpool(own, shape) for (bags, shape), own in pairs])
        return None, None, None


def _as_matrix(gradient: Tensor) -> np.ndarray:
    """Outputs are mostly joined by `torch.cat`, whose gradient is some columns of a wider one: no copy."""
    if gradient.layout is torch.strided and gradient.dim() == 2 and gradient.stride(1) == 1:
        return gradient.numpy(force=True)
    return tensors.host_array(gradient, torch.float32).reshape(-1, gradient.shape[-1])


@lru_cache(16)
def _even_bounds(count: int, length: int) -> np.ndarray:
    return np.arange(count + 1) * length


def bag_bounds(ids: Tensor, offsets: Tensor | None, include_last_offset: bool) -> np.ndarray:
    """Where each bag starts in the flattened ids, and where the last ends. The kernels rely on this check."""
    if not isinstance(ids, Tensor):
        raise UsageError(f"needs a tensor of int64 or int32 ids, not {type(ids).__name__}")
    if ids.dim() == 2 and offsets is None:
        return _even_bounds(*ids.shape)
    if not (ids.dim() == 1 and isinstance(offsets, Tensor) and offsets.dim() == 1):
        found = tuple(offsets.shape) if isinstance(offsets, Tensor) else offsets
        raise UsageError(
            f"needs 2-D ids, or 1-D ids with a 1-D tensor of offsets, not ids of shape {tuple(ids.shape)} "
            f"with offsets {found!r:.80}"
        )
    if offsets.dtype not in (torch.int64, torch.int32):
        raise UsageError(f"needs int64 or int32 offsets, not {offsets.dtype}")
    given = tensors.host_array(offsets, torch.int64)
    bounds = given.copy() if include_last_offset else np.append(given, len(ids))
    if not len(bounds) or bounds[-1] != len(ids):
        raise UsageError(
            f"has include_last_offset=True, so its offsets must end with {len(ids)}, the ids' count"
        )
    if (len(given) and bounds[0]) or (bounds[1:] < bounds[:-1]).any():
        raise UsageError(f"needs offsets that rise from 0 to at most {len(ids)}, the ids' count")
    return bounds


def _flat_like(weights: Tensor, ids: Tensor) -> Tensor:
    if weights.shape != ids.shape:
        raise ValueError(
            f"per_sample_weights has shape {tuple(weights.shape)}, and the ids {tuple(ids.shape)}"
        )
    return weights.flatten()
