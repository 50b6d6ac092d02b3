"""The coordinator in a process of its own, for jobs that have no launcher to run it.

A thread of worker 0 would not do. Worker 0 may wait for its peers in a call that holds Python's global
lock, such as MPI_Init, while they wait for the coordinator.
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping

from gradwire.errors import Error
from gradwire.job import Role
from gradwire.job.roles import main_command
from gradwire.membership.coordinator.server import Coordinator
from gradwire.membership.status import advertised, withdraw
from gradwire.wire import Endpoint

_POLL_S = 0.2


class CoordinatorProcess:
    """Unless it is closed, the process outlives its parent for as long as any member is connected."""

    def __init__(self, secret: bytes, counts: Mapping[Role, int], address: str) -> None:
        # It shares no stream with us, because mpirun and srun wait until a task's streams have closed.
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(main_command(__name__), stdin=pipe, stdout=pipe, stderr=pipe)
        stdin, stdout, stderr = self._process.stdin, self._process.stdout, self._process.stderr
        assert stdin and stdout and stderr
        with stdout, stderr:
            with stdin:
                setup = {"secret": secret.hex(), "counts": counts, "address": address, "parent": os.getpid()}
                setup["command"] = sys.orig_argv
                stdin.write(json.dumps(setup).encode())
            if not (answer := stdout.readline()):
                raise Error(f"the coordinator did not start:\n{stderr.read().decode(errors='replace')}")
        self.endpoint = Endpoint(*json.loads(answer))

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        withdraw(self._process.pid)


def main() -> None:
    setup = json.load(sys.stdin)
    counts = {Role(role): count for role, count in setup["counts"].items()}
    secret = bytes.fromhex(setup["secret"])
    # Engines signal every process, and the workers need the coordinator for their last checkpoint.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with (
        Coordinator(secret, counts, address=setup["address"]) as coordinator,
        advertised(coordinator.endpoint, secret, setup["command"]),
    ):
        print(json.dumps(coordinator.endpoint), flush=True)
        while os.getppid() == setup["parent"] or (
            coordinator.silences_s() and not coordinator.ended.is_set()
        ):
            time.sleep(_POLL_S)
