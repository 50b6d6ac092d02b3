"""What each of gradwire's workers runs. `versus_mxnet` mirrors `mxnet_side` call for call."""

from pathlib import Path

import torch

import gradwire as gw
from benchmarks.kv import workloads
from gradwire.collectives import world
from gradwire.job import Role


def dense(store: gw.kv.KVStore, turns: workloads.Turns, workload: str, first_key: int) -> float:
    shapes = workloads.dense_shapes(workload)
    keys = list(range(first_key, first_key + len(shapes)))
    values = [torch.ones(shape) for shape in shapes]
    outs = [torch.zeros(shape) for shape in shapes]
    store.init(keys, outs)

    def push_then_pull(_: int) -> None:
        store.push(keys, values)
        store.pull(keys, out=outs)

    return turns.seconds_per_step(push_then_pull, workloads.STEPS[workload])


def sparse(store: gw.kv.KVStore, turns: workloads.Turns, key: int) -> float:
    shape = (workloads.TABLE_ROWS, workloads.TABLE_DIM)
    store.init(key, torch.ones(shape))
    store.set_optimizer(gw.kv.optimizer("adam"))
    ids = [torch.from_numpy(batch) for batch in workloads.id_batches(store.rank)]
    gradients = [
        torch.sparse_coo_tensor(
            rows[None], torch.full((len(rows), shape[1]), 0.01), shape, check_invariants=True
        ).coalesce()
        for rows in map(torch.unique, ids)
    ]

    def step(index: int) -> None:
        store.row_sparse_pull(key, row_ids=ids[index % len(ids)])
        store.push(key, gradients[index % len(ids)])

    return turns.seconds_per_step(step, workloads.STEPS["sparse"])


def versus_mxnet(name: str, chosen: list[str]) -> dict[str, float]:
    store = gw.kv.create(name)
    turns = workloads.Turns(store.rank, store.barrier)
    results = {
        workload: sparse(store, turns, 100 * index)
        if workload == "sparse"
        else dense(store, turns, workload, 100 * index)
        for index, workload in enumerate(chosen)
    }
    turns.finish()
    return results


def peak_bytes(pid: int | str) -> int:
    line = next(
        line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if line.startswith("VmHWM")
    )
    return int(line.split()[1]) * 1024


def at_scale(rows: int) -> tuple[float, int, int]:
    """An Embedding's step time, and the peak memory of this worker and of the server."""
    table = gw.kv.Embedding(rows, workloads.TABLE_DIM, optimizer=gw.kv.optimizer("adam"))
    turns = workloads.Turns(gw.rank(), table.store.barrier)
    # State takes memory only once it is written, and a long run writes all of it.
    for first in range(0, rows, 2 * workloads.IDS_PER_STEP):
        table(
            torch.arange(first, min(first + 2 * workloads.IDS_PER_STEP, rows))[gw.rank() :: 2]
        ).sum().backward()
    ids = [torch.from_numpy(batch) for batch in workloads.id_batches(gw.rank(), rows)]
    gradient = torch.full((workloads.IDS_PER_STEP, workloads.TABLE_DIM), 0.01)
    seconds = turns.seconds_per_step(lambda index: table(ids[index % len(ids)]).backward(gradient), 40)
    turns.finish()
    server = world.current().member.members(Role.SERVER)[0]
    return seconds, peak_bytes("self"), peak_bytes(server.pid)
