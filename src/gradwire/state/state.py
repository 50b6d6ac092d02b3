"""`gw.State`: everything that a run needs in order to resume."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from gradwire.collectives import world
from gradwire.errors import UsageError
from gradwire.runtime.context import context
from gradwire.state.checkpoint import background as background_saves
from gradwire.state.checkpoint import loading, saving
from gradwire.state.checkpoint.answers import LoadAnswers
from gradwire.state.checkpoint.folder import History, Visit
from gradwire.storage import DamagedError
from gradwire.storage.urls import Url, locate
from gradwire.trace.meter import meter, timed

if TYPE_CHECKING:
    from gradwire.state.elastic.loop import ElasticLoop

_RESERVED_NAMES = ("commit", "load", "save", "wait")


class ElasticCalls:
    """A process's calls of elastic functions. At most one runs at a time."""

    count = 0
    running: ElasticLoop | None = None


class State:
    """Named parts, which are this object's attributes: `state.epoch += 1`. Assigning a new name adds a part.

    A part is a module, an optimizer, anything else with `state_dict` and `load_state_dict`, a KVStore or
    Trainer, a random generator, or a plain value. Each worker's global random state is always included.
    """

    __slots__ = ("__dict__", "__weakref__", "_history")
    _history: History

    def __init__(self, /, **parts: Any) -> None:
        object.__setattr__(self, "_history", History())
        for name, part in parts.items():
            setattr(self, name, part)

    def __setattr__(self, name: str, part: Any) -> None:
        if not name.isidentifier() or name.startswith("_") or name in _RESERVED_NAMES:
            raise UsageError(
                f"a part of a State cannot be called {name!r}: choose a Python name that does not start "
                f"with '_' and is none of {', '.join(_RESERVED_NAMES)}"
            )
        vars(self)[name] = part

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __repr__(self) -> str:
        return f"State({', '.join(vars(self))})"

    @timed("checkpoint")
    def commit(self) -> None:
        """Make this the point to which `gw.elastic` returns. Outside an elastic function, it does nothing.

        Every worker calls this, between the same two steps. It is also where the job changes size, and where
        it saves and exits after SIGTERM.
        """
        if self._loop is not None:
            self._loop.commit(is_step=True)

    @timed("checkpoint")
    def save(
        self,
        url: Url,
        *,
        keep: int | None = None,
        background: bool = False,
        incremental: bool = False,
        client: Any = None,
    ) -> None:
        """Add a checkpoint to the folder `url`, then delete all but the newest `keep`.

        Every worker calls this, between the same two steps. With `background`, it returns once the state is
        copied; a failure is then raised by the next `save`, `load` or `wait`, or else fails the process at
        exit. Whatever fails, earlier checkpoints stay whole.

        With `incremental`, tables write only the rows that were changed or deleted since the folder's last
        checkpoint. `keep` spares the checkpoints that such a one builds on.
        """
        if world.current().is_newcomer:  # the job's first workers made this save long ago
            self._history.visit(
                Visit(locate(url, client).absolute().url, client, True, True, keep, self._steps)
            )
            return
        running = context.part(ElasticCalls).running
        commit = None if running is None else running.next_commit
        request = background_saves.Request(
            url, client, keep, self._steps, commit, self._loop is not None, bool(incremental)
        )
        saving.save(vars(self), self._history, request, in_background=background)
        if self._loop is not None:  # afterwards, so that a save which a loss cuts short is made again
            self._loop.commit(saved_to=self._history.visits[-1].url)

    @timed("checkpoint")
    def load(self, url: Url, *, strict: bool = True, client: Any = None) -> bool:
        """Restore the newest intact checkpoint in `url`, or the one that `url` is. False if there is none.

        Every worker calls this. Objects and tensors are restored in place; other values are replaced, so
        read them from the State afterwards. If all checkpoints are damaged, a part was not saved, or a
        parameter has another shape, it raises and changes nothing. A worker that joins a running job gets the
        answer that the others got.

        With `strict=False`, whatever was not saved or no longer fits stays as it is, and a warning lists it.
        """
        answers = context.part(LoadAnswers)
        if (found := answers.recall()) is None:
            found = loading.load(vars(self), self._history, url, client, strict=strict)
        elif found:
            with suppress(DamagedError):  # it may be pruned by now, and the others will hand their state over
                loading.load(vars(self), self._history, url, client, strict=strict)
        answers.note(found)
        place = locate(url, client).absolute()
        self._history.visit(Visit(place.url, client, False, found, None, self._steps))
        if self._loop is not None:
            self._loop.commit()
        return found

    @timed("checkpoint")
    def wait(self) -> None:
        """Return when this process has no background save under way, or raise that save's failure."""
        background_saves.wait_for_all()

    @property
    def _loop(self) -> ElasticLoop | None:
        """While an elastic function has this State."""
        loop = context.part(ElasticCalls).running
        return loop if loop is not None and loop.state is self else None

    @property
    def _steps(self) -> tuple[int, int]:
        return 0 if self._loop is None else self._loop.step, meter.step


history_of: Callable[[State], History] = attrgetter("_history")  # for the elastic loop, and not for scripts
