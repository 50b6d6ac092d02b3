"""A spare's line to its agent, on which it sleeps until it is given a lost worker's place."""

import os
import socket
import sys
import traceback
from functools import partial

from gradwire.launch.standby import environment, protocol
from gradwire.runtime.spare import spare

# Those that depend on which of a host's workers is lost.
_UNKNOWN_VARIABLES = frozenset(
    {"RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE"}
    | {f"GRADWIRE_{name}" for name in ("RANK", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE")}
)


def begin(channel: socket.socket, kind: str) -> None:
    spare.begin(partial(_wait, channel), has_device=kind == protocol.SPARE_WITH_DEVICE)
    names = _UNKNOWN_VARIABLES.intersection(os.environ)
    environment.watch(names, lambda name: spare.await_place(f"the variable {name}"))
    # A child, such as a DataLoader's, would keep the made-up rank for good.
    os.register_at_fork(before=partial(spare.await_place, "a fork"))


def _wait(channel: socket.socket, need: str) -> None:
    try:
        protocol.send(channel, {"needs": need, "line": _script_line()})
        message, descriptors = protocol.receive(channel)
    except OSError:
        os._exit(1)  # the agent has ended
    channel.close()
    environment.stop_watching()
    os.environ.update(message["variables"])
    for keyboard in descriptors:
        os.dup2(keyboard, 0)
        os.close(keyboard)


def _script_line() -> str | None:
    script = getattr(sys.modules["__main__"], "__file__", "")
    lines = [frame.lineno for frame in traceback.extract_stack() if frame.filename == script]
    return f"{os.path.basename(script)}:{lines[-1]}" if lines else None
