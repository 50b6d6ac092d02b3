"""Conveniences for a worker's script on Amazon SageMaker, where `gw.init()` is all that it needs."""

from gradwire.job.sagemaker import Channel, Environment, InstanceGroup
from gradwire.job.sagemaker import read_environment as environment
from gradwire.sagemaker.script import run, split_on_host, worker_files

__all__ = ["Channel", "Environment", "InstanceGroup", "environment", "run", "split_on_host", "worker_files"]
