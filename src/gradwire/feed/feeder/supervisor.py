"""Runs feeders in forked processes, so that a sample that crashes one costs a fork and can be named.

The launcher watches only the process that joined the job, and a service has no launcher at all.
"""

import ctypes
import faulthandler
import gc
import logging
import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

import torch

from gradwire.errors import Error
from gradwire.feed.batch.current_sample import IDLE, READER, CurrentSample
from gradwire.feed.feeder.server import FeederOptions, FeederServer
from gradwire.feed.feeder.watchdog import FeederWatchdog
from gradwire.feed.protocol.messages import FeederCrash, FeederInfo
from gradwire.membership.records import describe_exit
from gradwire.runtime.clock import Deadline

_CRASHES_KEPT = 16
_START_TIMEOUT_S = 120.0
_POLL_S = 0.1
_SHOW_STACK = signal.SIGUSR2
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

_log = logging.getLogger("gradwire.feed")


def supervise(
    names: Sequence[str],
    options: FeederOptions,
    announce: Callable[[int, FeederInfo], None],
    stopped: Callable[[], bool],
    evict_after_s: float | None = None,
    stall_timeout_s: float | None = None,
) -> None:
    """Keeps one feeder alive for each name until `stopped()`. Each start is announced, by its number.

    With `evict_after_s`, one that is frozen or hangs is replaced too: see `FeederWatchdog`.
    """
    feeders = [_Feeder(name, options, evict_after_s, stall_timeout_s) for name in names]
    try:
        for number, feeder in enumerate(feeders):
            announce(number, feeder.start())
        while not stopped():
            wait([feeder.process.sentinel for feeder in feeders], _POLL_S)
            for number, feeder in enumerate(feeders):
                if (how := feeder.find_loss()) and not stopped():
                    feeder.record_crash(how)
                    announce(number, feeder.start())
    finally:
        for feeder in feeders:
            feeder.stop()


def fork(name: str, function: Callable[[Connection], object]) -> tuple[BaseProcess, Connection]:
    """Runs `function` in a child that ends with this process. It gets one end of a pipe, and we the other."""
    parent_pid = os.getpid()
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def run() -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        # The kernel sends this signal, so it reaches a child that is frozen or stuck.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent_pid:
            os._exit(0)
        function(sender)

    process = multiprocessing.get_context("fork").Process(target=run, name=name)
    with sender:
        process.start()
    return process, receiver


class _Feeder:
    def __init__(
        self, name: str, options: FeederOptions, evict_after_s: float | None, stall_timeout_s: float | None
    ) -> None:
        self._name = name
        self._options = options
        self._current = CurrentSample()
        self._crashes: deque[FeederCrash] = deque(maxlen=_CRASHES_KEPT)
        self._evict_after_s, self._stall_timeout_s = evict_after_s, stall_timeout_s
        self._watchdog: FeederWatchdog | None = None
        self.process: BaseProcess = multiprocessing.Process()

    def start(self) -> FeederInfo:
        self._current = CurrentSample()
        self.process, receiver = fork(self._name, self._serve)
        with receiver:
            try:
                outcome = (
                    receiver.recv() if Deadline(_START_TIMEOUT_S).wait(receiver.poll) else "it did not answer"
                )
            except EOFError:
                outcome = "it ended at once"
        if isinstance(outcome, str):
            raise Error(f"{self._name} could not start: {outcome}")
        if self._evict_after_s is not None and (pid := self.process.pid) is not None:
            self._watchdog = FeederWatchdog(pid, self._current, self._evict_after_s, self._stall_timeout_s)
        return FeederInfo(outcome, tuple(self._crashes))

    def find_loss(self) -> str | None:
        """How its process ended, if it has. One that is frozen or hangs is ended here."""
        if not self.process.is_alive():
            return describe_exit(self.process.exitcode or 0)
        how = self._watchdog.verdict() if self._watchdog else None
        if how is not None and self.process.pid is not None:
            os.kill(self.process.pid, _SHOW_STACK)
            self.process.join(_POLL_S)
            self.stop()
        return how

    def record_crash(self, how: str) -> None:
        _log.warning("%s %s; starting it again", self._name, how)
        if self._current.slots[READER] != IDLE:
            self._crashes.append(FeederCrash(self.process.pid or 0, how, *self._current.slots))
        if not self.process.is_alive():  # a read from a dead disk can outlast SIGKILL
            self.process.close()

    def stop(self) -> None:
        if self.process.is_alive():
            self.process.kill()
            self.process.join(5)

    def _serve(self, sender: Connection) -> None:
        faulthandler.register(_SHOW_STACK, file=2, all_threads=False)
        torch.set_num_threads(1)
        _keep_freed_memory()
        gc.freeze()  # collections would walk all of torch, and copy the pages shared with the parent
        with sender:
            try:
                server = FeederServer(self._options, self._current)
            except Error as error:
                sender.send(str(error))
                return
            sender.send(server.endpoint)
        server.run()


def _keep_freed_memory() -> None:
    """glibc would hand each large batch back to the kernel, and fault in every page of the next."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
