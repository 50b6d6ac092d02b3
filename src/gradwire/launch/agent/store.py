"""The agent's hold on torch's store, through which `torch.distributed` finds the other workers.

torch listens on every interface unless it is given a socket, and costs seconds to import. So the agent
listens, on the job's own address, and starts a process that serves the socket only once somebody connects.
The first callers wait in the kernel's queue meanwhile. A script that never calls costs nothing.
"""

import os
import selectors
import socket
import subprocess
from collections.abc import Callable

from gradwire.job.roles import main_command

_EMPTYING_TIMEOUT_S = 1.0


class TorchStore:
    """`port` is this agent's for life, so no other job can take it, even between two stores."""

    def __init__(
        self,
        selector: selectors.BaseSelector,
        prepare_child: Callable[[], None],
        on_failure: Callable[[str], None],
    ) -> None:
        self._selector, self._prepare_child, self._on_failure = selector, prepare_child, on_failure
        # It never listens. With SO_REUSEADDR, a listener that asks for this very port may share it.
        self._reservation = socket.socket()
        self._reservation.bind(("", 0))
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.port: int = self._reservation.getsockname()[1]
        self._listener: socket.socket | None = None
        self._server: subprocess.Popen[bytes] | None = None

    def open(self, address: str) -> None:
        """Offers an empty store, in the place of any earlier one."""
        if self._server is not None and self._empty():  # an agent's address never changes
            return
        self.close()
        self._listener = socket.create_server((address, self.port), backlog=socket.SOMAXCONN)
        self._selector.register(self._listener, selectors.EVENT_READ, self._serve)

    def close(self) -> None:
        self._stop_listening()
        if self._server is not None:
            self._server.kill()
            self._server.wait()
            self._forget_server()

    def note_exit(self, pid: int, returncode: int) -> None:
        """For a child that the agent has reaped. It may be the server, which must not end."""
        if self._server is None or self._server.pid != pid:
            return
        self._server.returncode = returncode
        self._complaints.seek(0)
        last_lines = self._complaints.read().decode(errors="replace").strip().splitlines()[-1:]
        self._forget_server()
        ending = f"the process that serves torch's store ended with status {returncode}"
        self._on_failure(": ".join([ending, *last_lines]))

    def _empty(self) -> bool:
        """A new server would keep a restarted job waiting while it imports torch."""
        try:
            self._line.send(b"!")
            return bool(self._line.recv(1))
        except OSError:
            return False

    def _serve(self) -> None:
        if self._listener is None:  # closed since the selector reported it
            return
        from tempfile import TemporaryFile  # most jobs never get here

        self._line, theirs = socket.socketpair()
        self._line.settimeout(_EMPTYING_TIMEOUT_S)
        try:
            self._complaints = TemporaryFile()  # noqa: SIM115
            self._server = subprocess.Popen(
                [*main_command("gradwire.launch.torchrun.store_server"), str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env={**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
                stdin=self._listener.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=self._complaints,
                preexec_fn=self._prepare_child,
            )
        except OSError as error:
            self._on_failure(f"the process that serves torch's store could not be started: {error}")
        theirs.close()
        self._stop_listening()

    def _stop_listening(self) -> None:
        if self._listener is not None:
            self._selector.unregister(self._listener)
            self._listener.close()
            self._listener = None

    def _forget_server(self) -> None:
        self._server = None
        self._complaints.close()
        self._line.close()
