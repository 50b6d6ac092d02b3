"""Runs `gradwire run` and other launchers as a user would."""

import contextlib
import os
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

GRADWIRE = [sys.executable, "-m", "gradwire.cli"]


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str

    def __repr__(self):
        return f"status {self.status}\n--- stdout\n{self.stdout}\n--- stderr\n{self.stderr}"

    def lines(self, rank):
        """What one worker printed, without the labels."""
        label = f"[{rank}] "
        return [line.removeprefix(label) for line in self.stdout.splitlines() if line.startswith(label)]

    def succeeded(self):
        assert self.status == 0, self
        return self


def write_script(folder, source, name="script.py"):
    path = Path(folder, name)
    path.write_text(textwrap.dedent(source))
    return path


@contextlib.contextmanager
def started(command, *, env=None, **options):
    """A running command with piped output. Whatever is left of it at the end is killed."""
    # As in an activated environment, `python`, `torchrun` and `gradwire` are this Python's.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    environment = {**os.environ, "PATH": path, **{name: str(value) for name, value in (env or {}).items()}}
    with subprocess.Popen(list(map(str, command)), env=environment, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                with contextlib.suppress(psutil.Error):
                    for child in psutil.Process(process.pid).children(recursive=True):
                        with contextlib.suppress(psutil.Error):
                            child.kill()
                process.kill()


def finish(process, timeout_s=150):
    streams = process.communicate(timeout=timeout_s)
    return Outcome(process.returncode, *((data or b"").decode(errors="replace") for data in streams))


def run_command(command, *, timeout_s=150, **options):
    """Run to the end. `env` adds to the environment; other options are Popen's."""
    with started(command, **options) as process:
        return finish(process, timeout_s)


def gradwire_run(*arguments, **options):
    """`gradwire run ARGUMENTS`, to the end."""
    return run_command([*GRADWIRE, "run", *arguments], **options)


def wait_until(condition, what, timeout_s=60):
    """Poll until the condition gives something true, and return that."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {timeout_s} s for {what}"
        time.sleep(0.02)
    return result


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
