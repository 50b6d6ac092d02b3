"""Runs a Python function on every worker of a new job: `gw.run`."""

import contextlib
import os
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import cloudpickle

from gradwire.errors import Error, UsageError
from gradwire.job import parse_hosts
from gradwire.launch.errors import JobError
from gradwire.launch.function_worker import receive_bytes, send_bytes
from gradwire.launch.protocol import Message
from gradwire.launch.spec import JobSpec
from gradwire.launch.supervisor import Job
from gradwire.runtime.threads import Background
from gradwire.wire import Connection

Result = TypeVar("Result")


def run(
    fn: Callable[..., Result],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    workers: int | None = None,
    servers: int | None = None,
    feeders: int | None = None,
    hosts: str | None = None,
    on: str | None = None,
    env: Mapping[str, str] | None = None,
    cpus_per_worker: float = 1,
    gpus_per_worker: float | None = None,
    max_restarts: int = 0,
    spares: int = 0,
    min_workers: int | None = None,
    max_workers: int | None = None,
    discovery_script: str | None = None,
    slots_per_host: int = 1,
    elastic_timeout_s: float = JobSpec.elastic_timeout_s,
    evict_after_s: float | None = None,
    stall_timeout_s: float | None = None,
    replicas: int | None = None,
) -> list[Result]:
    """Call `fn(*args, **kwargs)` in each worker of a new job, and return the results by rank.

    The function, its arguments and its results travel by cloudpickle, so it may come from a notebook.
    Blocks until no process is left. A failure raises a `gw.Error` that ends with the first cause.
    The options are those of `gradwire run`. In an elastic job the ranks are the last generation's.
    """
    spec = JobSpec(
        workers=workers,
        servers=servers,
        feeders=feeders,
        hosts=None if hosts is None else parse_hosts(hosts),
        on=on,
        environment=dict(env or {}),
        cpus_per_worker=cpus_per_worker,
        gpus_per_worker=gpus_per_worker,
        max_restarts=max_restarts,
        spares=spares,
        min_workers=min_workers,
        max_workers=max_workers,
        discovery_script=discovery_script,
        slots_per_host=slots_per_host,
        elastic_timeout_s=elastic_timeout_s,
        evict_after_s=evict_after_s,
        stall_timeout_s=stall_timeout_s,
        replicas=replicas,
        as_torchrun=True,
    )
    return run_function(spec, fn, args, kwargs)


def run_function(
    spec: JobSpec,
    fn: Callable[..., Result],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> list[Result]:
    """`run`, for a whole spec. Its command, if it has one, is the Python to use."""
    if not callable(fn):
        raise UsageError(f"gw.run needs a function to call, not {fn!r:.80}")
    try:
        call = cloudpickle.dumps((fn, tuple(args), dict(kwargs or {})))
    except Exception as error:
        raise UsageError(
            f"gw.run cannot send the function and its arguments to the workers ({error}); "
            "create open files, locks and connections inside the function"
        ) from error
    import_path = [os.path.abspath(folder) for folder in sys.path]
    command = [*(spec.command or [sys.executable]), "-m", "gradwire.launch.function_worker"]
    results: dict[int, bytearray] = {}

    def serve(connection: Connection, process_id: int) -> None:
        # A worker that dies meanwhile is the launcher's to report.
        with connection, contextlib.suppress(Error):
            connection.send(import_path)
            send_bytes(connection, call)
            results[process_id] = receive_bytes(connection)
            connection.send("received")

    def on_guest(connection: Connection, greeting: Message) -> None:
        Background("function", serve, connection, greeting["process_id"])

    job = Job(replace(spec, command=command, import_path=import_path), on_guest=on_guest)
    job.run()
    for worker in job.workers:
        if worker.id not in results:
            raise JobError(f"{worker.slot.label} exited before the function had returned", slot=worker.slot)
    return [pickle.loads(results.pop(worker.id)) for worker in job.workers]
