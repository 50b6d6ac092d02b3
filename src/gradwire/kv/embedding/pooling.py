"""Makes a table's output from the distinct rows of a batch, and each id's position among them.

A position of -1 is padding.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gradwire.errors import UsageError
from gradwire.kv.kernels import pooling
from gradwire.kv.store import tensors

_NO_WEIGHTS = np.empty(0, np.float32)


class _Bags(NamedTuple):
    """As the kernels take them."""

    positions: np.ndarray
    bounds: np.ndarray
    weights: np.ndarray
    is_mean: bool


class _Pool(torch.autograd.Function):
    """On the CPU, where torch's backward sorts the ids and takes several times as long."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, bags: _Bags, shape: tuple[int, ...]) -> Tensor:
        ctx.bags, ctx.shape = bags, rows.shape
        out = np.zeros((*shape, rows.shape[1]), np.float32)
        pooling.pool(rows.detach().numpy(), *bags, out.reshape(-1, rows.shape[1]))
        return torch.from_numpy(out)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        total = np.zeros(ctx.shape, np.float32)
        pooling.unpool(total, *ctx.bags, _as_matrix(gradient))
        return torch.from_numpy(total), None, None


def _as_matrix(gradient: Tensor) -> np.ndarray:
    """Outputs are mostly joined by `torch.cat`, whose gradient is some columns of a wider one: no copy."""
    if gradient.layout is torch.strided and gradient.dim() == 2 and gradient.stride(1) == 1:
        return gradient.numpy(force=True)
    return tensors.host_array(gradient, torch.float32).reshape(-1, gradient.shape[-1])


def expand(ids: Tensor, rows: Tensor, positions: np.ndarray) -> Tensor:
    """A row for each id."""
    if rows.is_cpu:
        return _Pool.apply(
            rows, _Bags(positions, np.arange(len(positions) + 1), _NO_WEIGHTS, False), ids.shape
        )
    return nn.functional.embedding(*_for_torch(ids, rows, positions), padding_idx=0)


def pool(
    ids: Tensor, bounds: np.ndarray, weights: Tensor | None, mode: str, rows: Tensor, positions: np.ndarray
) -> Tensor:
    """A row for each bag. `bounds` are from `bag_bounds`."""
    has_plain_weights = weights is None or (
        mode == "sum"
        and (weights.shape, weights.dtype, weights.device) == (ids.shape, torch.float32, ids.device)
        and not weights.requires_grad
    )
    if rows.is_cpu and mode != "max" and has_plain_weights:
        # A copy, since the script may fill the tensor anew before backward.
        factors = _NO_WEIGHTS if weights is None else tensors.host_array(weights, torch.float32).flatten()
        return _Pool.apply(rows, _Bags(positions, bounds, factors, mode == "mean"), (len(bounds) - 1,))
    local_ids, padded = _for_torch(ids, rows, positions)
    return nn.functional.embedding_bag(
        local_ids.flatten(),
        padded,
        torch.from_numpy(bounds[:-1]).to(rows.device),
        mode=mode,
        per_sample_weights=None if weights is None else _flat_like(weights, ids),
        padding_idx=0,
    )


def bag_bounds(ids: Tensor, offsets: Tensor | None, include_last_offset: bool) -> np.ndarray:
    """Where each bag starts in the flattened ids, and where the last ends. The kernels rely on this check."""
    if not isinstance(ids, Tensor):
        raise UsageError(f"needs a tensor of int64 or int32 ids, not {type(ids).__name__}")
    if ids.dim() == 2 and offsets is None:
        return np.arange(len(ids) + 1) * ids.shape[1]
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


def _for_torch(ids: Tensor, rows: Tensor, positions: np.ndarray) -> tuple[Tensor, Tensor]:
    """Ids and rows with the padding at 0."""
    return torch.from_numpy(positions + 1).to(rows.device).view(ids.shape), nn.functional.pad(
        rows, (0, 0, 1, 0)
    )
