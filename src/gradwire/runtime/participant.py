"""How whatever holds training state takes part in a save, a load, a commit, a rollback and a new generation.

A user's object, such as a feed or a store, names its participants in a method `__participants__`. They are
internal objects, so the user's class gains no public name. They may be made afresh for each call, and nobody
keeps one longer than an operation, so they can refer to their owner without a cycle.

`gw.State` finds them in its parts, and in the layers of its modules. An owner that is also given to
`World.follow` hears of each new generation, whether or not it is in a State.

    save        settle, worker_state, save_shards
    load        settle, misfit, match_saved, check_shards, load_shards, load_worker_state
    warm start  as a load, with verify_shards and salvage in place of match_saved
    commit      settle, commit, worker_state, progress, common_tensors
    recovery    suspend, leave_generation, enter_generation, roll_back, forget_step,
                and then load_worker_state and load_progress, or else a load
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

from gradwire.runtime.context import context

if TYPE_CHECKING:
    from torch import Tensor

    from gradwire.storage.shards import ShardFile

OBJECT = "object"
STORE = "store"
SLICE = "optimizer_slice"


class Participant:
    """Every method has a default that does nothing. Every worker calls each, unless it says otherwise.

    `kind` names the form of `worker_state` in a checkpoint. A participant of no kind only follows
    generations, and its owner is saved through `state_dict`, if it has one. Two kinds are special:

    - A `STORE` may have shards, and several owners, which give equal participants. Its place among its
      owner's stores is part of the stored format.
    - A `SLICE` is one worker's share of a state. It has "pieces", each with an "index", "start" and "stop".
    """

    kind: str | None = None

    # A new generation

    def leave_generation(self) -> None:
        """Drops the step under way, and what belongs to this generation. Local, and may be repeated."""

    def enter_generation(self) -> None:
        """Called once collectives work again."""

    # What one worker holds

    def worker_state(self) -> Any:
        """A nest of plain values, tensors and arrays. It needs no copies."""

    def misfit(self, kind: str, state: Any) -> str | None:
        """Why `load_worker_state` would fail half way, if it would. Changes nothing."""
        return None

    def load_worker_state(self, state: Any, *, resized: bool) -> None:
        """May keep the tensors. `resized` means another number of workers; new ranks get rank 0's state."""

    # A SLICE

    def owned_ranges(self) -> list[list[int]] | None:
        """[index, start, stop] for each piece that this worker needs today, or None if it needs all."""
        return None

    def load_slice(self, state: Any) -> None:
        """In place of `load_worker_state`, if a slice was saved. Its pieces cover `owned_ranges`."""

    # A STORE. Only rank 0 calls the methods for shards, while all workers wait.

    def add_owner(self, path: str, theirs: Participant) -> None:
        """Comes first, for each place in the State that reaches the store. `theirs` is equal to this one."""

    def match_saved(self, state: Any) -> None:
        """Shows the saved `worker_state` before a load, so that tables can be paired by their places."""

    def salvage(self, state: Any, keys: Any) -> tuple[Any, list[str]]:
        """What a warm start can load of the saved `worker_state`, or None, and a phrase for each omission.

        `keys` is rank 0's result of `verify_shards`. The calls that follow leave the omitted keys alone.
        """
        return state, []

    def settle(self) -> None:
        """Returns once everything that this worker has sent is applied."""

    def save_shards(
        self, prefix: str, *, background: bool, base: Sequence[ShardFile] = ()
    ) -> Callable[[], list[ShardFile]]:
        """Has shard i write `{prefix}.shard-{i}.safetensors`, from a copy if `background`.

        `base` is the result of an earlier save. A shard that can may write only what has changed since, and
        its files of `base` then follow the new ones in the result. So a shard's files go from new to old.

        The result is called once, perhaps from another thread while training goes on. It waits until every
        shard has finished or failed.
        """
        return list

    def verify_shards(self, files: list[ShardFile]) -> Any:
        """Describes the saved keys in JSON's types, or raises `DamagedError`."""

    def check_shards(self, files: list[ShardFile]) -> None:
        """Changes nothing. Raises `DamagedError` for a damaged file, `UsageError` if the keys do not fit."""

    def load_shards(self, files: list[ShardFile]) -> None:
        """Replaces the contents with those of any number of saved shards."""

    def commit(self, number: int) -> None:
        """Has the shards mark a commit. They keep the last two. A barrier follows."""

    def suspend(self) -> Any:
        """Precedes `leave_generation`. Returns plain facts that a new worker lacks."""

    def roll_back(self, facts: Any, number: int | None) -> bool:
        """Reconnects with a survivor's facts, and takes the shards back to a commit. A barrier follows.

        False, on all workers alike, means that a shard lacks it. The owner is then unusable until a load.
        """
        return True

    # Commits, which stay in memory

    def progress(self) -> Any:
        """What a commit holds and a checkpoint does not, such as gradients that wait for a step."""

    def common_tensors(self) -> Iterable[Tensor]:
        """Live tensors that are equal on all workers, so that a commit needs one copy on each host."""
        return ()

    def is_divided(self) -> bool:
        """Whether another number of workers would need the state and progress of every worker."""
        return False

    def steps(self) -> tuple[int, bool]:
        """How many updates it has made, and whether gradients wait for the next."""
        return 0, False

    def forget_step(self) -> None:
        """Clears what a step that was cut short leaves behind, and no load touches."""

    def load_progress(self, progress: Any, everyones: Sequence[Any]) -> None:
        """`everyones` has each earlier worker's progress if a divided commit is resized, and else none."""


def participants_of(owner: object) -> Sequence[Participant]:
    """Empty for an object that is none of gradwire's."""
    find = getattr(type(owner), "__participants__", None)
    return () if find is None else find(owner)


class StateDicts(threading.local):
    """What a module's `state_dict` and `load_state_dict` do about its tables, whose rows are in a store."""

    tables: Literal["warn", "skip", "include"] = "warn"


@contextmanager
def tables_in_state_dicts(how: Literal["skip", "include"]) -> Iterator[None]:
    """For this thread. "skip" is for a caller that saves the stores itself, and "include" copies all rows."""
    state_dicts = context.part(StateDicts)
    before, state_dicts.tables = state_dicts.tables, how
    try:
        yield
    finally:
        state_dicts.tables = before
