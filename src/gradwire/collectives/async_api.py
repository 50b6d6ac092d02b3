"""Moved to `api`."""

from gradwire.collectives.api import *  # noqa: F403
