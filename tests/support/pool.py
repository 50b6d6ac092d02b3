"""Really launched jobs whose workers wait for functions to call, so that torch is imported once.

Functions travel by cloudpickle: closures and lambdas work. Workers do not call `gw.init()` by themselves.
Their output shows with the test that was running.
"""

import atexit
import gc
import os
import pickle
import queue
import signal
import sys
import threading
import time
import traceback
from dataclasses import replace

import cloudpickle

from gradwire.errors import Error, PeerError
from gradwire.job import Role
from gradwire.launch.function_worker import call_launcher, receive_bytes, send_bytes
from gradwire.launch.spec import JobSpec
from gradwire.launch.supervisor import Job
from tests.support import fork_server
from tests.support.jobs import wait_until

_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_TIMEOUT_S = 150
# How long the other ranks may take once one has raised, before `run` gives up on them.
_STRAGGLER_S = 20
# Each takes about 400 MB. The two pools that were last used stay in any case, since a test may use both.
_MAX_SHARED_PROCESSES = 11
_shared = {}


class WorkerDied(Exception):
    """The outcome of a worker whose process ended during the call."""


class WorkerTraceback(Exception):
    """Shows where in a worker an exception came from."""


class Pool:
    """A job that starts at first use, and stays up when one of its processes dies.

    `options` are further fields of `JobSpec`, such as `hosts`. `through` is a command that starts each
    worker's Python. Use it in a `with` block, or close it.
    """

    def __init__(self, workers=2, servers=0, feeders=0, env=None, through=(), **options):
        self.workers = workers
        self._spec = JobSpec(
            command=[*through, sys.executable, "-m", "tests.support.pool"],
            workers=workers,
            servers=servers,
            feeders=feeders,
            cwd=_ROOT,
            environment={"OMP_NUM_THREADS": "1", "GRADWIRE_PROGRESS": "0", **(env or {})},
            import_path=[_ROOT],
            stop_on_failure=False,
            **options,
        )
        self._job = None
        # Other options and variables may have to take effect before torch is imported.
        self._forks = not (options or through) and all(
            name.startswith(("GRADWIRE_", "AWS_")) for name in env or {}
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def run(self, fn, /, *args, **kwargs):
        """Call `fn` on every worker, and return the results by rank, or raise the first cause.

        If the workers did not all raise, they are out of step, so the next call gets a fresh job.
        """
        outcomes = self._call(fn, args, kwargs, _STRAGGLER_S)
        errors = [value for raised, value in outcomes.values() if raised]
        if not errors:
            return [outcomes[rank][1] for rank in range(self.workers)]
        if len(errors) < self.workers or any(isinstance(error, (WorkerDied, PeerError)) for error in errors):
            self.close()
        raise min(errors, key=lambda error: isinstance(error, PeerError))

    def outcomes(self, fn, /, *args, **kwargs):
        """Like `run`, but a rank's exception, or `WorkerDied`, stands in the place of its result."""
        outcomes = self._call(fn, args, kwargs, _TIMEOUT_S)
        return [outcomes[rank][1] for rank in range(self.workers)]

    def pid(self, role, rank):
        self._start()
        if Role(role) is Role.WORKER:
            return self._worker_pids[rank]
        slots = {(process.slot.role, process.slot.rank): process for process in self._job.processes}
        deadline = time.monotonic() + _TIMEOUT_S
        while (pid := slots[Role(role), rank].pid) is None and time.monotonic() < deadline:
            time.sleep(0.01)
        return pid

    def kill(self, role, rank, number=signal.SIGKILL):
        os.kill(self.pid(role, rank), number)

    def close(self):
        job, self._job = self._job, None
        if job is not None:
            job.interrupt(signal.SIGKILL)
            job.interrupt(signal.SIGKILL)
            self._thread.join(30)
            for connection in self._connections.values():
                connection.close()

    def _start(self):
        if self._job is not None:
            return
        arrivals = queue.SimpleQueue()
        spec = replace(self._spec, command=fork_server.command(__name__)) if self._forks else self._spec
        job = Job(spec, on_guest=lambda connection, greeting: arrivals.put((greeting["rank"], connection)))

        def supervise():
            try:
                job.run()
            except Error as error:
                arrivals.put((None, error))

        self._job, self._connections, self._worker_pids = job, {}, {}
        self._thread = threading.Thread(target=supervise, daemon=True)
        self._thread.start()
        while len(self._connections) < self.workers:
            rank, connection = arrivals.get(timeout=_TIMEOUT_S)
            if rank is None:
                self.close()
                raise connection
            self._connections[rank] = connection
            self._worker_pids[rank] = connection.receive().header
        # Forked workers are ready long before the others, and a test should not depend on that race.
        others = [process for process in job.processes if process.slot.role is not Role.WORKER]
        wait_until(lambda: all(process.joined_pid for process in others), "servers and feeders", _TIMEOUT_S)

    def _call(self, fn, args, kwargs, straggler_s):
        call = cloudpickle.dumps((fn, args, kwargs))
        answers, outcomes = queue.SimpleQueue(), {}
        try:
            self._start()
            for rank, connection in self._connections.items():
                threading.Thread(target=_ask, args=[rank, connection, call, answers], daemon=True).start()
            deadline = time.monotonic() + _TIMEOUT_S
            while len(outcomes) < self.workers:
                rank, answer = answers.get(timeout=max(deadline - time.monotonic(), 0))
                outcomes[rank] = _unpack(rank, answer)
                if outcomes[rank][0]:
                    deadline = min(deadline, time.monotonic() + straggler_s)
        except queue.Empty:
            for rank in sorted(set(range(self.workers)) - set(outcomes)):
                self.kill(Role.WORKER, rank, signal.SIGABRT)  # prints every thread's stack
                outcomes[rank] = True, TimeoutError(f"worker {rank} hung; its stacks are in the output")
            time.sleep(1)
            self.close()
        except BaseException:
            self.close()
            raise
        return outcomes


def shared_pool(workers=2, servers=0, feeders=0, env=None):
    """A pool that outlives the test. Leave its workers in step, and use names that no other test does."""
    key = (workers, servers, feeders, tuple(sorted((env or {}).items())))
    if key not in _shared:
        atexit.register((pool := Pool(workers, servers, feeders, env)).close)
        _shared[key] = pool
    _shared[key] = _shared.pop(key)  # most recently used last
    processes = 0
    for age, (shape, pool) in enumerate(reversed(_shared.items())):
        processes += sum(shape[:3])
        if age >= 2 and processes > _MAX_SHARED_PROCESSES:
            pool.close()
    return _shared[key]


def _ask(rank, connection, call, answers):
    try:
        send_bytes(connection, call)
        answers.put((rank, receive_bytes(connection)))
    except Error:
        answers.put((rank, None))


def _unpack(rank, answer):
    if answer is None:
        return True, WorkerDied(f"worker {rank} died")
    trace, value = pickle.loads(answer)
    if trace is not None:
        value.__cause__ = WorkerTraceback(f"in worker {rank}:\n{trace}")
    return trace is not None, value


def _answer(call):
    try:
        fn, args, kwargs = pickle.loads(call)
        return cloudpickle.dumps((None, fn(*args, **kwargs)))
    except SystemExit:
        raise
    except BaseException as error:  # pytest's own failures are not Exceptions
        trace = traceback.format_exc()
        try:
            answer = cloudpickle.dumps((trace, error))
            pickle.loads(answer)
            return answer
        except Exception:
            return cloudpickle.dumps((trace, AssertionError(repr(error))))


def _serve():
    gc.set_threshold(20_000)  # collections are a fifth of the time that importing torch takes
    with call_launcher() as connection:
        connection.send(os.getpid())
        while True:
            try:
                call = receive_bytes(connection)
            except PeerError:
                return
            send_bytes(connection, _answer(call))


if __name__ == "__main__":
    _serve()
