"""The handle of a collective that runs in the background."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from gradwire.collectives.gpu import hand_over
from gradwire.collectives.negotiation.engine import GroupEngine
from gradwire.collectives.operation import Misfit, Operation
from gradwire.errors import DeadlineError, MismatchError

T = TypeVar("T")


class Future(Generic[T]):
    """Leave the operation's tensors alone until `wait` has returned. It runs whether or not anybody waits."""

    def __init__(
        self, operation: Operation, engine: GroupEngine | None, finish: Callable[[Any], T] | None
    ) -> None:
        self._operation, self._engine, self._finish = operation, engine, finish

    def done(self) -> bool:
        """Whether `wait` would return, or raise, at once."""
        return self._operation.finished

    def wait(self, timeout_s: float | None = None) -> T:
        """The result, or the operation's error. A `DeadlineError` from `timeout_s` leaves it running.

        For CUDA tensors, the current stream waits instead of this thread, once the work is queued.
        """
        operation = self._operation
        if not operation.finished and self._engine is not None:
            self._engine.wait(operation, timeout_s)
        if not operation.finished:
            raise DeadlineError(f"{operation} has not finished after {timeout_s} s; wait again")
        result = outcome(operation)
        if self._finish is not None:
            result = operation.result = self._finish(result)
            self._finish = None
        return result


def outcome(operation: Operation) -> Any:
    """The result of a finished operation, or its error."""
    if operation.error is not None:
        raise operation.error
    if type(operation.result) is Misfit:
        raise MismatchError(operation.result.problem)
    if operation.finished_on_gpu is not None:
        hand_over(operation)
    return operation.result
