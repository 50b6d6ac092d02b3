"""Runs one host's processes for a launcher, and outlives it only to kill them.

Nothing is left behind: the end of input, which even a SIGKILL of the launcher causes, makes the agent
kill all its descendants. As a subreaper it inherits those that have left their parents, and the kernel
kills its children should the agent itself be killed.
"""

import contextlib
import fcntl
import os
import selectors
import signal
import socket
import struct
import subprocess
import sys
import termios
import time
import tty
from collections.abc import Callable
from functools import partial
from typing import Any

from gradwire._version import __version__
from gradwire.job import usable_cores
from gradwire.job.hosts import is_loopback
from gradwire.job.torchrun import INTERFACE_VARIABLES, LOOPBACK_INTERFACE, without_place
from gradwire.launch.agent.standby import ForkServerLink, Invocation, SpareLink
from gradwire.launch.agent.store import TorchStore
from gradwire.launch.parentage import adopt_orphans, die_with
from gradwire.launch.protocol import decode, encode
from gradwire.runtime import clock

_READ_BYTES = 64 << 10
_MAX_UNSENT_BYTES = 1 << 20
_EXIT_TIMEOUT_S = 5.0
_SITE_FOLDER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "torchrun", "site")


def _prepare_child(agent_pid: int, blocked_signals: list[int]) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, blocked_signals)
    die_with(agent_pid)


def _interface_defaults(address: str) -> dict[str, str]:
    """Left alone, Gloo listens wherever the host's name resolves to, and NCCL anywhere but on loopback."""
    if is_loopback(address):
        return dict.fromkeys(INTERFACE_VARIABLES, LOOPBACK_INTERFACE)
    from gradwire.membership.network import interface_of

    interface = interface_of(address)
    return {"GLOO_SOCKET_IFNAME": interface} if interface else {}


