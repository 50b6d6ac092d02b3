"""Roles, ranks, hosts and settings, as the environment gives them. Every process reads them."""

from gradwire.job.cores import usable_cores
from gradwire.job.hosts import Host, Slot, number, parse_hosts, place, read_hostfile
from gradwire.job.roles import Role, label
from gradwire.job.settings import LOOPBACK, Settings
from gradwire.job.variables import Variables

__all__ = [
    "LOOPBACK",
    "Host",
    "Role",
    "Settings",
    "Slot",
    "Variables",
    "label",
    "number",
    "parse_hosts",
    "place",
    "read_hostfile",
    "usable_cores",
]
