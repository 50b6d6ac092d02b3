"""The agent's hold on the processes that wait for a loss: its fork server, and its spares."""

import contextlib
import selectors
import socket
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from gradwire.launch.standby import protocol

_FORK_TIMEOUT_S = 2.0


@dataclass(frozen=True)
class Invocation:
    command: Sequence[str]
    cwd: str | None
    environment: Mapping[str, str]

    def shared(self) -> "Invocation":
        """What must be equal for one worker's imports to serve another."""
        own = protocol.own_variables(self.environment)
        return replace(self, environment={n: v for n, v in self.environment.items() if n not in own})

    def spawn(self, streams: Sequence[int], prepare: Callable[[], None], **options: Any) -> Any:
        return subprocess.Popen(
            self.command,
            cwd=self.cwd,
            env=self.environment,
            stdin=streams[0],
            stdout=streams[1],
            stderr=streams[2],
            start_new_session=True,
            preexec_fn=prepare,
            **options,
        )

    def spawn_standby(
        self, kind: str, streams: Sequence[int], prepare: Callable[[], None]
    ) -> tuple[subprocess.Popen[bytes], socket.socket]:
        ours, theirs = protocol.pair()
        with theirs:
            standby = replace(self, command=protocol.standby_command(self.command, kind, theirs.fileno()))
            return standby.spawn(streams, prepare, pass_fds=[theirs.fileno()]), ours


class ForkServerLink:
    """A server that is not ready, has ended or does not answer only costs time: `fork` then gives None."""

    def __init__(
        self, selector: selectors.BaseSelector, prepare: Callable[[], None], report: Callable[..., None]
    ) -> None:
        self._selector, self._prepare, self._report = selector, prepare, report
        self._served: Invocation | None = None
        self._server: subprocess.Popen[bytes] | None = None
        self._channel: socket.socket | None = None
        self._is_ready = False

    def prepare_for(self, invocation: Invocation) -> None:
        """Starts a server for workers like this one, unless that has been tried."""
        if invocation.shared() == self._served:
            return
        self.close()
        self._served = invocation.shared()
        with contextlib.suppress(OSError, ValueError):
            silent = [subprocess.DEVNULL] * 3
            self._server, channel = invocation.spawn_standby(protocol.FORK_SERVER, silent, self._prepare)
            self._selector.register(channel, selectors.EVENT_READ, partial(self._hear, channel))
            self._channel = channel
            self._report("preloading", is_under_way=True)

    def fork(
        self, invocation: Invocation, streams: Sequence[int], spare: str | None
    ) -> tuple[int, socket.socket] | None:
        """The new child of this process, which is running, and the line to it."""
        if self._channel is None or not self._is_ready or invocation.shared() != self._served:
            return None
        ours, theirs = protocol.pair()
        ours.settimeout(_FORK_TIMEOUT_S)
        request = {"variables": protocol.own_variables(invocation.environment), "spare": spare}
        try:
            with theirs:
                protocol.send(self._channel, request, [*streams, theirs.fileno()])
            pid = protocol.receive(ours)[0]["pid"]
            protocol.send(ours, "go")  # a child that answers too late never hears this, and exits
        except OSError:
            ours.close()
            self.close()
            return None
        return pid, ours

    def note_exit(self, pid: int, returncode: int) -> None:
        """For a child that the agent has reaped."""
        if self._server is not None and self._server.pid == pid:
            self._server.returncode = returncode
            self.close()

    def close(self) -> None:
        if self._channel is None or self._server is None:
            return
        self._selector.unregister(self._channel)
        self._channel.close()
        self._server.kill()
        self._server.wait()
        if self._is_ready:  # it did work, so the next worker may start another
            self._served = None
        self._channel, self._server, self._is_ready = None, None, False
        self._report("preloading", is_under_way=False)

    def _hear(self, channel: socket.socket) -> None:
        if channel is not self._channel:  # closed since the selector reported it
            return
        try:
            obstacle = protocol.receive(channel)[0]["obstacle"]
        except OSError:
            self.close()
        else:
            self._is_ready = obstacle is None
            self._report("preloading", is_under_way=False, obstacle=obstacle)


class SpareLink:
    """From a spare's start until it has its place, or has ended. It runs at low priority until it waits."""

    def __init__(
        self, selector: selectors.BaseSelector, pid: int, channel: socket.socket, on_wait: Callable[..., None]
    ) -> None:
        self._selector, self._pid, self._channel, self._on_wait = selector, pid, channel, on_wait
        self._is_low = False
        self._set_priority(is_low=True)
        selector.register(channel, selectors.EVENT_READ, self._hear)

    def place(self, environment: Mapping[str, str], stdin: int | None) -> None:
        """A spare that is still starting finds this when it first needs it."""
        self._set_priority(is_low=False)
        with contextlib.suppress(OSError):  # its exit is reported as any other
            message = {"variables": protocol.own_variables(environment)}
            protocol.send(self._channel, message, [] if stdin is None else [stdin])

    def close(self) -> None:
        if self._channel.fileno() >= 0:
            self._selector.unregister(self._channel)
            self._channel.close()

    def _hear(self) -> None:
        try:
            message, _ = protocol.receive(self._channel)
        except OSError:
            self.close()
        else:
            self._set_priority(is_low=False)
            self._on_wait(**message)

    def _set_priority(self, *, is_low: bool) -> None:
        from gradwire.launch.agent.priority import set_priority  # most jobs have no spares

        if is_low != self._is_low:
            self._is_low = is_low
            set_priority(self._pid, is_low=is_low)
