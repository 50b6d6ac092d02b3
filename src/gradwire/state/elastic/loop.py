"""`gw.elastic`: calls a training function again, from its last commit, whenever the job has changed."""

import logging
import traceback
from collections.abc import Callable
from functools import partial, wraps
from itertools import count
from typing import Concatenate, NoReturn, ParamSpec, TypeVar

from gradwire.collectives import world
from gradwire.errors import PeerError, UsageError
from gradwire.optim.optimizer import DistributedOptimizer
from gradwire.state.elastic import commits
from gradwire.state.elastic.recovery import Recovery
from gradwire.state.state import State
from gradwire.trace.meter import meter

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

logger = logging.getLogger("gradwire")

_calls = count()
_COMMITS_PER_CALL = 1 << 40  # stores want numbers that only grow


class _Resize(BaseException):
    """Unwinds the function after a commit. Not an Exception, which the script might swallow."""


def elastic(
    function: Callable[Concatenate[State, Arguments], Result],
) -> Callable[Concatenate[State, Arguments], Result]:
    """Decorates a function whose first argument is a `gw.State`. Every worker calls it.

    When a process is lost or the job changes size, the State returns to its last commit and the function is
    called again, so it must keep its position in the State. It returns on no worker before it has on all.
    """
    if not callable(function):
        raise UsageError(f"gw.elastic decorates a function, not {function!r:.80}")

    @wraps(function)
    def run(state: State, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not isinstance(state, State):
            raise UsageError(f"an elastic function takes a gw.State first, not a {type(state).__name__}")
        return Loop(state).run(partial(function, state, *args, **kwargs))

    return run


class Loop:
    """One call of an elastic function."""

    _is_running = False

    def __init__(self, state: State) -> None:
        if Loop._is_running:
            raise UsageError("one elastic function called another: decorate only the outer one")
        self._state, self._parts = state, vars(state)
        self._member = world.current().member
        call = next(_calls)
        self._commits = commits.Commits(call * _COMMITS_PER_CALL + 1)
        self._recovery = Recovery(self._parts, state._history, self._commits, call)
        self._updates = 0
        self.step = self._member.step or 0

    def run(self, function: Callable[[], Result]) -> Result:
        self._member.step = self.step
        self._member.enter_elastic()
        self._attach(self)
        try:
            return self._repeat(function)
        finally:
            self._attach(None)

    def commit(self, *, is_step: bool = False, is_saved: bool = False) -> None:
        step = self.step + is_step
        # A checkpoint holds no gradients, so a stop waits for the end of an accumulation.
        may_stop = not self._is_accumulating()
        wishes = commits.Wishes(self._member.stop_requested and may_stop, self._member.resize_wanted)
        if self._member.settings.elastic:
            wishes = self._commits.make(self._parts, step, wishes)
        else:
            wishes = commits.share_wishes(wishes)
        self.step = self._member.step = step
        if wishes.stop:
            self._stop(is_saved)
        if wishes.resize:
            raise _Resize

    def _repeat(self, function: Callable[[], Result]) -> Result:
        if self._member.is_newcomer:
            self._recover(None)
        while True:
            try:
                self.commit()
                result = function()
                self._member.leave_elastic()
                return result
            except _Resize:
                loss = None
            except Exception as error:
                if (loss := self._recoverable_loss(error)) is None:
                    raise
            self._recover(loss)

    def _recover(self, loss: PeerError | None) -> None:
        with meter.recovering(loss or "the job changed") as record:
            while True:
                census = self._recovery.regroup(loss)  # its PeerError means that the job is over
                record.cause = census.cause
                try:
                    self.step = self._member.step = self._recovery.restore(census)
                    return
                except Exception as error:
                    if (loss := self._recoverable_loss(error)) is None:
                        raise

    def _recoverable_loss(self, error: Exception) -> PeerError | None:
        loss = world.find_loss(error) if self._member.settings.elastic else None
        if loss is not None:
            traceback.clear_frames(error.__traceback__)  # they hold the activations of the lost step
        return loss

    def _is_accumulating(self) -> bool:
        """Whether backward has run since the last commit, but no step. Call it once per commit."""
        optimizers = [part for part in self._parts.values() if isinstance(part, DistributedOptimizer)]
        before, self._updates = self._updates, sum(part._gradwire.step.count for part in optimizers)
        return before == self._updates and any(part._gradwire.step.is_pending for part in optimizers)

    def _stop(self, is_saved: bool) -> NoReturn:
        state = self._state
        place = state._history.place_to_resume_from()
        if place is not None and not is_saved:
            state._save(place.url, place.keep, False, place.client)
        state.wait()
        if place is None and world.rank() == 0:
            logger.warning("gradwire: stopping with no checkpoint: the script has neither loaded nor saved.")
        self._member.exit_stopped(place is not None)

    def _attach(self, loop: "Loop | None") -> None:
        Loop._is_running = loop is not None
        object.__setattr__(self._state, "_loop", loop)
