"""python -m benchmarks.kv [mxnet] [local] [scale]

Two workers and one server on loopback, with one compute thread each. `install_mxnet.sh` installs the peer.
"""

import contextlib
import itertools
import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

import gradwire as gw
from benchmarks.harness import duration, in_turns, print_table
from benchmarks.kv import gradwire_side, workloads

PLAN = {"dist_sync": ["4kb", "resnet18", "sparse"], "dist_async": ["sparse"]}
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
MXNET_PYTHON = Path(os.environ.get("GRADWIRE_TOOLS", ".tools"), "mxnet", "bin", "python")


def in_a_ring(clusters: Sequence[Callable[[dict[str, str]], Any]]) -> list[Any]:
    """Runs all at once, each with the environment that makes it take turns with the others."""
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(clusters)) as threads:
        paths = [f"{folder}/{number}" for number in range(len(clusters))]
        for path in paths:
            os.mkfifo(path)
        with open(paths[0], "r+b", buffering=0) as first:
            first.write(b".")
            ring = [
                ONE_THREAD | {"KV_BENCHMARK_TURNS": json.dumps(pair)}
                for pair in itertools.pairwise([*paths, paths[0]])
            ]
            return list(threads.map(lambda cluster, variables: cluster(variables), clusters, ring))


def run_gradwire(work: Callable[[], Any], variables: dict[str, str], *, tcp: bool = False) -> Any:
    return gw.run(work, workers=2, servers=1, env=variables | {"GRADWIRE_FORCE_TCP": str(int(tcp))})[0]


def run_mxnet(store: str, chosen: list[str], variables: dict[str, str]) -> dict[str, float]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    cluster = {"PS_ROOT_URI": "127.0.0.1", "PS_ROOT_PORT": port, "NUM_WORKER": 2, "NUM_SERVER": 1}
    cluster |= {"NODE_HOST": "127.0.0.1", "INTERFACE": "lo"}
    environment = os.environ | variables | {f"DMLC_{name}": str(value) for name, value in cluster.items()}
    command = [MXNET_PYTHON, Path(__file__).with_name("mxnet_side.py"), store, *chosen]
    with contextlib.ExitStack() as stack:
        processes = []
        for role in ("worker", "worker", "server", "scheduler"):
            options = {"env": environment | {"DMLC_ROLE": role}, "stdout": subprocess.PIPE, "text": True}
            processes.append(stack.enter_context(subprocess.Popen(command, **options)))
            stack.callback(processes[-1].kill)
        output = "".join(process.communicate(timeout=120)[0] for process in processes)
    return json.loads(output.partition("RESULT")[2])


def versus_mxnet() -> None:
    if not MXNET_PYTHON.exists():
        sys.exit("MXNet is not installed: run benchmarks/kv/install_mxnet.sh")
    rows = []
    for store, chosen in PLAN.items():
        run_ours = partial(run_gradwire, partial(gradwire_side.versus_mxnet, store, chosen))
        peer, *ours = in_a_ring([partial(run_mxnet, store, chosen), run_ours, partial(run_ours, tcp=True)])
        for name, seconds in peer.items():
            cells = [f"{duration(own[name])} ({seconds / own[name]:.1f}x)" for own in ours]
            rows.append([store, name, duration(seconds), *cells])
    print_table(["store", "workload", "MXNet", "same host", "TCP forced"], rows)


def versus_torch() -> None:
    torch.set_num_threads(1)
    shape = workloads.TABLE_ROWS, workloads.TABLE_DIM
    gradient = torch.full((workloads.IDS_PER_STEP, shape[1]), 0.01)
    batches = itertools.cycle(map(torch.from_numpy, workloads.id_batches(0)))
    table = gw.kv.Embedding(*shape, "local", optimizer=gw.kv.optimizer("adam"))
    layer = torch.nn.Embedding(*shape, sparse=True)
    optimizer = torch.optim.SparseAdam(layer.parameters())

    def torch_step() -> None:
        optimizer.zero_grad()
        layer(next(batches)).backward(gradient)
        optimizer.step()

    times = in_turns({"torch": torch_step, "ours": lambda: table(next(batches)).backward(gradient)}, calls=40)
    ratio = f"{times['torch'] / times['ours']:.1f}x"
    print_table(
        ["nn.Embedding + SparseAdam", "gw.kv.Embedding, local", "ratio"],
        [[*map(duration, times.values()), ratio]],
    )


def at_scale() -> None:
    rows, counts = [], [workloads.TABLE_ROWS, 10 * workloads.TABLE_ROWS]
    results = in_a_ring([partial(run_gradwire, partial(gradwire_side.at_scale, count)) for count in counts])
    for count, (seconds, worker, server) in zip(counts, results, strict=True):
        held = 3 * 4 * count * workloads.TABLE_DIM
        megabytes = [f"{nbytes / 1e6:.0f} MB" for nbytes in (worker, server, held)]
        rows.append([f"{count:,}", duration(seconds), *megabytes, f"{server / held:.2f}"])
    print_table(["rows", "step", "worker's peak", "server's peak", "weights and state", "ratio"], rows)


PARTS = {"mxnet": versus_mxnet, "local": versus_torch, "scale": at_scale}

if __name__ == "__main__":
    if not set(sys.argv[1:]) <= PARTS.keys():
        sys.exit(__doc__)
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
