"""All that another command, such as `horovodrun`, needs to launch a job."""

from gradwire.launch.errors import exit_status
from gradwire.launch.function import run_function
from gradwire.launch.spec import JobSpec
from gradwire.launch.supervisor import run_job

__all__ = ["JobSpec", "exit_status", "run_function", "run_job"]
