"""Saving and loading a model with its Adam state, beside `torch.save` and `torch.load`."""

import argparse
import ctypes
import os
import re
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

import gradwire as gw
from benchmarks.harness import duration, print_table

WIDTH = 2048
BYTES_PER_LAYER = 3 * 4 * WIDTH * (WIDTH + 1)  # weights and two moments

# Each of our rows, and the row of torch's that it is measured against.
PEERS = {
    "background save, first stall": "torch.save + fsync, first",
    "background save, later stalls": "torch.save + fsync",
    "foreground save": "torch.save + fsync",
    "state.load": "torch.load",
    "state.load, cold": "torch.load, cold",
}


def memory(field: str) -> int:
    match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return int(match[1]) << 10 if match else 0


def evict(folder: Path) -> None:
    """Drop these files, which have been synced, from the page cache."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def build(gigabytes: float, shard: bool) -> tuple[nn.Module, Any]:
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(round(gigabytes * 1e9 / BYTES_PER_LAYER))))
    optimizer = gw.DistributedOptimizer(torch.optim.Adam(model.parameters(), fused=True), model, shard=shard)
    model(torch.randn(2, WIDTH)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def measure(folder: Path, gigabytes: float, shard: bool, turns: int) -> dict[str, tuple[float, int]]:
    """Each row's median seconds, and the most that this rank's resident memory grew meanwhile."""
    model, optimizer = build(gigabytes, shard)
    state = gw.State(model=model, optimizer=optimizer)
    optimizer.consolidate()  # which torch.save needs, and is not charged for
    whole = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    seconds, growth = defaultdict(list), defaultdict(list)

    def timed(row: str, call: Callable[[], object]) -> None:
        if "load" in row:
            optimizer.state.clear()  # as in a process that has just started
        ctypes.CDLL(None).malloc_trim(0)  # or one row would be handed the pages of the row before
        gw.barrier()
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before, started = memory("VmRSS"), time.perf_counter()
        result = call()
        gw.barrier()
        seconds[row].append(time.perf_counter() - started)
        state.wait()
        growth[row].append(memory("VmHWM") - before)
        del result

    def torch_save() -> None:
        if gw.rank() == 0:
            with (folder / "torch.pt").open("wb") as file:
                torch.save(whole, file)
                file.flush()
                os.fsync(file.fileno())

    def torch_resume() -> None:
        loaded = torch.load(folder / "torch.pt")
        model.load_state_dict(loaded["model"])
        optimizer.load_state_dict(loaded["optimizer"])

    def save(*, background: bool) -> None:
        state.save(folder / "run", keep=1, background=background)

    for turn in range(turns + 1):
        if gw.rank() == 0:
            (folder / "torch.pt").unlink(missing_ok=True)
        timed("torch.save + fsync" if turn else "torch.save + fsync, first", torch_save)
        timed(f"background save, {'later stalls' if turn else 'first stall'}", lambda: save(background=True))
        if turn == turns:
            timed("foreground save", lambda: save(background=False))
    whole.clear()
    for _ in range(turns):
        timed("torch.load", lambda: torch.load(folder / "torch.pt"))
        timed("torch.load + load_state_dict", torch_resume)
        timed("state.load", lambda: state.load(folder / "run"))
    for _ in range(turns):
        evict(folder)
        timed("torch.load, cold", lambda: torch.load(folder / "torch.pt"))
        timed("state.load, cold", lambda: state.load(folder / "run"))
    return {row: (statistics.median(seconds[row]), max(growth[row])) for row in seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--shard", action="store_true", help="shard the optimizer")
    parser.add_argument("--gigabytes", type=float, default=1.0)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--folder", help="on the disk to measure; by default the system's temporary folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        by_rank = gw.run(
            lambda: measure(Path(folder), options.gigabytes, options.shard, options.turns),
            workers=options.workers,
        )
    rows = []
    for row, (seconds, _) in by_rank[0].items():
        ratio = f"{seconds / by_rank[0][PEERS[row]][0]:.2f} of {PEERS[row]}" if row in PEERS else ""
        rows.append(
            [row, duration(seconds), ratio, ", ".join(f"{rank[row][1] / 1e6:.0f}" for rank in by_rank)]
        )
    print_table(["", "time", "ratio", "extra MB, by rank"], rows)


if __name__ == "__main__":
    main()
