"""Whether the kernel still runs a process. An agent asks this of one that has fallen silent."""

import contextlib
from pathlib import Path

import psutil


def examine(child_pid: int, joined_pid: int | None) -> tuple[bool, int | None]:
    """Whether the process is stopped, and a count that grows whenever any of its threads runs.

    The process that joined the job may be a descendant of the agent's child, as under a shell script.
    The count is None where the system does not keep one.
    """
    try:
        process = psutil.Process(child_pid)
        if joined_pid not in (None, child_pid):
            process = next((p for p in process.children(recursive=True) if p.pid == joined_pid), process)
        is_stopped = process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except psutil.Error:
        return False, None
    switches = 0
    for status in Path(f"/proc/{process.pid}/task").glob("*/status"):
        with contextlib.suppress(OSError):  # the thread has ended
            switches += sum(
                int(line.split()[1]) for line in status.read_bytes().splitlines() if b"ctxt_sw" in line
            )
    # A wrapper that waits for a process in another namespace, such as `docker run`, shows nothing of it.
    return is_stopped, switches if switches and process.pid == joined_pid else None
