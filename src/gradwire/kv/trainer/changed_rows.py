"""Keeps a Trainer's parameters equal to the store's, pulling only the changed rows of the sparse ones."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from gradwire.kv.client.batching import round_trip
from gradwire.kv.client.client import RowQuery
from gradwire.kv.store.sharded import ShardedStore
from gradwire.runtime.torch_compat import sparse_indices

_ROWS_AT_ONCE = 1 << 14  # torch widens all that it sums


class ChangedRows:
    """Each mark is taken before the pull that it stands for. So a row that changes in between, as one may
    under `dist_async`, is pulled again, and none is missed.

    torch does not count writes through `.data`, and reading a whole sparse parameter would cost more than its
    step does. So each row keeps a sum from its last pull, and a step looks only at the rows that it uses.
    """

    def __init__(self) -> None:
        # Of each key that has had a sparse gradient, by shard. Where there is none, the parameter may differ.
        self._marks: dict[int, dict[int, int]] = {}
        self._sums: dict[int, Tensor] = {}

    def __contains__(self, key: int) -> bool:
        return key in self._marks

    def forget(self, keys: Iterable[int]) -> None:
        """Call it for the parameters that anything but `pull` has written."""
        for key in keys:
            self._marks.get(key, {}).clear()
            self._sums.pop(key, None)

    def was_edited(self, key: int, param: Tensor, *, anywhere: bool) -> bool:
        """In the rows of its gradient, or `anywhere`."""
        if key not in self._sums:
            return False
        if anywhere or (param.grad is not None and not param.grad.is_sparse):
            return self._differs(key, param, slice(None))
        return param.grad is not None and self._differs(key, param, sparse_indices(param.grad)[0])

    def pull(self, store: ShardedStore, params: Mapping[int, Tensor]) -> list[int]:
        """Call it inside a `StoreCall`. Gives the keys in which it has written over an edit."""
        for key, param in params.items():
            if param.grad is not None and param.grad.is_sparse:
                self._marks.setdefault(key, {})
        changes = {key: self._ask(store, key) for key in params if key in self._marks}
        queries = [RowQuery(key, ids) for key, (_, ids) in changes.items() if ids is not None]
        ids = {int(q.key): torch.from_numpy(q.ids).to(params[int(q.key)].device) for q in queries}
        lost = [key for key in changes if self._differs(key, params[key], ids.get(key, slice(None)))]
        store.pull_into({key: [param] for key, param in params.items() if key not in ids})
        self._sums.update({key: _row_sums(params[key]) for key in changes if key not in ids})
        with torch.no_grad():
            for key, pulled in zip(ids, store.client.pull_rows(queries), strict=True):
                params[key].index_copy_(0, ids[key], rows := torch.from_numpy(pulled).to(params[key]))
                self._sums[key].index_copy_(0, ids[key], _row_sums(rows))
        self._marks.update({key: marks for key, (marks, _) in changes.items()})
        return lost

    def _differs(self, key: int, param: Tensor, rows: Tensor | slice) -> bool:
        if (sums := self._sums.get(key)) is None:
            return False
        return sums.device != param.device or not torch.equal(_row_sums(param.detach()[rows]), sums[rows])

    def _ask(self, store: ShardedStore, key: int) -> tuple[dict[int, int], np.ndarray | None]:
        """New marks, and the ids that have changed since the old ones, or None for all."""
        links, shards = store.client.links, store.client.placements[key].shards
        frames = [(links[s], ("changed_ids", (key, self._marks[key].get(s)), (), (), True)) for s in shards]
        marks, listed = zip(*round_trip(frames), strict=True)
        ids = None if None in listed else np.concatenate([np.frombuffer(raw, np.int64) for raw in listed])
        return dict(zip(shards, marks, strict=True)), ids


def _row_sums(rows: Tensor) -> Tensor:
    """Of their bits, so that a NaN equals itself."""
    pieces = rows.detach().unsqueeze(-1).flatten(1).split(_ROWS_AT_ONCE)
    return torch.cat([piece.contiguous().view(torch.int16).sum(1, dtype=torch.int32) for piece in pieces])
