"""State that a training function can roll back, and the loop that retries the function."""

import copy
import queue
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import wraps
from typing import Any, TypeVar

from gradwire.trace.meter import meter
from horovod.common import generations
from horovod.common.exceptions import HorovodInternalError, HostsUpdatedInterrupt
from horovod.common.generations import ElasticCall

Result = TypeVar("Result")

# The flag in `update_res` for hosts that only went away.
_ONLY_REMOVED = 1


class State(ABC):
    """`bcast_object` gives every rank the object of rank 0, as `hvd.broadcast_object` does."""

    def __init__(self, bcast_object: Callable[[Any], Any], get_rank: Callable[[], int]) -> None:
        self._bcast_object, self._rank = bcast_object, get_rank
        self._reset_callbacks: list[Callable[[], object]] = []
        self._host_updates: queue.SimpleQueue[int] = queue.SimpleQueue()

    @abstractmethod
    def save(self) -> None:
        """Keeps a copy in memory."""

    @abstractmethod
    def restore(self) -> None:
        """Goes back to the last copy."""

    @abstractmethod
    def sync(self) -> None:
        """Gives every rank the state of rank 0."""

    def reset(self) -> None:  # noqa: B027 (most state needs nothing)
        """Adapts to a new set of ranks."""

    def commit(self) -> None:
        """Collective: all ranks commit at the same point."""
        self.save()
        generations.count_commit()
        self.check_host_updates()

    def check_host_updates(self) -> None:
        """Collective. Raises `HostsUpdatedInterrupt` on every rank if rank 0 has heard of a change."""
        updates = [self._host_updates.get() for _ in range(self._host_updates.qsize())]
        if generations.resize_wanted():
            updates.append(_ONLY_REMOVED)  # a newcomer asks for the sync itself
        if updates := self._bcast_object(updates):
            raise HostsUpdatedInterrupt(skip_sync=all(update == _ONLY_REMOVED for update in updates))

    def on_hosts_updated(self, timestamp: float, update_res: int) -> None:
        self._host_updates.put(update_res)

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        self._reset_callbacks.extend(callbacks)

    def on_reset(self) -> None:
        self._host_updates = queue.SimpleQueue()
        self.reset()
        for callback in self._reset_callbacks:
            callback()


class ObjectState(State):
    """Each keyword becomes an attribute. A change in place is rolled back too."""

    def __init__(
        self, bcast_object: Callable[[Any], Any], get_rank: Callable[[], int], **kwargs: Any
    ) -> None:
        super().__init__(bcast_object, get_rank)
        self._adopt(kwargs)

    def save(self) -> None:
        self._adopt({name: getattr(self, name) for name in self._saved_state})

    def restore(self) -> None:
        for name, saved in self._saved_state.items():
            self._saved_state[name] = _refilled(saved, self._copy_of(self._copies[name]))
            setattr(self, name, self._saved_state[name])

    def sync(self) -> None:
        """Sends the objects that rank 0 saved last, which replace later assignments everywhere."""
        self._adopt(self._bcast_object(self._saved_state))

    def _adopt(self, values: dict[str, Any]) -> None:
        # The objects themselves are kept too, since the script may hold them under other names.
        self._saved_state = values
        self._copies = {name: self._copy_of(value) for name, value in values.items()}
        for name, value in values.items():
            setattr(self, name, value)

    def _copy_of(self, value: Any) -> Any:
        try:
            return copy.deepcopy(value, {id(each): each for each in self._restored_in_place()})
        except (TypeError, RuntimeError):  # a lock, or a tensor in a graph: Horovod never copies
            return value

    def _restored_in_place(self) -> Iterable[Any]:
        """Objects that a copy refers to, rather than duplicates."""
        return ()


def run_fn(func: Callable[..., Result], reset: Callable[[], object]) -> Callable[..., Result]:
    """Calls `func(state, ...)` until it returns.

    After a failure or a change of hosts, the workers regroup, and then all of them call `reset`.
    """

    @wraps(func)
    def run(state: State, *args: Any, **kwargs: Any) -> Result:
        call = ElasticCall()
        cause: HorovodInternalError | HostsUpdatedInterrupt | None = None
        while True:
            try:
                with nullcontext() if cause is None else meter.recovering(cause):
                    _resume(state, call, reset, cause)
                cause = None  # its traceback holds the failed step's tensors
                try:
                    result = func(state, *args, **kwargs)
                except SystemExit as request:
                    if not request.code:
                        call.quit()
                    raise
                call.leave()
                return result
            except HorovodInternalError as error:
                if not call.can_recover(error):
                    raise
                state.restore()
                cause = error
            except HostsUpdatedInterrupt as interrupt:
                # `check_host_updates` may come without a commit, and `sync` sends saved values.
                state.save()
                cause = interrupt

    return run


def _resume(
    state: State,
    call: ElasticCall,
    reset: Callable[[], object],
    cause: HorovodInternalError | HostsUpdatedInterrupt | None,
) -> None:
    if cause is not None:
        call.regroup(cause if isinstance(cause, HorovodInternalError) else None)
    if cause is not None or call.is_newcomer:
        reset()
    root = call.agree(isinstance(cause, HostsUpdatedInterrupt) and cause.skip_sync)
    if cause is not None:
        state.on_reset()
    if root is not None:
        with call.syncing_from(root):
            state.sync()
            # Otherwise a newcomer's next rollback would go back to its untrained state.
            state.save()


def _refilled(target: Any, source: Any) -> Any:
    """`target` with the contents of `source` if it is a container, and otherwise `source`."""
    if target is source or not isinstance(target, list | dict | set):
        return source
    target.clear()
    if isinstance(target, list):
        target.extend(source)
    else:
        target.update(source)
    return target
