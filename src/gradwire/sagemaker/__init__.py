"""Training jobs on Amazon SageMaker. `gw.init()` is all that a script needs; these are conveniences."""

from gradwire.job.sagemaker import Channel, Environment, InstanceGroup
from gradwire.job.sagemaker import read_environment as environment
from gradwire.sagemaker.script import run, split_on_host, worker_files

__all__ = ["Channel", "Environment", "InstanceGroup", "environment", "run", "split_on_host", "worker_files"]
