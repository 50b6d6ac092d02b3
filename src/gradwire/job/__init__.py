"""Roles, ranks, hosts and settings. The environment is read here and nowhere else."""

from gradwire.job.cores import usable_cores
from gradwire.job.roles import Role, label
from gradwire.job.settings import Settings

__all__ = ["Role", "Settings", "label", "usable_cores"]
