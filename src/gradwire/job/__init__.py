"""Roles, ranks, hosts and settings, as the environment gives them."""

from gradwire.job.cores import usable_cores
from gradwire.job.roles import Role, label
from gradwire.job.settings import Settings

__all__ = ["Role", "Settings", "label", "usable_cores"]
