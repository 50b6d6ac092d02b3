"""One process of an MXNet cluster, run by MXNet's own Python: mxnet_side.py STORE WORKLOAD...

Importing mxnet runs the scheduler or the server when DMLC_ROLE says so.
"""

import sys

import mxnet as mx
import numpy as np
import workloads


def settle(store: mx.kv.KVStore) -> None:
    mx.nd.waitall()
    store._barrier()


def dense(store: mx.kv.KVStore, turns: workloads.Turns, workload: str, first_key: int) -> float:
    shapes = workloads.dense_shapes(workload)
    keys = list(range(first_key, first_key + len(shapes)))
    values = [mx.nd.ones(shape) for shape in shapes]
    outs = [mx.nd.zeros(shape) for shape in shapes]
    store.init(keys, outs)

    def push_then_pull(_: int) -> None:
        store.push(keys, values)
        store.pull(keys, out=outs)
        mx.nd.waitall()

    return turns.seconds_per_step(push_then_pull, workloads.STEPS[workload])


def sparse(store: mx.kv.KVStore, turns: workloads.Turns, key: int) -> float:
    shape = (workloads.TABLE_ROWS, workloads.TABLE_DIM)
    store.init(key, mx.nd.ones(shape).tostype("row_sparse"))
    store.set_optimizer(mx.optimizer.Adam(lazy_update=True))
    settle(store)
    batches = workloads.id_batches(store.rank)
    ids = [mx.nd.array(batch, dtype="int64") for batch in batches]
    gradients = [
        mx.nd.sparse.row_sparse_array((np.full((len(rows), shape[1]), 0.01, "float32"), rows), shape=shape)
        for rows in map(np.unique, batches)
    ]
    out = mx.nd.sparse.zeros("row_sparse", shape)

    def step(index: int) -> None:
        store.row_sparse_pull(key, out=out, row_ids=ids[index % len(ids)])
        out.wait_to_read()
        store.push(key, gradients[index % len(ids)])

    return turns.seconds_per_step(step, workloads.STEPS["sparse"])


def main(name: str, *chosen: str) -> None:
    store = mx.kv.create(name)
    turns = workloads.Turns(store.rank, lambda: settle(store))
    results = {
        workload: sparse(store, turns, 100 * index)
        if workload == "sparse"
        else dense(store, turns, workload, 100 * index)
        for index, workload in enumerate(chosen)
    }
    turns.finish()
    if store.rank == 0:
        workloads.report(results)


if __name__ == "__main__":
    main(*sys.argv[1:])
