"""The launcher's line to the agent on one host."""

import contextlib
import os
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Protocol

from gradwire.errors import Error
from gradwire.job.roles import main_command
from gradwire.runtime.threads import Background

_CLOSE_TIMEOUT_S = 10.0


class AgentLink(Protocol):
    def send(self, line: bytes) -> None:
        """Thread-safe. Does nothing once the link has ended, which `lines` shows."""

    def lines(self) -> Iterator[bytes]:
        """What the agent writes, until the link ends. For one thread."""

    def explain_end(self) -> str:
        """Why `lines` ended."""

    def close(self) -> None:
        """End the link, which makes the agent kill its processes. May be repeated."""

    def abort(self) -> None:
        """`close`, for a host that does not answer: wait for nothing."""


def agent_command(python: str = sys.executable) -> list[str]:
    return main_command("gradwire.launch.agent.main", python)


class PipeLink:
    """The standard streams of an agent, or of a program such as ssh that runs one."""

    def __init__(
        self, command: Sequence[str], *, pass_fds: Sequence[int] = (), without: Sequence[str] = ()
    ) -> None:
        """`without` names variables that the program is not to inherit."""
        self._program = command[0]
        self._lock = threading.Lock()
        self._complaints: deque[bytes] = deque(maxlen=8)
        try:
            # A session of its own keeps Ctrl-C away: the launcher decides how the job stops.
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=pass_fds,
                env={name: value for name, value in os.environ.items() if name not in without},
                start_new_session=True,
            )
        except OSError as error:
            raise Error(f"cannot run {command[0]}: {error.strerror}; check that it is installed") from None
        self._stderr_reader = Background("agent-stderr", self._collect_complaints)

    def _collect_complaints(self) -> None:
        assert self._process.stderr is not None
        with self._process.stderr as stderr:
            self._complaints.extend(stderr)

    def send(self, line: bytes) -> None:
        assert self._process.stdin is not None
        with self._lock, contextlib.suppress(OSError, ValueError):
            self._process.stdin.write(line)
            self._process.stdin.flush()

    def lines(self) -> Iterator[bytes]:
        assert self._process.stdout is not None
        with self._process.stdout as stdout:
            yield from stdout

    def explain_end(self) -> str:
        self._stderr_reader.join(2)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=2)
        said = b"".join(self._complaints).decode(errors="replace").strip()
        return f"{self._program} ended with status {self._process.returncode}" + (f": {said}" if said else "")

    def close(self) -> None:
        assert self._process.stdin is not None
        # A sender that is stuck on a dead connection holds the lock until the program is gone.
        if self._lock.acquire(timeout=1):
            with contextlib.suppress(OSError):
                self._process.stdin.close()
            self._lock.release()
        try:
            self._process.wait(_CLOSE_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def abort(self) -> None:
        self._process.kill()
