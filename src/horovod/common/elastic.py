"""State that a training function can roll back, and the loop that retries the function. No torch in here."""

import copy
import queue
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, TypeVar

from horovod.common.exceptions import HorovodInternalError, HostsUpdatedInterrupt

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
        self.check_host_updates()

    def check_host_updates(self) -> None:
        """Collective. Raises `HostsUpdatedInterrupt` on every rank if rank 0 has heard of a change."""
        updates = [self._host_updates.get() for _ in range(self._host_updates.qsize())]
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
    """Each keyword becomes an attribute. Saved values are copies, so a change in place is rolled back too."""

    def __init__(
        self, bcast_object: Callable[[Any], Any], get_rank: Callable[[], int], **kwargs: Any
    ) -> None:
        super().__init__(bcast_object, get_rank)
        vars(self).update(kwargs)
        self._saved_state = copy.deepcopy(kwargs)

    def save(self) -> None:
        self._saved_state = copy.deepcopy({name: getattr(self, name) for name in self._saved_state})

    def restore(self) -> None:
        vars(self).update(copy.deepcopy(self._saved_state))

    def sync(self) -> None:
        """Sends rank 0's last saved values, which replace uncommitted changes everywhere."""
        self._saved_state = self._bcast_object(self._saved_state)
        ObjectState.restore(self)


def run_fn(func: Callable[..., Result], reset: Callable[[], object]) -> Callable[..., Result]:
    """Calls `func(state, ...)` until it returns. After a failure or new hosts, `reset` comes first."""

    @wraps(func)
    def run(state: State, *args: Any, **kwargs: Any) -> Result:
        skip_sync = False
        while True:
            try:
                if not skip_sync:
                    state.sync()
                return func(state, *args, **kwargs)
            except HorovodInternalError:
                state.restore()
                skip_sync = False
            except HostsUpdatedInterrupt as interrupt:
                skip_sync = interrupt.skip_sync
            reset()
            state.on_reset()

    return run
