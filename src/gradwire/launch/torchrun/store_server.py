"""The process that serves torch's store, on the listening socket that is its standard input."""

import os
import socket
import sys

from torch.distributed import TCPStore


def main() -> None:
    """Each byte from the agent asks for an empty store. The answer comes once the old one takes no calls."""
    listener, agent = socket.socket(fileno=os.dup(0)), socket.socket(fileno=int(sys.argv[1]))
    address, port = listener.getsockname()
    while True:
        store = TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=os.dup(0))
        if not agent.recv(1):  # the store has a thread of its own meanwhile
            return
        del store
        agent.send(b"!")
