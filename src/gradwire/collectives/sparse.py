"""Sums sparse COO tensors without making them dense."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gradwire.collectives.transports.base import Transport, offsets
from gradwire.runtime.torch_compat import sparse_indices, sparse_values


def gather_rows(transport: Transport, own: Tensor, row_counts: Sequence[int]) -> Tensor:
    """All ranks' tensors, joined along the first dimension."""
    out = own.new_empty((sum(row_counts), *own.shape[1:]))
    start, stop = offsets(row_counts)[transport.index : transport.index + 2]
    out[start:stop] = own
    row_length = math.prod(own.shape[1:])
    transport.allgather(out.view(-1), [rows * row_length for rows in row_counts])
    return out


def gather_entries(transport: Transport, own: Tensor, entry_counts: Sequence[int]) -> tuple[Tensor, Tensor]:
    """All ranks' indices and values, in rank order."""
    indices = gather_rows(transport, sparse_indices(own).t(), entry_counts).t()
    return indices, gather_rows(transport, sparse_values(own), entry_counts)


def sum_sparse(transport: Transport, own: Tensor, entry_counts: Sequence[int]) -> Tensor:
    """The coalesced sum. Every rank coalesces the same entries, and so gets the same bits."""
    return sparse_tensor(*gather_entries(transport, own, entry_counts), own.shape).coalesce()


def empty_sparse(shape: Sequence[int], sparse_dim: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    indices = torch.empty(sparse_dim, 0, dtype=torch.int64, device=device)
    return sparse_tensor(indices, torch.empty(0, *shape[sparse_dim:], dtype=dtype, device=device), shape)


def sparse_tensor(indices: Tensor, values: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.sparse_coo_tensor(indices, values, tuple(shape), check_invariants=False)
