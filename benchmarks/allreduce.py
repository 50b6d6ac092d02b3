"""An in-place float32 sum on two ranks of one thread each, beside torch's Gloo and Open MPI.

Needs Debian's openmpi-bin, and mpi4py. It starts itself under mpirun, so that all three share processes.
"""

import os
import subprocess
import sys
from functools import partial

from benchmarks.harness import duration, in_turns, print_table, torch_gloo

SIZES = {"4 KB": (1 << 10, 500), "1 MB": (1 << 18, 100), "64 MB": (1 << 24, 3)}


def measure() -> None:
    import torch
    import torch.distributed as dist
    from mpi4py import MPI

    import gradwire as gw

    torch.set_num_threads(1)
    rows = []
    with torch_gloo():
        for label, (count, calls) in SIZES.items():
            tensor = torch.zeros(count)
            contenders = {
                "Gloo": partial(dist.all_reduce, tensor),
                "Open MPI": partial(MPI.COMM_WORLD.Allreduce, MPI.IN_PLACE, tensor.numpy()),
                "gradwire": partial(gw.allreduce_, tensor, "sum"),
            }
            times = in_turns(contenders, calls=calls, turns=7, between=gw.barrier)
            ratios = [f"{times[peer] / times['gradwire']:.2f}x" for peer in ("Gloo", "Open MPI")]
            rows.append([label, *map(duration, times.values()), *ratios])
    if gw.rank() == 0:
        print_table(["Allreduce", *contenders, "Speed over Gloo's", "Over Open MPI's"], rows)


def main() -> None:
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        measure()
        return
    as_root = ["--allow-run-as-root"] if os.geteuid() == 0 else []
    one_host = ["--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"]
    # Unbound, as under every other launcher: binding would confine Gloo's threads to their rank's core.
    command = ["mpirun", *as_root, *one_host, "--bind-to", "none", "-n", "2"]
    sys.exit(subprocess.call([*command, sys.executable, "-m", "benchmarks.allreduce"]))


if __name__ == "__main__":
    main()
