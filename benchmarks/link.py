"""Collectives between two hosts: network namespaces whose link is shaped to 1 Gbit/s. Needs root and sshd."""

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from functools import partial

from benchmarks.harness import duration, in_turns, print_table, torch_gloo

ELEMENTS = 1 << 24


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


def measure() -> None:
    import torch
    import torch.distributed as dist

    import gradwire as gw
    from benchmarks.workloads import WORKLOADS

    def compare(title: str, contenders: dict[str, Callable[[], object]]) -> None:
        times = in_turns(contenders, calls=1, turns=3, between=gw.barrier)
        baseline = next(iter(times))
        rows = [[name, duration(time), f"{times[baseline] / time:.2f}x"] for name, time in times.items()]
        if gw.rank() == 0:
            print_table([title, "Time", f"Speed over {baseline}"], rows)

    torch.set_num_threads(1)
    tensor, wide = torch.zeros(ELEMENTS), WORKLOADS["wide"]
    ours = partial(gw.allreduce_, tensor, "sum")
    with torch_gloo("eth0"):
        if gw.local_size() > 1:
            compare(
                "64 MB, two workers a host", {"flat Gloo": partial(dist.all_reduce, tensor), "gradwire": ours}
            )
            return
        compare("64 MB, one worker a host", {"a bare socket": bare_socket(tensor.nbytes), "gradwire": ours})
        steps = {
            "tuned DDP": wide.ddp(tuned=True),
            "shard=False": wide.gradwire(shard=False),
            "shard=True": wide.gradwire(shard=True),
            "shard=False, bf16": wide.gradwire(shard=False, compression="bf16"),
        }
        compare("The wide step", dict(steps))


def main() -> None:
    from tests.support.hosts import Network

    if "GRADWIRE_COORDINATOR" in os.environ:
        measure()
        return
    with Network(2, rate="1gbit") as network:
        network.start_sshd()
        for slots in (1, 2):
            launch = [
                "-m",
                "gradwire.cli",
                "run",
                "--hosts",
                f"host0:{slots},host1:{slots}",
                "-m",
                "benchmarks.link",
            ]
            subprocess.run(network[0].command(sys.executable, *launch), check=True)


if __name__ == "__main__":
    main()
