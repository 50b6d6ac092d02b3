"""Imports the script's packages once, and forks a worker whenever the agent needs a new one.

A child must be what a fresh process would be after the same imports. So the server stops importing before
anything reads a worker's own variable, and each child finishes that import with its own. And it exits,
leaving the agent to start workers the slow way, if the imports did anything that a fork cannot copy.
"""

import contextlib
import gc
import os
import socket
import sys
import time
from pathlib import Path

from gradwire.launch.parentage import die_with
from gradwire.launch.standby import environment, protocol, spare
from gradwire.launch.standby.preload import Preloader
from gradwire.launch.standby.program import Program

# pyarrow's allocator has one, and expects to lose it in a fork.
_HARMLESS_THREAD = "jemalloc_bg_thd"
# The first word of NumPy's generator, when entropy has seeded it and nothing has been drawn.
_NUMPY_UNSEEDED = 0x80000000


class ForkServer:
    def __init__(self, channel: socket.socket, program: Program) -> None:
        self._channel, self._preloader = channel, Preloader(program)
        self._agent_pid, self._descriptors = os.getppid(), _open_descriptors()
        self._is_warm = self._is_child = False

    def run(self) -> None:
        """Returns only in a new worker."""
        gc.disable()  # a third of an import is the collector, and it finds next to nothing
        environment.watch(protocol.own_variables(os.environ), lambda name: self._serve())
        self._preloader.import_opening()
        self._serve()

    def _serve(self) -> None:
        if self._is_child:
            return
        try:
            if not self._is_warm and "torch" in sys.modules:
                self._is_warm = True
                self._preloader.warm_up()  # which may come back here, and return in a child
            if not self._is_child and self._is_warm:
                gc.freeze()  # otherwise a child's first collection would copy every page
                obstacle = self._find_obstacle()
                protocol.send(self._channel, {"obstacle": obstacle})
                while obstacle is None and not self._is_child:
                    self._fork()
        finally:
            if not self._is_child:
                os._exit(0)  # an exception could be swallowed by the import that we are in

    def _find_obstacle(self) -> str | None:
        """What the imports have done that a fork would lose or share. An open file may be a GPU."""
        if (pid := os.fork()) == 0:  # which makes OpenBLAS end its threads
            os._exit(0)
        os.waitpid(pid, 0)
        names = [path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")]
        numpy = sys.modules.get("numpy.random")
        if sum(name != _HARMLESS_THREAD for name in names) > 1:
            return "start a thread"
        if opened := _open_descriptors() - self._descriptors:
            return f"open {min(opened)[1]}"
        if sys.modules["torch"].initial_seed() < 2**32:  # its own has 53 random bits or more
            return "seed torch's generator"
        return "use NumPy's generator" if numpy and numpy.get_state()[1][0] != _NUMPY_UNSEEDED else None

    def _fork(self) -> None:
        """Twice, so that the agent adopts the worker, and hears of its end as of any other's."""
        request, descriptors = protocol.receive(self._channel)
        if go_between := os.fork():
            for descriptor in descriptors:
                os.close(descriptor)
            os.waitpid(go_between, 0)
            return
        go_between = os.getpid()
        if os.fork():
            os._exit(0)
        while os.getppid() == go_between:
            time.sleep(0.001)
        die_with(self._agent_pid)
        os.setsid()
        self._become_worker(request["variables"], request["spare"], descriptors)

    def _become_worker(self, variables: dict[str, str], kind: str | None, descriptors: list[int]) -> None:
        self._channel.close()
        *streams, last = descriptors
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        os.set_inheritable(last, False)
        channel = socket.socket(fileno=last)
        protocol.send(channel, {"pid": os.getpid()})
        protocol.receive(channel)
        environment.stop_watching()
        os.environ.update(variables)
        # Python's own generator does this by itself.
        sys.modules["torch"].default_generator.seed()
        if numpy := sys.modules.get("numpy.random"):
            numpy.seed()
        gc.enable()
        if kind is None:
            channel.close()
        else:
            spare.begin(channel, kind)
        self._is_child = True


def _open_descriptors() -> set[tuple[str, str]]:
    found = set()
    for path in list(Path("/proc/self/fd").iterdir()):
        with contextlib.suppress(OSError):  # the listing's own
            found.add((path.name, os.readlink(path)))
    return found
