"""A user's command that lists the hosts which the job may use now."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time

from gradwire.errors import UsageError
from gradwire.job import Host
from gradwire.job.hosts import MAX_HOST_LIST_BYTES, parse_host_lines
from gradwire.launch.errors import JobError
from gradwire.launch.spec import JobSpec
from gradwire.runtime import clock

SURVEY_INTERVAL_S = 1.0
_RUN_LIMIT_S = 60.0


def discover(spec: JobSpec) -> list[Host]:
    """Runs the script once. It is a line for the shell, as in Horovod, so it may hold arguments."""
    assert spec.discovery_script is not None
    name = f"the discovery script `{spec.discovery_script}`"
    # Files, unlike pipes, are not held open by whatever the script leaves running.
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as complaints:
        script = subprocess.Popen(
            spec.discovery_script,
            shell=True,
            cwd=spec.cwd,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=complaints,
            start_new_session=True,
        )
        try:
            status = script.wait(_RUN_LIMIT_S)
        except subprocess.TimeoutExpired:
            raise JobError(f"{name} ran for over {_RUN_LIMIT_S:g} s") from None
        finally:
            if script.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(script.pid, signal.SIGKILL)
                script.wait()
        if status:
            complaints.seek(max(complaints.seek(0, os.SEEK_END) - 500, 0))
            said = complaints.read().decode(errors="replace").strip()
            raise JobError(f"{name} exited with status {status}" + (f": {said}" if said else ""))
        output.seek(0)
        data = output.read(MAX_HOST_LIST_BYTES + 1)
    hosts: dict[str, Host] = {}
    # Scripts that join several sources repeat hosts, and adding those up would overfill them.
    for host in parse_host_lines(data, f"the output of {name}", spec.slots_per_host):
        if hosts.setdefault(host.name, host) != host:
            raise UsageError(f"{name} lists {host.name} twice, with different counts: list each host once")
    return spec.fill(list(hosts.values()))


@clock.watched()
def await_hosts(spec: JobSpec) -> tuple[list[Host], int]:
    """Waits until the job can start. Returns the hosts, and how many workers to start on them."""
    needed = spec.workers or spec.min_workers or 1
    deadline = clock.Deadline(spec.elastic_timeout_s)
    while True:
        hosts = discover(spec)
        slots = sum(host.workers for host in hosts)
        if slots >= needed:
            return hosts, min(slots, spec.max_workers or slots)
        if deadline.has_passed:
            raise JobError(
                f"after {spec.elastic_timeout_s:g} s, `{spec.discovery_script}` lists {slots} of the "
                f"{needed} slots that the job needs: add hosts, or raise --elastic-timeout"
            )
        time.sleep(min(SURVEY_INTERVAL_S, deadline.left_s))
