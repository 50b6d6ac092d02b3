"""torch's handles of a call that is under way: its `Work`, and that work's future."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch

from gradwire.collectives import Future, Operation
from gradwire.collectives.mailbox import Transfer
from gradwire.errors import UsageError
from gradwire.runtime import torch_compat
from gradwire.runtime.threads import Background, SerialExecutor

_NO_TIMEOUT = timedelta(0)
_POSTPONE_S = 0.5


class Callbacks:
    """Where one group's futures complete, and so run their callbacks.

    A callback may make collective calls of its own, as PowerSGD's do, while the script makes others. Their
    order then differs among ranks. So a callback's calls take the `name` of the operation that it follows,
    and pair only with those of the same callbacks on the other ranks.
    """

    def __init__(self) -> None:
        self._running = threading.local()
        self._thread: SerialExecutor | None = None

    @property
    def name(self) -> str | None:
        """The name for a call that this thread makes now."""
        return getattr(self._running, "name", None)

    def run(self, after: Operation | None, callback: Callable[..., Any], *arguments: Any) -> Any:
        outer, self._running.name = self.name, after and f"in a callback of call {after.serial}"
        try:
            return callback(*arguments)
        finally:
            self._running.name = outer

    def complete_later(self, complete: Callable[[], None]) -> None:
        """The group's limit on outstanding operations bounds this queue."""
        self._thread = self._thread or SerialExecutor("futures")
        self._thread.submit(complete)


class Postponed:
    """A call that was submitted with no thread to run it, and is left for whoever waits for it.

    Nobody may, or only in C++. So the thread of the group's futures takes it up after a while.
    """

    def __init__(self, call: Future[Any], callbacks: Callbacks) -> None:
        self._call, self._due_at = call, time.monotonic() + _POSTPONE_S
        self._awaited = threading.Event()
        callbacks.complete_later(self._take_up)

    def done(self) -> bool:
        return self._call.done()

    def wait(self, timeout_s: float | None = None) -> None:
        try:
            self._call.wait(timeout_s)
        finally:
            self._awaited.set()

    def _take_up(self) -> None:
        self._awaited.wait(self._due_at - time.monotonic())
        with suppress(Exception):  # the call keeps its error for its own waiter
            self._call.wait()


_Call = Future[Any] | Postponed | Transfer


class _Promise(torch.futures.Future[Any]):
    """A future that a waiting thread completes by itself, so that a callback can wait for another one.

    DDP waits in C++, where a Python error loses its type and text. So a backward pass first waits here for
    the futures that were made in it, and raises their errors as they are.
    """

    def __init__(self, callbacks: Callbacks, operation: Operation | None, drive: Callable[[], None]) -> None:
        super().__init__()
        self._callbacks, self._operation, self._drive = callbacks, operation, drive
        if operation is not None and torch_compat.is_in_backward():
            torch_compat.after_backward(self.wait)

    def wait(self) -> Any:
        self._drive()
        return super().wait()

    def add_done_callback(self, callback: Callable[[Any], Any]) -> None:
        super().add_done_callback(lambda _: self._callbacks.run(self._operation, callback, self))

    def then(self, callback: Callable[[Any], Any]) -> "_Promise":
        following = _Promise(self._callbacks, self._operation, self._drive)

        def follow(done: _Promise) -> None:
            try:
                result = callback(done)
            except Exception as error:
                following.set_exception(error)
            else:
                following.set_result(result)

        self.add_done_callback(follow)
        return following


class _Completion:
    """Completes a future once, on whichever thread first finds its call finished."""

    def __init__(self, call: _Call, tensors: list[Any]) -> None:
        self._call, self._tensors = call, tensors
        self.unfulfilled: list[_Promise] = []  # emptied when it is done, which ends the reference cycle

    def __call__(self) -> None:
        failure = None
        try:
            self._call.wait()
        except Exception as error:
            failure = error
        try:
            promise = self.unfulfilled.pop()
        except IndexError:
            return
        if failure is None:
            promise.set_result(self._tensors)
        else:
            promise.set_exception(failure)


class Work(torch_compat.Work):
    """`tensors` are those that the call writes. A transfer has no `operation`."""

    _promise: _Promise | None = None

    def __init__(
        self,
        call: _Call,
        tensors: list[Any],
        callbacks: Callbacks,
        ranks: Sequence[int],
        operation: Operation | None = None,
    ) -> None:
        super().__init__()
        self._call, self._tensors, self._callbacks = call, tensors, callbacks
        self._ranks, self._operation = ranks, operation

    def wait(self, timeout: timedelta = _NO_TIMEOUT) -> bool:
        self._call.wait(timeout.total_seconds() or None)
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self._call.done()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        try:
            if self.is_completed():
                self.wait()
        except Exception as error:
            return error
        return None

    def result(self) -> list[Any]:
        self.wait()
        return self._tensors

    def source_rank(self) -> int:
        """The sender's rank in the group."""
        if not isinstance(self._call, Transfer) or self._call.sends or self._call.peer is None:
            raise UsageError("source_rank() is for the work of a recv, after wait()")
        return self._ranks.index(self._call.peer)

    def get_future(self) -> torch.futures.Future[Any]:
        if self._promise is None:
            complete = _Completion(self._call, self._tensors)
            self._promise = _Promise(self._callbacks, self._operation, complete)
            complete.unfulfilled.append(self._promise)
            if self.is_completed():
                complete()
            elif self._operation is None:
                Background("future", complete)  # transfers end in any order, so none may queue behind another
            else:
                self._callbacks.complete_later(complete)
        return self._promise
