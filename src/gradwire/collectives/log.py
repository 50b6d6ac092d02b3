"""`gw.log`."""

import operator
from typing import Any

from gradwire.collectives import world
from gradwire.collectives.compiled import eager
from gradwire.errors import UsageError
from gradwire.runtime.context import context
from gradwire.trace.meter import meter


@eager
def log(*, step: int | None = None, **metrics: Any) -> None:
    """Records numbers, or tensors of one element, under this worker's rank: `gw.log(loss=loss)`.

    `step` is by default the number of optimizer steps so far. Never communicates, and never waits for a GPU.
    """
    world.current()
    step = meter.step if step is None else _checked(step)
    if (current := context.recorder) is not None:
        for name, value in metrics.items():
            current.metrics.add(name, step, value)
        current.wake()


def _checked(step: Any) -> int:
    if not hasattr(step, "__index__") or not 0 <= operator.index(step) < 1 << 63:
        raise UsageError(f"gw.log(step=...) takes a whole number from 0, not {step!r:.80}")
    return operator.index(step)
