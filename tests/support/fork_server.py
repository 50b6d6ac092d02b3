"""Forks a pool's workers from a process that has imported torch, which is most of a worker's start.

The launcher starts a stand-in, which hands over its streams and environment, and then lives and dies as the
forked worker does. gradwire is imported only after the fork.
"""

import atexit
import contextlib
import faulthandler
import functools
import gc
import os
import pickle
import runpy
import select
import signal
import socket
import struct
import subprocess
import sys
import threading

# Neighbouring ranks come from different servers, so that they hash strings differently, as real ones do.
_SERVERS = 2


@functools.cache
def command(module):
    """What the launcher should run in place of `python -m module`. The servers end with this process."""
    name, owner = f"gradwire-forks-{os.urandom(8).hex()}", os.getpid()
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    servers = []
    for index in range(_SERVERS):
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"\0{name}-{index}")
            listener.listen()
            serve = [sys.executable, "-m", __name__, "serve", str(listener.fileno()), module]
            options = {"stdout": subprocess.DEVNULL, "start_new_session": True, "env": environment}
            root = __file__.rsplit("/", 3)[0]
            servers.append(
                subprocess.Popen(
                    serve, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], cwd=root, **options
                )
            )

    @atexit.register
    def stop():
        for server in servers if os.getpid() == owner else ():
            with server:
                server.kill()

    return [sys.executable, "-m", __name__, "stand-in", name]


def _stand_in(name):
    line = socket.socket(socket.AF_UNIX)
    line.connect(f"\0{name}-{int(os.environ['GRADWIRE_RANK']) % _SERVERS}")
    socket.send_fds(line, [b"!"], [0, 1, 2])
    line.sendall(pickle.dumps((dict(os.environ), os.getcwd(), sys.path)))
    answers = line.makefile("rb")
    pid = pickle.load(answers)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: os.kill(pid, number))
    status = pickle.load(answers)
    if status < 0:
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def _serve(descriptor, module):
    import numpy as np
    import pytest  # noqa: F401
    import torch._dynamo  # any optimizer imports it

    gc.freeze()
    listener = socket.socket(fileno=int(descriptor))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as line:
            _, user, _ = struct.unpack("iII", line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            if user == os.geteuid() and os.fork() == 0:
                listener.close()
                _fork_worker(line)
                break
    else:
        os._exit(0)
    torch.seed()
    np.random.seed()
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def _fork_worker(line):
    """Returns only in the worker. Its parent stays to report its end, or to end it with the stand-in."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    streams = socket.recv_fds(line, 1, 3)[1]
    with line.makefile("rb") as request:
        environment, cwd, sys.path[:] = pickle.load(request)
    if (pid := os.fork()) == 0:
        os.setsid()
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        os.environ.clear()
        os.environ.update(environment)
        os.chdir(cwd)
        faulthandler.enable()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        return

    def end_worker():
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)

    def watch_stand_in():
        with contextlib.suppress(OSError):
            line.recv(1)
        end_worker()

    threading.Thread(target=watch_stand_in, daemon=True).start()
    try:
        line.sendall(pickle.dumps(pid))
        line.sendall(pickle.dumps(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
    finally:
        end_worker()
        os._exit(0)


if __name__ == "__main__":
    {"serve": _serve, "stand-in": _stand_in}[sys.argv[1]](*sys.argv[2:])
