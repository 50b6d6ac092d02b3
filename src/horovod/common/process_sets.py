"""Subsets of the ranks that make collective calls of their own."""

from collections.abc import Sequence
from itertools import count
from typing import Any

from gradwire.errors import UsageError
from horovod.common import session
from horovod.common.session import HorovodGroup, HorovodSession, RegisteredSet


class ProcessSet:
    """Usable once it has been given to `init` or `add_process_set`. Until then its methods answer None."""

    def __init__(self, ranks_or_comm: Any) -> None:
        self.process_set_id: int | None = None
        self.ranks: list[int] | None = None
        self.mpi_comm: Any = None
        if session.is_communicator(ranks_or_comm):
            self.mpi_comm = ranks_or_comm
        else:
            self.ranks = sorted(session.ranks_of(ranks_or_comm, 0))

    def size(self) -> int | None:
        return None if self.process_set_id is None else len(self._members())

    def rank(self) -> int | None:
        """This process's position in the set. Raises ValueError outside it."""
        if self.process_set_id is None:
            return None
        own = session.current().slot.rank
        if own not in self._members():
            raise UsageError(f"rank {own} is not in {self}: ask process_set.included() first")
        return self._members().index(own)

    def included(self) -> bool | None:
        return None if self.process_set_id is None else session.current().slot.rank in self._members()

    def __repr__(self) -> str:
        return (
            f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks}, mpi_comm={self.mpi_comm})"
        )

    def _members(self) -> list[int]:
        assert self.process_set_id is not None
        return session.current().process_sets[self.process_set_id].ranks


global_process_set = ProcessSet([])
global_process_set.process_set_id = 0


def add_process_set(process_set: ProcessSet | Sequence[int]) -> ProcessSet:
    """Every rank calls this alike, member or not."""
    current = _dynamic_session("add_process_set")
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    if process_set.process_set_id is not None:
        raise UsageError(f"{process_set} has been added already")
    register(current, [process_set])
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """Every rank calls this alike. False for the global set, and for one that is not registered."""
    current = _dynamic_session("remove_process_set")
    set_id = process_set.process_set_id
    if not set_id:
        return False
    _check_alike(current.gather(f"remove {process_set.ranks if process_set.mpi_comm is None else 'a comm'}"))
    _, group, aliases = current.process_sets.pop(set_id)
    group.close()
    for alias in aliases:
        alias.process_set_id = None
    return True


def group_of(process_set: ProcessSet) -> HorovodGroup:
    """The group for a collective call of this rank's."""
    if process_set.process_set_id is None:
        raise UsageError(f"{process_set} is not registered: give it to hvd.init or hvd.add_process_set")
    group = session.for_collective().process_sets[process_set.process_set_id].group
    if group.own_rank not in group.ranks:
        raise UsageError(
            f"rank {session.current().slot.rank} made a call on {process_set}, which leaves it out: "
            "call only where process_set.included()"
        )
    return group


def register_world(current: HorovodSession) -> None:
    current.process_sets[0] = RegisteredSet(list(range(current.size)), current.default_group, [])
    _bind(current, global_process_set, 0)


def register(current: HorovodSession, process_sets: Sequence[ProcessSet], *, may_exist: bool = False) -> None:
    """Collective. All ranks judge the same declarations, so all of them raise or none does.

    A communicator stands for as many sets as the ranks hold different ones, as after a split.
    """
    own = [
        sorted(session.ranks_of(each.ranks if each.mpi_comm is None else each.mpi_comm, current.slot.rank))
        for each in process_sets
    ]
    shown = [
        ranks if each.mpi_comm is None else "a comm" for each, ranks in zip(process_sets, own, strict=True)
    ]
    gathered = current.gather(f"add {shown}")
    _check_alike(gathered)
    wanted = own
    if "a comm" in shown:
        columns = zip(*current.gather(own), strict=True)
        wanted = [list(ranks) for column in columns for ranks in sorted(set(map(tuple, column)))]

    ids = {tuple(ranks): set_id for set_id, (ranks, _, _) in current.process_sets.items()}
    for position, ranks in enumerate(wanted):
        if not ranks or len(set(ranks)) < len(ranks) or ranks[0] < 0 or ranks[-1] >= current.size:
            raise UsageError(f"a process set needs distinct ranks from 0 to {current.size - 1}, not {ranks}")
        if ranks in wanted[:position] or (tuple(ranks) in ids and not (may_exist and ids[tuple(ranks)])):
            raise UsageError(f"a process set of the ranks {ranks} exists already: use that one")
    for ranks in wanted:
        if tuple(ranks) not in ids:
            set_id = ids[tuple(ranks)] = next(free for free in count() if free not in current.process_sets)
            current.process_sets[set_id] = RegisteredSet(
                ranks, current.new_group(ranks, "horovod process set"), []
            )
    for process_set, ranks in zip(process_sets, own, strict=True):
        _bind(current, process_set, ids[tuple(ranks)])


def _bind(current: HorovodSession, process_set: ProcessSet, set_id: int) -> None:
    ranks, _, aliases = current.process_sets[set_id]
    process_set.process_set_id, process_set.ranks = set_id, list(ranks)
    aliases.append(process_set)


def _check_alike(requests: Sequence[str]) -> None:
    for rank, request in enumerate(requests):
        if request != requests[0]:
            raise UsageError(
                f"members or not, all ranks must change sets alike, but rank 0 asked to {requests[0]} "
                f"and rank {rank} to {request}"
            )


def _dynamic_session(call: str) -> HorovodSession:
    current = session.current()
    if not current.dynamic_process_sets:
        raise UsageError(f'{call} needs hvd.init(process_sets="dynamic") or HOROVOD_DYNAMIC_PROCESS_SETS=1')
    return current
