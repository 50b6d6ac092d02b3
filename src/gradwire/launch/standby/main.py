"""Starts a fork server or a spare, and runs the script in whichever process becomes a worker."""

import os
import socket
import sys

from gradwire.launch.standby import protocol, spare
from gradwire.launch.standby.fork_server import ForkServer
from gradwire.launch.standby.program import Program


def main() -> None:
    _, kind, descriptor, *words = sys.argv
    os.set_inheritable(int(descriptor), False)
    channel, program = socket.socket(fileno=int(descriptor)), Program(words)
    if kind == protocol.FORK_SERVER:
        ForkServer(channel, program).run()
    else:
        spare.begin(channel, kind)
    program.run()
