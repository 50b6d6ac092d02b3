"""Keeps a Trainer's parameters equal to the store's, pulling only the changed rows of the sparse ones."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from gradwire.kv.client.batching import round_trip
from gradwire.kv.client.client import RowQuery
from gradwire.kv.store.sharded import ShardedStore


class ChangedRows:
    """Each mark is taken before the pull that it stands for. So a row that changes in between, as one may
    under `dist_async`, is pulled again, and none is missed."""

    def __init__(self) -> None:
        # Of each key that has had a sparse gradient, by shard. Where there is none, the parameter may differ.
        self._marks: dict[int, dict[int, int]] = {}

    def __contains__(self, key: int) -> bool:
        return key in self._marks

    def forget(self, keys: Iterable[int]) -> None:
        """Call it for the parameters that anything but `pull` has written."""
        for key in keys:
            self._marks.get(key, {}).clear()

    def pull(self, store: ShardedStore, params: Mapping[int, Tensor]) -> None:
        """Call it inside a `StoreCall`."""
        for key, param in params.items():
            if param.grad is not None and param.grad.is_sparse:
                self._marks.setdefault(key, {})
        changes = {key: self._ask(store, key) for key in params if key in self._marks}
        queries = [RowQuery(key, ids) for key, (_, ids) in changes.items() if ids is not None]
        by_rows = {query.key for query in queries}
        store.pull_into({key: [param] for key, param in params.items() if key not in by_rows})
        with torch.no_grad():
            for query, rows in zip(queries, store.client.pull_rows(queries), strict=True):
                param = params[int(query.key)]
                param.index_copy_(
                    0, torch.from_numpy(query.ids).to(param.device), torch.from_numpy(rows).to(param)
                )
        self._marks.update({key: marks for key, (marks, _) in changes.items()})

    def _ask(self, store: ShardedStore, key: int) -> tuple[dict[int, int], np.ndarray | None]:
        """New marks, and the ids that have changed since the old ones, or None for all."""
        links, shards = store.client.links, store.client.placements[key].shards
        frames = [(links[s], ("changed_ids", (key, self._marks[key].get(s)), (), (), True)) for s in shards]
        marks, listed = zip(*round_trip(frames), strict=True)
        ids = None if None in listed else np.concatenate([np.frombuffer(raw, np.int64) for raw in listed])
        return dict(zip(shards, marks, strict=True)), ids
