"""What each worker of `gradwire bench` runs."""

import json
import sys
import time
from collections.abc import Callable, Iterator

import torch
from rich.console import Console
from rich.table import Table

import gradwire as gw
from gradwire.collectives import world

_SIZES = {"4 KB": 1 << 10, "1 MB": 1 << 18, "64 MB": 1 << 24}
_BATCH_SIZES = {"200 KB": 50_000, "16 MB": 1 << 22}
_TABLE_ROWS, _TABLE_WIDTH, _ROWS_PER_STEP = 100_000, 16, 10_000

# A name, one call, and the bytes that the call hands to each worker.
Measure = tuple[str, Callable[[], object], int]


class _Blanks(torch.utils.data.Dataset[torch.Tensor]):
    """Samples that cost almost nothing to make, so that what is timed is their delivery."""

    def __init__(self, elements: int) -> None:
        self._elements = elements

    def __len__(self) -> int:
        return 1 << 40

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.zeros(self._elements)


def _allreduces() -> Iterator[Measure]:
    for label, count in _SIZES.items():
        tensor = torch.zeros(count, device=gw.device())
        yield f"allreduce {label}", lambda tensor=tensor: gw.allreduce_(tensor), tensor.nbytes  # type: ignore[misc]


def _stores() -> Iterator[Measure]:
    store = gw.kv.create("dist_sync")
    for label, count in _SIZES.items():
        tensor = torch.zeros(count, device=gw.device())
        store.init(label, tensor)
        yield f"KVStore pushpull {label}", lambda k=label, t=tensor: store.pushpull(k, t), tensor.nbytes  # type: ignore[misc]
    store.init("table", torch.zeros(_TABLE_ROWS, _TABLE_WIDTH))
    ids = torch.randperm(_TABLE_ROWS)[:_ROWS_PER_STEP]
    nbytes = 4 * _ROWS_PER_STEP * _TABLE_WIDTH
    yield (
        f"KVStore pull of {_ROWS_PER_STEP:,} rows",
        lambda: store.row_sparse_pull("table", row_ids=ids),
        nbytes,
    )


def _feeds() -> Iterator[Measure]:
    for label, count in _BATCH_SIZES.items():
        feed = gw.Feed(_Blanks(count), batch_size=1)
        yield f"feed batch {label}", iter(feed).__next__, 4 * count
        feed.close()


def _seconds_per_call(call: Callable[[], object], budget_s: float) -> float:
    """The slowest worker's. All workers double their number of calls until that takes long enough."""
    call()
    calls = 1
    while True:
        gw.barrier()
        started = time.perf_counter()
        for _ in range(calls):
            call()
        if gw.device().type == "cuda":
            torch.cuda.synchronize()
        elapsed_s = float(gw.allreduce(torch.tensor(time.perf_counter() - started), "max"))
        if elapsed_s >= budget_s / 2:
            return elapsed_s / calls
        calls *= 2


def main(budget_s: float, as_json: bool) -> None:
    settings, results = world.current().settings, {}
    for measures in (_allreduces, _stores, _feeds):
        for name, call, nbytes in measures():
            seconds = _seconds_per_call(call, budget_s)
            results[name] = {"seconds": seconds, "bytes_per_second": nbytes / seconds}
    job = {"workers": settings.workers, "servers": settings.servers, "feeders": settings.feeders}
    if gw.rank() == 0 and as_json:
        print(json.dumps({**job, "device": gw.device().type, "measures": results}))
    elif gw.rank() == 0:
        title = ", ".join(f"{count} {role}" for role, count in job.items())
        table = Table("Measure", "Time (ms)", "MB/s for each worker", title=f"{title}, on {gw.device().type}")
        for name, result in results.items():
            table.add_row(name, f"{result['seconds'] * 1e3:.3f}", f"{result['bytes_per_second'] / 1e6:,.0f}")
        Console().print(table)


if __name__ == "__main__":
    main(float(sys.argv[1]), sys.argv[2] == "json")
