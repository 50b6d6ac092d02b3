"""What a process does in a job."""

import sys
from enum import Enum


class Role(str, Enum):
    """Ranks count from 0 within each role."""

    WORKER = "worker"
    SERVER = "server"
    FEEDER = "feeder"

    def __str__(self) -> str:
        return self.value


# Servers and feeders never run the user's script, whoever starts them.
ROLE_MODULES = {Role.SERVER: "gradwire.kv.server", Role.FEEDER: "gradwire.feed.feeder"}


def label(role: Role | str, rank: int) -> str:
    """How messages name a process, as in "worker 1"."""
    return f"{role} {rank}" if rank >= 0 else f"a {role}"


def main_command(module: str, python: str = sys.executable) -> list[str]:
    """Runs a module's `main` without the working folder on the path, where a user may have a `signal.py`."""
    return [
        python,
        "-c",
        f"import sys; sys.path[:] = filter(None, sys.path); from {module} import main; main()",
    ]
