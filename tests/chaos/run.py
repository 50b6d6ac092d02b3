"""One launch of `job.py`, whose workers stop at every phase to ask what happens next."""

import json
import socketserver
import threading
import time
from pathlib import Path
from typing import NamedTuple

from safetensors.numpy import load_file

from gradwire.membership.status import read_status
from tests.support.jobs import GRADWIRE, run_command, started
from tests.support.requirements import ROOT

_PATIENCE_S = 150  # with no word from any worker
# Set it to end every run of this process.
interrupted = threading.Event()


class Point(NamedTuple):
    phase: str
    step: int | None
    rank: int
    workers: int
    generation: int
    pid: int
    detail: list[int] | str | None  # a step's samples before it, and its loss after it
    time: float


class Run:
    """`on_point(run, point)` runs while that worker waits.

    It may return an order: "raise", "sleep", or a flag of the worker's `Member` to wait for.
    `wrap` makes a command run on another host.
    """

    def __init__(self, folder, options, arguments, *, on_point=None, wrap=None):
        self.folder, self.points = Path(folder), []
        self._command = ["run", *options, "-m", "tests.chaos.job", folder, *arguments]
        self._on_point, self._wrap, self._errors = on_point, wrap, []

    @property
    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def finish(self, status=0):
        """Runs the job to its end, which must come with this exit status. May be repeated."""
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "probe").unlink(missing_ok=True)
        with (
            socketserver.ThreadingUnixStreamServer(str(self.folder / "probe"), self._serve) as server,
            open(self.folder / "log", "ab") as log,
        ):
            server.daemon_threads = True
            server.socket.listen(64)
            threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
            variables = {"OMP_NUM_THREADS": 1, "PYTHONPATH": f"{ROOT}:{ROOT}/tests/support/site"}
            variables["GRADWIRE_RUNS_DIR"] = self.folder / "runs"
            command = self._wrap(*GRADWIRE, *self._command) if self._wrap else [*GRADWIRE, *self._command]
            try:
                with started(command, env=variables, stdout=log, stderr=log) as self.launcher:
                    self._watch()
            finally:
                server.shutdown()
                (self.folder / "points").write_text("".join(f"{point}\n" for point in self.points))
        assert self.launcher.returncode == status, f"status {self.launcher.returncode}\n{self.log[-6000:]}"
        return self

    def fail(self, error):
        """Ends the job, from any thread, and makes `finish` raise."""
        self._errors.append(error)

    def status(self):
        if self._wrap is None:
            return read_status(self.launcher.pid)
        command = self._wrap(*GRADWIRE, "status", self.launcher.pid, "--json")
        return json.loads(run_command(command).succeeded().stdout)

    def steps(self):
        return [point for point in self.points if point.phase == "forward"]

    def losses(self):
        return {
            (point.step, point.rank): point.detail for point in self.points if point.phase == "between steps"
        }

    def final(self):
        """Each worker's weights, buffers and random state, and the servers' tables."""
        return [load_file(path) for path in sorted(self.folder.glob("final-*"))]

    def _watch(self):
        begun = time.monotonic()
        while self.launcher.poll() is None:
            if interrupted.is_set():
                raise InterruptedError
            if self._errors:
                raise self._errors[0]
            silence_s = time.monotonic() - max(self.points[-1].time if self.points else 0, begun)
            assert silence_s < _PATIENCE_S, f"the job hangs after {self.points[-4:]}\n{self.log[-6000:]}"
            time.sleep(0.05)

    def _serve(self, line, *_):
        with line.makefile() as reader:
            if not (text := reader.readline()):
                return
        point = Point(*json.loads(text), time.monotonic())
        self.points.append(point)
        try:
            if self._on_point and (order := self._on_point(self, point)):
                line.sendall(order.encode())
        except (BrokenPipeError, ConnectionResetError):
            pass  # that worker has been killed meanwhile
        except Exception as error:
            self.fail(error)


def require_identical(run, reference):
    finals = run.final()
    assert len(finals) == len(reference.final()) > 0
    for rank, (found, expected) in enumerate(zip(finals, reference.final(), strict=True)):
        differing = [name for name in expected if found[name].tobytes() != expected[name].tobytes()]
        assert not differing, f"worker {rank} ends with other bits in {differing}\n{run.log[-6000:]}"
