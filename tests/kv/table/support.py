"""Tables without a shard around them."""

import numpy as np

from gradwire.kv import optimizer
from gradwire.kv.optimizers import UpdateSchedule
from gradwire.kv.placement import KeyPlacement, KeySpec
from gradwire.kv.table.factory import new_table

DIM = 3
ADAM, ROW_WISE, SGD = (
    UpdateSchedule(optimizer(name, learning_rate=1)).rule() for name in ("adam", "rowwise_adagrad", "sgd")
)


def fixed(rows, key="fixed"):
    return KeySpec(key, (rows, DIM), "float32", True, 0, (1, 1.0))


def growing(key="growing", **bounds):
    return KeySpec(key, (0, DIM), "float32", True, 1 << 16, (2, 1.0), **bounds)


def make(spec, part=0, parts=1):
    return new_table(KeyPlacement(spec, parts), part)


def owned(table, ids):
    return table.placement.positions(ids)[table.part]


def update(table, ids, rule=SGD):
    """A row's gradient depends on its id alone. The table takes the ids that it owns."""
    ids = np.asarray(ids, np.int64)
    ids = ids[owned(table, ids)]
    rows = np.sin(np.add.outer(ids % 1000, np.arange(DIM))).astype(np.float32)
    table.apply([table.term(ids, rows, rule.kernel)], rule)


def held(table):
    return sorted(table.ids(0, table.count).tolist())


def rows_of(table):
    """By id, since slots may differ."""
    columns = (table.weight, *table.state, *table.labels)
    ids = table.ids(0, table.count).tolist()
    return {row_id: b"".join(column[slot].tobytes() for column in columns) for slot, row_id in enumerate(ids)}


def snapshot(table):
    waiting = table.candidates and rows_of(table.candidates)
    return table.kernel, table.steps, table.tally, rows_of(table), waiting
