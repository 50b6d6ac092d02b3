"""Sets and deletes a table's rows from a worker, a frame's worth at a time.

A worker that has just joined a job sends nothing: its script's set-up must not take the job's rows back.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradwire.errors import UsageError
from gradwire.kv.client.client import Client
from gradwire.kv.placement import Key, KeyPlacement
from gradwire.kv.store import state_file, tensors


def as_ids(ids: Any) -> np.ndarray:
    """Flat int64, in the caller's memory where possible. Unsigned hashes keep their bits."""
    array = ids.detach().cpu().numpy() if isinstance(ids, Tensor) and not ids.is_floating_point() else ids
    if isinstance(array, list | tuple | range):
        array = np.asarray(array, None if len(array) else np.int64)
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "iu":
        found = getattr(array, "dtype", type(array).__name__)
        raise UsageError(f"kv: a table needs ids that are integers of up to 64 bits, not {found}")
    return np.ascontiguousarray(array, np.int64).reshape(-1)


def require_fit(placement: KeyPlacement, ids: np.ndarray | None, rows: Any) -> None:
    """With no ids, `rows` are all of a fixed table."""
    key, shape = placement.spec.key, (placement.rows if ids is None else len(ids), placement.width)
    if ids is not None:
        placement.require_ids(ids)
    if not isinstance(rows, Tensor | np.ndarray) or rows.shape != shape:
        found = tuple(rows.shape) if isinstance(rows, Tensor | np.ndarray) else type(rows).__name__
        raise UsageError(f"table {key!r} needs a weight of {shape}, not {found}")
    if rows.is_complex() or rows.is_meta if isinstance(rows, Tensor) else rows.dtype.kind not in "fiu":
        raise UsageError(f"table {key!r} needs rows that hold real numbers, not {rows!r:.80}")


def load_rows(
    client: Client, key: Key, ids: np.ndarray | None, rows: Tensor | np.ndarray, padding: int | None
) -> None:
    """The `padding` id gets no row."""
    if client.is_detached:
        return
    client.versions[key] += 1
    for chunk in state_file.chunks(client.placements[key], len(rows)):
        own = np.arange(chunk.start, chunk.stop) if ids is None else ids[chunk]
        if isinstance(part := rows[chunk], Tensor):
            array = tensors.host_array(part, torch.float32)
        else:
            array = np.ascontiguousarray(part, np.float32)
        if padding is not None:
            own, array = own[own != padding], array[own != padding]
        state_file.write_rows(client, "write_rows", key, own, [array])


def delete_rows(client: Client, key: Key, ids: np.ndarray) -> None:
    client.placement(key).require_ids(ids)
    if not client.is_detached:
        client.versions[key] += 1
        state_file.write_rows(client, "delete_rows", key, ids, [])


def has_rows(client: Client, key: Key, ids: np.ndarray) -> np.ndarray:
    """A bool for each id."""
    placement, found = client.placements[key], np.empty(len(ids), np.bool_)
    for shard, own in zip(placement.shards, placement.positions(ids), strict=True):
        answers = np.empty(len(own), np.bool_)
        client.ask(shard, "has_rows", key, inputs=[ids[own]], outputs=[answers])
        found[own] = answers
    return found
