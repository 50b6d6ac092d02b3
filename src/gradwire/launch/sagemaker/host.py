"""One host's part in a SageMaker job. The first host launches; the others call it and run its agents."""

import contextlib
import os
from dataclasses import replace

from gradwire.errors import Error, UsageError
from gradwire.job.sagemaker import Environment, LaunchOptions, read_environment, read_launch_options
from gradwire.launch.clusters.relay import announce, follow_launcher
from gradwire.launch.clusters.sagemaker import Followers, SageMakerCluster, call_leader
from gradwire.launch.errors import JobError
from gradwire.launch.protocol import Message
from gradwire.launch.spec import JobSpec
from gradwire.launch.supervisor import run_job

_FAILURE_REASON_CHARACTERS = 1024


def run_host(spec: JobSpec) -> None:
    """Every host calls this, and all return or raise together. `spec.hosts` names instance groups."""
    environment = read_environment()
    try:
        options = read_launch_options()
        if options.is_partly_distributed:
            raise UsageError(
                "gradwire starts the workers on every instance group itself: remove `distribution`"
            )
        if spec.discovery_script is not None:
            raise UsageError("SageMaker's hosts are fixed: remove --discovery-script")
        options = replace(options, start_timeout_s=spec.start_timeout_s or options.start_timeout_s)
        if environment.current_host == environment.hosts[0]:
            _lead(spec, environment, options)
        else:
            _follow(environment, options)
    except Error as error:
        _write_failure(environment, str(error))
        raise


def _lead(spec: JobSpec, environment: Environment, options: LaunchOptions) -> None:
    followers = Followers(environment)
    outcome: Message = {"message": f"the launcher on {environment.current_host} failed", "status": 1}
    try:
        if len(environment.hosts) > 1:
            followers.await_calls(options)
        cluster = SageMakerCluster(spec, environment, options, followers)
        # Only what is in this folder outlasts the job.
        runs_dir = os.environ.get("GRADWIRE_RUNS_DIR") or str(environment.output_data_dir / "gradwire-runs")
        spec = replace(spec, environment={"GRADWIRE_RUNS_DIR": runs_dir, **spec.environment})
        run_job(spec, cluster=cluster, handle_signals=True)
        outcome = {"message": None}
    except Error as error:
        outcome = {"message": str(error), "status": getattr(error, "exit_status", 1)}
        # Before any other host can end, because SageMaker then stops them all.
        _write_failure(environment, str(error))
        raise
    finally:
        announce(followers.connections.values(), outcome)


def _follow(environment: Environment, options: LaunchOptions) -> None:
    with call_leader(environment, options) as connection:
        outcome = follow_launcher(connection, environment.current_host, environment.hosts[0])
    if outcome["message"] is not None:
        _write_failure(environment, outcome["message"])
        raise JobError(_summarize(outcome["message"]), outcome["status"])


def _summarize(message: str) -> str:
    """A failure's heading and its exception, without the frames between them."""
    heading, *lines = message.splitlines() or [""]
    last_frame = max((n for n, line in enumerate(lines) if line.startswith(" ")), default=-1)
    return "\n".join([heading, *lines[last_frame + 1 :]])[:_FAILURE_REASON_CHARACTERS]


def _write_failure(environment: Environment, message: str) -> None:
    """SageMaker shows only the file's beginning, and a traceback's point is at its end."""
    summary = _summarize(message)
    # The first account stays, which may be the script's own.
    with contextlib.suppress(OSError):
        environment.failure_file.parent.mkdir(parents=True, exist_ok=True)
        with environment.failure_file.open("x", errors="backslashreplace") as file:
            file.write(f"{summary}\n" if summary == message else f"{summary}\n\n{message}\n")
