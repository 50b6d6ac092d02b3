"""What an agent says to its fork server and to its spares, each over a socket pair of its own.

A fork server names an `obstacle`, or none. The agent then sends a worker's own `variables` and `spare`, with
its three streams and a new pair's end. On that pair the child gives its `pid`, and starts when it hears "go".

A spare says what it `needs` when it starts to wait. The agent gives it its place as `variables`, with the
keyboard if that place has it.
"""

import json
import re
import socket
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from gradwire.job.roles import main_command
from gradwire.job.torchrun import PLACE_VARIABLES

FORK_SERVER, SPARE, SPARE_WITH_DEVICE = "fork-server", "spare", "spare-with-device"

_MAX_MESSAGE_BYTES = 64 << 10


def python_program(command: Sequence[str], own_python: str = "") -> list[str] | None:
    """`[script, ...]` or `["-m", module, ...]`, if the command gives Python that and nothing else."""
    python, *words = command
    words = words[1:] if words[:1] == ["-u"] else words  # workers' output is unbuffered anyway
    is_python = python == own_python or re.fullmatch(r"python[0-9.]*", PurePath(python).name)
    is_program = words and (words[0].endswith(".py") or (words[0] == "-m" and len(words) > 1))
    return words if is_python and is_program else None


def standby_command(command: Sequence[str], kind: str, descriptor: int) -> list[str]:
    program = python_program(command, command[0]) or ()
    return [*main_command("gradwire.launch.standby.main", command[0]), kind, str(descriptor), *program]


def own_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Those in which the workers of one host may differ."""
    return {
        name: environment[name]
        for name in environment
        if name in PLACE_VARIABLES or name.startswith(("GRADWIRE_", "TORCHELASTIC_"))
    }


def pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def send(channel: socket.socket, message: Any, descriptors: Sequence[int] = ()) -> None:
    socket.send_fds(channel, [json.dumps(message).encode()], descriptors)


def receive(channel: socket.socket) -> tuple[Any, list[int]]:
    """Raises `ConnectionError` once the other side has ended."""
    data, descriptors, _, _ = socket.recv_fds(channel, _MAX_MESSAGE_BYTES, 4)
    if not data:
        raise ConnectionError("the other side has ended")
    return json.loads(data), descriptors