class Agent:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._children: dict[int, tuple[int, subprocess.Popen[bytes] | None]] = {}  # by pid
        self._spares: dict[int, SpareLink] = {}  # by id
        self._streams: dict[int, tuple[int, str]] = {}  # by descriptor
        self._requests = bytearray()
        self._unsent = bytearray()
        self._throttled = False
        self._running = True
        self._parent = os.getppid()
        self._last_request = time.monotonic()
        self._silence_limit_s: float | None = None
        # Workers need the store for their last checkpoint, when an engine sends SIGTERM to every process.
        self._store = TorchStore(
            self._selector,
            partial(_prepare_child, os.getpid(), [signal.SIGTERM]),
            lambda message: self._report("error", message=message),
        )
        self._fork_server = ForkServerLink(
            self._selector, partial(_prepare_child, os.getpid(), []), self._report
        )

    def run(self) -> None:
        adopt_orphans()
        woken, wake = os.pipe()
        os.set_blocking(wake, False)
        os.set_blocking(1, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: setattr(self, "_running", False))
        # Slurm and systemd signal every process. Ours get theirs too, and deserve time to act on it.
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_running", bool(self._children)))
        self._watch(0, self._read_requests)
        self._watch(woken, partial(os.read, woken, _READ_BYTES))
        self._report(
            "hello",
            version=__version__,
            hostname=os.uname().nodename,
            python=sys.executable,
            cores=usable_cores(),
            store_port=self._store.port,
        )
        try:
            while self._running and os.getppid() == self._parent and not self._launcher_is_silent():
                self._flush()
                for key, _ in self._selector.select(0.01 if self._unsent else 0.5):
                    key.data()
                self._reap()
        finally:
            self._store.close()
            self._fork_server.close()
            self._kill_descendants()
            deadline = time.monotonic() + _EXIT_TIMEOUT_S
            while self._flush() and time.monotonic() < deadline:
                time.sleep(0.01)

    def _launcher_is_silent(self) -> bool:
        limit_s = self._silence_limit_s
        return limit_s is not None and clock.since(self._last_request) > limit_s

    def _watch(self, descriptor: int, on_readable: Callable[[], object]) -> None:
        self._selector.register(descriptor, selectors.EVENT_READ, on_readable)

    def _report(self, kind: str, **fields: Any) -> None:
        self._unsent += encode(kind, **fields)

    def _flush(self) -> bool:
        """Never blocks, so requests are obeyed while the launcher's output is stuck. True if some is left."""
        try:
            while self._unsent:
                del self._unsent[: os.write(1, self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()
            self._running = False
        if self._throttled != (len(self._unsent) > _MAX_UNSENT_BYTES):
            self._throttled = not self._throttled
            for descriptor in self._streams:
                if self._throttled:
                    self._selector.unregister(descriptor)
                else:
                    self._watch(descriptor, partial(self._relay, descriptor))
        return bool(self._unsent)

    def _read_requests(self) -> None:
        try:
            data = os.read(0, _READ_BYTES)
        except BlockingIOError:  # sshd may give one socket as both input and output
            return
        except OSError:
            data = b""
        self._running = self._running and bool(data)
        *lines, self._requests = (self._requests + data).split(b"\n")
        for request in filter(None, map(decode, map(bytes, lines))):
            try:
                getattr(self, f"_do_{request.pop('kind')}")(**request)
            except Exception as error:
                self._report("error", message=str(error))
        self._last_request = time.monotonic()

    def _do_ping(self, silence_limit_s: float | None) -> None:
        self._silence_limit_s = silence_limit_s

    def _do_quit(self) -> None:
        self._running = False

    def _do_reach(self, secret: str, **route: Any) -> None:
        from gradwire.membership.network import reach

        dialled, address = reach(secret=bytes.fromhex(secret), **route)
        self._report("reached", dialled=dialled, address=address)

    def _do_examine(self, id: int, pid: int | None) -> None:
        from gradwire.launch.agent.vitals import examine

        child = next((child for child, (process_id, _) in self._children.items() if process_id == id), None)
        is_stopped, activity = (False, None) if child is None else examine(child, pid)
        self._report("vitals", id=id, is_stopped=is_stopped, activity=activity)

    def _do_open_store(self, address: str) -> None:
        self._store.open(address)

    def _do_close_store(self) -> None:
        self._store.close()

    def _do_signal(self, ids: list[int], number: int) -> None:
        for pid, (process_id, _) in self._children.items():
            if process_id in ids:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(pid, number)

    def _do_start(
        self,
        id: int,
        command: list[str],
        cwd: str,
        requires_cwd: bool,
        defaults: dict[str, str],
        environment: dict[str, str],
        search_path: list[str],
        stdin: int | None,
        terminals: dict[str, list[int]],
        blocked_signals: list[int],
        torch_address: str | None,
        preloads: bool,
        spare: str | None,
    ) -> None:
        """`torch_address` is where a worker's own `torch.distributed` listens, in a job like torchrun's.

        With `preloads`, later workers like this one are forked. `spare` is the kind of a spare.
        """
        if torch_address is not None:
            defaults = _interface_defaults(torch_address) | defaults
            search_path = [_SITE_FOLDER, *search_path]
        environment = {**defaults, **without_place(os.environ), **environment}
        if search_path:
            environment["PYTHONPATH"] = os.pathsep.join(
                filter(None, [*search_path, environment.get("PYTHONPATH")])
            )
        ends = {
            stream: self._open_stream(id, stream, terminals.get(stream)) for stream in ("stdout", "stderr")
        }
        invocation = Invocation(command, cwd if requires_cwd or os.path.isdir(cwd) else None, environment)
        streams = [os.open(os.devnull, os.O_RDWR) if stdin is None else os.dup(stdin), *ends.values()]
        try:
            pid, child, channel = self._create(invocation, streams, blocked_signals, spare)
        except (OSError, ValueError) as error:
            status = 127 if isinstance(error, FileNotFoundError) else 126
            self._report("exit", id=id, returncode=status, how=f"could not be started: {error}")
        else:
            self._children[pid] = (id, child)
            self._report("started", id=id, pid=pid)
            if channel is not None and spare is not None:
                self._spares[id] = SpareLink(
                    self._selector, pid, channel, partial(self._report, "waits", id=id)
                )
            elif channel is not None:
                channel.close()
            if preloads:
                self._fork_server.prepare_for(invocation)
        finally:
            for stream in streams:
                os.close(stream)

    def _create(
        self, invocation: Invocation, streams: list[int], blocked_signals: list[int], spare: str | None
    ) -> tuple[int, subprocess.Popen[bytes] | None, socket.socket | None]:
        if forked := self._fork_server.fork(invocation, streams, spare):
            return forked[0], None, forked[1]
        prepare = partial(_prepare_child, os.getpid(), blocked_signals)
        if spare is None:
            child, channel = invocation.spawn(streams, prepare), None
        else:
            child, channel = invocation.spawn_standby(spare, streams, prepare)
        return child.pid, child, channel

    def _do_place(self, id: int, environment: dict[str, str], stdin: int | None) -> None:
        if id in self._spares:
            self._spares[id].place(environment, stdin)

    def _open_stream(self, process_id: int, stream: str, terminal_size: list[int] | None) -> int:
        """Returns the child's end. Progress bars draw themselves only on a terminal."""
        if terminal_size is None:
            ours, theirs = os.pipe()
        else:
            ours, theirs = os.openpty()
            tty.setraw(theirs)
            fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", *terminal_size, 0, 0))
        os.set_blocking(ours, False)
        self._streams[ours] = (process_id, stream)
        if not self._throttled:
            self._watch(ours, partial(self._relay, ours))
        return theirs

    def _relay(self, descriptor: int) -> bool:
        """Pass on what a stream holds now. True if there may be more."""
        try:
            data = os.read(descriptor, _READ_BYTES)
        except BlockingIOError:
            return False
        except OSError:  # how a terminal ends
            data = b""
        process_id, stream = self._streams[descriptor]
        if data:
            self._report("output", id=process_id, stream=stream, data=data.decode("latin-1"))
        else:
            if not self._throttled:
                self._selector.unregister(descriptor)
            del self._streams[descriptor]
            os.close(descriptor)
        return bool(data)

    def _reap(self) -> bool:
        """Report the processes that have ended, each after its last output. True if children remain."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            returncode = os.waitstatus_to_exitcode(status)
            if pid in self._children:
                process_id, child = self._children.pop(pid)
                if child is not None:
                    child.returncode = returncode
                if process_id in self._spares:
                    self._spares.pop(process_id).close()
                for descriptor in [d for d, (owner, _) in self._streams.items() if owner == process_id]:
                    # Bounded, because an orphan may go on writing.
                    all(self._relay(descriptor) for _ in range(32))
                self._report("exit", id=process_id, returncode=returncode, how=None)
            else:
                self._store.note_exit(pid, returncode)
                self._fork_server.note_exit(pid, returncode)

    def _kill_descendants(self) -> None:
        self._do_signal([process_id for process_id, _ in self._children.values()], signal.SIGKILL)
        deadline = time.monotonic() + _EXIT_TIMEOUT_S
        while self._reap() and time.monotonic() < deadline:
            import psutil

            for descendant in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    descendant.kill()
            time.sleep(0.01)


def main() -> None:
    Agent().run()
