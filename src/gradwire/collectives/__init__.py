"""Collective operations. Every worker runs all of this package.

A call in `api` or `objects` has `operations` build an `Operation`, and gives it to a `Communicator` of the
`world`. The group's engine in `negotiation` pairs it with the peers' operations, by messages over the `mesh`,
and then runs it on one of the `transports`.

Another front end, such as `horovod`, needs only `world`, `operations` and the names here.
They are imported when asked for, so that `mesh` and `negotiation` can run without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradwire.collectives.compiled import eager as eager
    from gradwire.collectives.derivatives import GradientRule as GradientRule
    from gradwire.collectives.derivatives import with_gradient as with_gradient
    from gradwire.collectives.future import Future as Future
    from gradwire.collectives.group import Communicator as Communicator
    from gradwire.collectives.header import Match as Match
    from gradwire.collectives.operation import Operation as Operation
    from gradwire.collectives.reduction import Reduction as Reduction
    from gradwire.collectives.transports.base import Transport as Transport

_MODULE_BY_NAME = {
    "Communicator": "group",
    "Future": "future",
    "GradientRule": "derivatives",
    "Match": "header",
    "Operation": "operation",
    "Reduction": "reduction",
    "Transport": "transports.base",
    "eager": "compiled",
    "with_gradient": "derivatives",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
