"""`gw.elastic`: calls a training function again, from its last commit, whenever the job has changed."""

import logging
import traceback
from collections.abc import Callable
from functools import partial, wraps
from typing import Concatenate, NoReturn, ParamSpec, TypeVar

from gradwire.collectives import world
from gradwire.errors import PeerError, UsageError
from gradwire.runtime.context import context
from gradwire.state import parts
from gradwire.state.checkpoint import background, saving
from gradwire.state.checkpoint.answers import LoadAnswers
from gradwire.state.elastic import commits
from gradwire.state.elastic.implicit import ImplicitParts
from gradwire.state.elastic.recovery import WorkerRecovery
from gradwire.state.state import ElasticCalls, State, history_of
from gradwire.trace.meter import meter

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

logger = logging.getLogger("gradwire")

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
        return ElasticLoop(state).run(partial(function, state, *args, **kwargs))

    return run


class ElasticLoop:
    """One call of an elastic function."""

    def __init__(self, state: State) -> None:
        self._calls = context.part(ElasticCalls)
        if self._calls.running is not None:
            raise UsageError("one elastic function called another: decorate only the outer one")
        self._implicit = ImplicitParts(parts.Parts(vars(state)))
        self.state, self._history = state, history_of(state)
        self._member = world.current().member
        call, self._calls.count = self._calls.count, self._calls.count + 1
        self._commits = commits.Commits(call * _COMMITS_PER_CALL + 1, self._implicit)
        self._recovery = WorkerRecovery(vars(state), self._history, self._commits, call)
        self._updates = 0
        self.step = self._member.step or 0

    @property
    def next_commit(self) -> int:
        return self._commits.next_number

    def run(self, function: Callable[[], Result]) -> Result:
        self._member.step = self.step
        self._member.enter_elastic()
        self._calls.running = self
        try:
            with self._implicit.watching_steps():
                return self._repeat(function)
        finally:
            self._calls.running = None

    def commit(self, *, is_step: bool = False, saved_to: str | None = None) -> None:
        step, live = self.step + is_step, parts.Parts(vars(self.state))
        # A checkpoint at the end of an accumulation is smaller, so a stop waits for that.
        may_stop = not self._is_accumulating(live)
        stop, resize = self._member.stop_requested, self._member.resize_wanted
        requests = commits.ChangeRequests(stop and may_stop, resize)
        if self._implicit.meshes:  # slices cannot be dealt out again, nor their gradients saved
            requests = commits.ChangeRequests(stop, False, not stop or self._implicit.has_sharded_gradients())
        if self._member.settings.elastic:
            requests = self._commits.make(live, step, requests)
        else:
            requests = commits.share_requests(requests)
        self.step = self._member.step = step
        if requests.stop:
            self._stop(saved_to)
        if requests.resize:
            raise _Resize

    def _repeat(self, function: Callable[[], Result]) -> Result:
        if self._member.is_newcomer:
            self._recover(None)
        context.part(LoadAnswers).share()
        while True:
            try:
                self.commit()
                result = function()
                if background.join():  # while a loss can still be made good
                    background.wait()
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
                regrouped = self._recovery.regroup(loss)  # its PeerError means that the job is over
                record.cause = regrouped.cause
                try:
                    self.step = self._member.step = self._recovery.restore(regrouped)
                    return
                except Exception as error:
                    if (loss := self._recoverable_loss(error)) is None:
                        raise

    def _recoverable_loss(self, error: Exception) -> PeerError | None:
        loss = world.find_loss(error) if self._member.settings.elastic else None
        # torch's C++ reports a failed call, and NCCL an aborted one, with no trace of the cause.
        if loss is None and isinstance(error, RuntimeError) and (disruption := self._member.disruption):
            loss = PeerError(disruption) if self._member.settings.elastic else None
        if loss is not None:
            traceback.clear_frames(error.__traceback__)  # they hold the activations of the lost step
        return loss

    def _is_accumulating(self, live: parts.Parts) -> bool:
        """Whether backward has run since the last commit, but no step. Call it once per commit."""
        steps = [participant.steps() for participant in live.participants.values()]
        before, self._updates = self._updates, sum(count for count, _ in steps)
        return before == self._updates and any(is_pending for _, is_pending in steps)

    def _stop(self, saved_to: str | None) -> NoReturn:
        place = self._history.place_to_resume_from()
        if place is not None and place.url != saved_to:
            request = background.Request(
                place.url, place.client, place.keep, (self.step, meter.step), incremental=place.incremental
            )
            saving.save(vars(self.state), self._history, request, is_stop=True)
            if not place.is_save and world.rank() == 0:
                logger.warning("gradwire: saved to %s, where the script will load from.", place.url)
        background.wait()
        if place is None and world.rank() == 0:
            logger.warning("gradwire: stopping with no checkpoint: the script has neither loaded nor saved.")
        self._member.exit_stopped(place is not None)
