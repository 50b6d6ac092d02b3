"""Collectives between two hosts: network namespaces whose link is shaped to 1 Gbit/s. Needs root and sshd."""

import argparse
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from benchmarks.harness import duration, in_turns, print_table, torch_gloo

ELEMENTS = 1 << 24
# The workers on each host, and the link's delay.
SETTINGS = {"single": (1, None), "pairs": (2, None), "delayed": (1, 0.002)}


def bare_socket(nbytes: int) -> Callable[[], None]:
    """Two hosts each send the other `nbytes`, which is the least that their allreduce can do."""
    import gradwire as gw

    with socket.create_server((socket.gethostbyname(socket.gethostname()), 0)) as server:
        address = gw.broadcast_object(server.getsockname())
        peer = server.accept()[0] if gw.rank() == 0 else socket.create_connection(address)
    outgoing, incoming = bytes(nbytes), bytearray(nbytes)

    def trade() -> None:
        sender = threading.Thread(target=peer.sendall, args=[outgoing])
        sender.start()
        if peer.recv_into(incoming, nbytes, socket.MSG_WAITALL) != nbytes:
            raise ConnectionError("the other host left")
        sender.join()

    return trade


def measure(setting: str, turns: int) -> None:
    import torch
    import torch.distributed as dist

    import gradwire as gw
    from benchmarks.workloads import MANY_BUCKETS, WORKLOADS, Step, Workload

    def compare(title: str, contenders: Mapping[str, Callable[[], object]], turns: int = turns) -> None:
        times = in_turns(contenders, calls=1, turns=turns, between=gw.barrier)
        baseline = next(iter(times))
        rows = [[name, duration(time), f"{times[baseline] / time:.2f}x"] for name, time in times.items()]
        if gw.rank() == 0:
            print_table([title, "Time", f"Speed over {baseline}"], rows)

    def steps(workload: Workload) -> dict[str, Step]:
        ours = {f"shard={shard}": workload.gradwire(shard=shard) for shard in (False, True)}
        return {"tuned DDP": workload.ddp(tuned=True), **ours}

    torch.set_num_threads(1)
    tensor, wide = torch.zeros(ELEMENTS), WORKLOADS["wide"]
    ours = partial(gw.allreduce_, tensor, "sum")
    with torch_gloo("eth0"):
        if setting == "single":
            compare(
                "64 MB, one worker a host", {"a bare socket": bare_socket(tensor.nbytes), "gradwire": ours}, 3
            )
            compressed = wide.gradwire(shard=False, compression="bf16")
            compare("The wide step", steps(wide) | {"shard=False, bf16": compressed})
        elif setting == "pairs":
            flat = partial(dist.all_reduce, tensor)
            compare("64 MB, two workers a host", {"flat Gloo": flat, "gradwire": ours}, 3)
            compare("The wide step, two workers a host", steps(wide))
        else:
            few = replace(MANY_BUCKETS, bucket_mb=None).ddp(tuned=True)
            compare("32 buckets, 2 ms each way", steps(MANY_BUCKETS) | {"tuned DDP, its own buckets": few})


def main() -> None:
    from tests.support.hosts import Network

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", default=list(SETTINGS), help=", ".join(SETTINGS))
    parser.add_argument("--turns", type=int, default=9)
    args = parser.parse_args()
    if "GRADWIRE_COORDINATOR" in os.environ:
        measure(args.settings[0], args.turns)
        return
    for setting in args.settings:
        slots, delay_s = SETTINGS[setting]
        with Network(2, rate="1gbit", delay_s=delay_s) as network:
            network.start_sshd()
            launch = [sys.executable, "-m", "gradwire.cli", "run", "--hosts", f"host0:{slots},host1:{slots}"]
            script = ["-m", "benchmarks.link", setting, "--turns", args.turns]
            subprocess.run(network[0].command(*launch, *script), check=True)


if __name__ == "__main__":
    main()
