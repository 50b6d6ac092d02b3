"""The process that serves torch's store, on the listening socket that is its standard input."""

import os
import signal
import socket

from torch.distributed import TCPStore


def main() -> None:
    listener = socket.socket(fileno=os.dup(0))
    address, port = listener.getsockname()
    _store = TCPStore(
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    while True:  # the store has a thread of its own, and the agent ends this process
        signal.pause()
