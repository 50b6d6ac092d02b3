"""Calls of any number of tables at once: pulls their rows, makes the outputs, and hands back gradients."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradwire.collectives import eager
from gradwire.kv.client.client import pull_rows
from gradwire.kv.embedding.lookups import Batch, TableLookups, push_own, start_fetch
from gradwire.kv.embedding.pooling import Bags, Pooling, pool_with_gradients
from gradwire.kv.store import tensors
from gradwire.kv.store.interface import calling_all
from gradwire.runtime.backward import after_whole_backward
from gradwire.runtime.step import RowGradient


class Feature(NamedTuple):
    """One call of a table."""

    table: TableLookups
    pooling: Pooling
    training: bool

    @property
    def ids(self) -> Tensor:
        return self.pooling.ids


@eager
def look_up(features: Sequence[Feature], operation: str) -> list[Tensor]:
    """Each feature's output. Those that share a table share its rows."""
    with calling_all([feature.table.store for feature in features], operation):
        ids = [feature.table.checked_ids(feature.ids) for feature in features]
        by_table = _by_table(zip([feature.table for feature in features], ids, strict=True))
        batches = {table: table.take_batch(_joined(own)) for table, own in by_table.items()}
        arrays = {table: table.prefetched_rows(batch) for table, batch in batches.items()}
        missing = [table for table, array in arrays.items() if array is None]
        queries = [(table.store.client, batches[table].query(table.state_arrays())) for table in missing]
        arrays.update(zip(missing, pull_rows(queries), strict=True))
    starts, positions = dict.fromkeys(batches, 0), []
    for (table, _, _), own in zip(features, ids, strict=True):
        positions.append(batches[table].distinct[1][starts[table] : starts[table] + len(own)])
        starts[table] += len(own)
    return _Outputs(batches).make(features, arrays, positions)


@eager
def prefetch(features: Sequence[tuple[TableLookups, Tensor]], operation: str) -> None:
    if features:
        with calling_all([table.store for table, _ in features], operation):
            by_table = _by_table([(table, table.checked_ids(ids)) for table, ids in features])
            batches = [table.expect(np.concatenate(own)) for table, own in by_table.items()]  # a copy
            start_fetch([batch for batch in batches if batch is not None])


class _Outputs:
    """Makes the outputs of one lookup, and brings their gradients back to the tables."""

    def __init__(self, batches: dict[TableLookups, Batch]) -> None:
        self._ids = {table: batch.distinct[0] for table, batch in batches.items()}
        self._training: dict[TableLookups, bool] = {}
        self._fused: list[TableLookups] = []  # the table of each output that the kernels made
        self._collected: dict[TableLookups, None] = {}

    def make(
        self, features: Sequence[Feature], rows: dict[TableLookups, Any], positions: Sequence[np.ndarray]
    ) -> list[Tensor]:
        outputs: dict[int, Tensor] = {}
        fused: dict[int, tuple[Bags, np.ndarray]] = {}
        leaves: dict[TableLookups, Tensor] = {}
        for place, ((table, pooling, training), own) in enumerate(zip(features, positions, strict=True)):
            self._training[table] = training
            learns = table.expect_gradient()
            if not pooling.suits_kernels:
                device = pooling.ids.device
                if table not in leaves:
                    leaves[table] = torch.from_numpy(rows[table]).to(device).requires_grad_(learns)
                    if learns:
                        leaves[table].register_post_accumulate_grad_hook(partial(self._from_leaf, table))
                outputs[place] = pooling.in_torch(leaves[table].to(device), own)
                continue
            bags = pooling.for_kernels(own, table.padding is not None)
            if learns:
                fused[place] = bags, rows[table]
                self._fused.append(table)
            else:
                outputs[place] = bags.pool(rows[table])
        if fused:
            outputs.update(
                zip(fused, pool_with_gradients([*fused.values()], self._from_kernels), strict=True)
            )
        return [outputs[place] for place in range(len(features))]

    def _from_leaf(self, table: TableLookups, leaf: Tensor) -> None:
        gradient, leaf.grad = leaf.grad, None
        if gradient is not None:
            self._deliver({table: tensors.host_array(gradient, torch.float32)})

    def _from_kernels(self, gradients: list[np.ndarray | None]) -> None:
        totals: dict[TableLookups, np.ndarray] = {}
        for table, gradient in zip(reversed(self._fused), reversed(gradients), strict=True):  # as torch adds
            if gradient is not None and (total := totals.setdefault(table, gradient)) is not gradient:
                total += gradient
        self._deliver(totals)

    def _deliver(self, gradients: dict[TableLookups, np.ndarray]) -> None:
        for table, rows in gradients.items():
            if table.collect(RowGradient(self._ids[table], rows), self._training[table]):
                self._collected[table] = None
        if self._collected:  # a table may be looked up several times, and one pass must be one update
            after_whole_backward(self._finish_backward)

    def _finish_backward(self) -> None:
        tables, self._collected = self._collected, {}
        push_own([table for table in tables if table.finish_backward()])


def _by_table(features: Iterable[tuple[TableLookups, np.ndarray]]) -> dict[TableLookups, list[np.ndarray]]:
    by_table = defaultdict(list)
    for table, ids in features:
        by_table[table].append(ids)
    return by_table


def _joined(arrays: list[np.ndarray]) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
