"""A set of workers that make collective calls together."""

from collections.abc import Callable, Sequence
from typing import Any

from gradwire.collectives.future import Future, outcome
from gradwire.collectives.header import JOIN, Match
from gradwire.collectives.negotiation.engine import GroupEngine
from gradwire.collectives.operation import Operation, StandIn
from gradwire.collectives.transports.base import Alone
from gradwire.errors import UsageError


class Group:
    """Made by `gw.new_group`. Calls pair only with calls on the same group."""

    ranks: tuple[int, ...]

    def __repr__(self) -> str:
        return f"Group(ranks={list(self.ranks)})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Group":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A saved model keeps the list of ranks, which `group=` takes too."""
        return tuple, (self.ranks,)


class Communicator(Group):
    """Every group is one of these. `Group` is what scripts may use of it, and this what gradwire may.

    A front end may subclass it, to watch operations or translate errors: see `World.new_group`.
    """

    future_type: type[Future[Any]] = Future

    def __init__(self, ranks: Sequence[int], own_rank: int, engine: GroupEngine | None) -> None:
        self.bind(ranks, own_rank, engine)

    def bind(self, ranks: Sequence[int], own_rank: int, engine: GroupEngine | None) -> None:
        """A script's groups last through a recovery, and get new engines."""
        self.ranks = tuple(ranks)
        self.size = len(self.ranks)
        self.own_rank = own_rank
        self.engine = engine  # None in a group of one, and on a rank outside the group

    def position(self, rank: int | None = None) -> int:
        """Where a rank of the job, by default ours, stands in the group."""
        rank = self.own_rank if rank is None else rank
        if rank not in self.ranks:
            raise UsageError(
                f"worker {self.own_rank}: rank {rank!r} is not among this call's {list(self.ranks)}; "
                "only members may call, and a root is a rank of the whole job"
            )
        return self.ranks.index(rank)

    def run(self, operation: Operation) -> Any:
        """Blocks until all members have made the call and it has run. Gives its result."""
        if self.engine is None:
            self._run_alone(operation)
        else:
            self.engine.run(operation)
        return outcome(operation)

    def submit(
        self, operation: Operation, finish: Callable[[Any], Any] | None = None, *, in_background: bool = True
    ) -> Future[Any]:
        """`finish` turns the result into the future's, in the thread that first waits."""
        if self.engine is None:
            self._run_alone(operation)
        else:
            self.engine.submit(operation, in_background=in_background)
        return self.future_type(operation, self.engine, finish)

    def join(self, stand_in: StandIn) -> list[int]:
        """Stands in for the others' operations until all have joined. Gives the ranks in order of arrival."""
        if self.engine is None:
            return [self.ranks[self.position()]]
        self.engine.stand_in = stand_in
        arrivals = self.run(Operation(None, {"kind": JOIN}, lambda transport, match: None))
        return [self.ranks[position] for position in arrivals]

    def close(self, *, drain: bool = True) -> None:
        if self.engine is not None:
            self.engine.close(drain=drain)

    def _run_alone(self, operation: Operation) -> None:
        self.position()
        operation.result = operation.run(Alone(), Match([operation.note], ()))
        operation.finished = True
