"""`gw.State`: everything that a run needs in order to resume."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gradwire.errors import UsageError
from gradwire.storage.urls import Url
from gradwire.training.checkpoint import background as background_saves
from gradwire.training.checkpoint import catalog, loading, saving

_RESERVED_NAMES = ("commit", "load", "save", "wait")


class State:
    """Named parts, which are this object's attributes: `state.epoch += 1`. Assigning a new name adds a part.

    A part is a module, an optimizer, anything else with `state_dict` and `load_state_dict`, a KVStore or
    Trainer, a random generator, or a plain value. Each worker's global random state is always included.
    """

    __slots__ = ("__dict__", "__weakref__", "_history")

    def __init__(self, /, **parts: Any) -> None:
        object.__setattr__(self, "_history", catalog.History())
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

    def save(
        self, url: Url, *, keep: int | None = None, background: bool = False, client: Any = None
    ) -> None:
        """Add a checkpoint to the folder `url`, then delete all but the newest `keep`.

        Every worker calls this, between the same two steps. With `background`, it returns once the state is
        copied; a failure is then raised by the next `save`, `load` or `wait`, or else fails the process at
        exit. Whatever fails, earlier checkpoints stay whole.
        """
        self.wait()
        saving.save(vars(self), self._history, url, client, keep=keep, in_background=background)

    def load(self, url: Url, *, client: Any = None) -> bool:
        """Restore the newest intact checkpoint in `url`, or the one that `url` is. False if there is none.

        Every worker calls this. Objects and tensors are restored in place; other values are replaced, so
        read them from the State afterwards. If all checkpoints are damaged, or this State has a part that
        does not fit, it raises and changes nothing.
        """
        self.wait()
        return loading.load(vars(self), self._history, url, client)

    def wait(self) -> None:
        """Return when this process has no background save under way, or raise that save's failure."""
        background_saves.wait()
