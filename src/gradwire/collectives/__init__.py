"""Collective operations. Every worker runs all of this package.

A call in `api` or `objects` has `operations` build an `Operation`, and gives it to a `Communicator` of the
`world`. The group's engine in `negotiation` pairs it with the peers' operations, by messages over the `mesh`,
and then runs it on one of the `transports`.

Another front end, such as `horovod`, needs only `world`, `operations` and the names here.
"""

from gradwire.collectives.compiled import eager
from gradwire.collectives.derivatives import GradientRule, with_gradient
from gradwire.collectives.future import Future
from gradwire.collectives.group import Communicator
from gradwire.collectives.operation import Match, Operation
from gradwire.collectives.reduction import Reduction
from gradwire.collectives.transports.base import Transport

__all__ = [
    "Communicator",
    "Future",
    "GradientRule",
    "Match",
    "Operation",
    "Reduction",
    "Transport",
    "eager",
    "with_gradient",
]
