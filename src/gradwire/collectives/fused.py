"""Moved to `operations`."""

from gradwire.collectives.operations import grouped_allreduce as allreduce
from gradwire.collectives.reduction import Reduction

__all__ = ["Reduction", "allreduce"]
