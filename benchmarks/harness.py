"""Times contenders in turns within one run, so that drift in the machine's speed hits all alike."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.table import Table, box


def in_turns(
    contenders: Mapping[str, Callable[[], object]],
    *,
    calls: int,
    turns: int = 5,
    between: Callable[[], object] = lambda: None,
    drain: Callable[[], object] = lambda: None,
) -> dict[str, float]:
    """Each contender's seconds per call: the median over its turns of the mean of `calls` calls.

    An untimed call opens each turn. `between` lines the ranks up before it. `drain` waits for queued work.
    """
    means: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(turns + 1):
        for name, call in contenders.items():
            between()
            call()
            drain()
            started = time.perf_counter()
            for _ in range(calls if turn else 2):  # the first turn only warms up
                call()
            drain()
            if turn:
                means[name].append((time.perf_counter() - started) / calls)
    return {name: statistics.median(values) for name, values in means.items()}


@contextmanager
def torch_gloo(interface: str = "lo", *, with_nccl: bool = False) -> Iterator[None]:
    """torch.distributed's default group among this job's workers, which share a file system."""
    import torch.distributed as dist

    import gradwire as gw

    os.environ["GLOO_SOCKET_IFNAME"] = interface
    with tempfile.TemporaryDirectory() as own_folder:
        store = dist.FileStore(os.path.join(gw.broadcast_object(own_folder), "store"), gw.size())
        backend = "cpu:gloo,cuda:nccl" if with_nccl else "gloo"
        dist.init_process_group(backend, store=store, rank=gw.rank(), world_size=gw.size())
        try:
            yield
        finally:
            dist.destroy_process_group()
            del store
        gw.barrier()


def duration(seconds: float) -> str:
    for unit, scale in (("us", 1e6), ("ms", 1e3)):
        if seconds * scale < 1000:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.3g} s"


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(*header, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*row)
    Console(width=200, color_system=None).print(table)
