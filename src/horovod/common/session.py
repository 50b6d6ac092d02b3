"""What exists between `hvd.init()` and `hvd.shutdown()`."""

import operator
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from typing import Any
from weakref import WeakSet

from gradwire.collectives import objects, world
from gradwire.collectives.future import Future
from gradwire.collectives.group import Communicator
from gradwire.collectives.operation import Match, Operation
from gradwire.collectives.transports.base import Transport
from gradwire.errors import Error, UsageError
from gradwire.job import Role
from gradwire.job.hosts import number
from gradwire.trace.timeline import Timeline
from horovod.common.exceptions import HorovodInternalError, internal_error
from horovod.common.options import Options

NOT_INITIALIZED = "Horovod has not been initialized; use hvd.init()."

active: "Session | None" = None
# Optimizers outlive a session. Each has a `forget`, for the reductions that end with it.
reducers: WeakSet[Any] = WeakSet()


class Session:
    """Constructing one waits for the other ranks, as Horovod's `init` does.

    Horovod's rank r is the job's rank `job_ranks[r]`. The two differ only after `init(comm=...)`.
    """

    def __init__(self, options: Options, comm: Any) -> None:
        self.options = options
        self.dynamic_process_sets = False
        # In a worker that joined a running job, until it reaches the elastic function where the others wait.
        self.is_late = False
        # The rank that a broadcast from rank 0 really comes from.
        self.acting_root = 0
        self._runtime = world.start(options.settings)
        settings = self._runtime.settings
        everyone = range(settings.workers)
        self.job_ranks = sorted(everyone if comm is None or comm == [] else ranks_of(comm, settings.rank))
        if settings.rank not in self.job_ranks:
            raise UsageError(
                f"{settings.label} called hvd.init(comm={comm!r}), which leaves it out: "
                "give each rank a list that includes it, or call init on the members only"
            )
        self.default_group = self._runtime.new_group(self.job_ranks, "horovod")
        self.size = len(self.job_ranks)
        self._timeline: Timeline | None = None
        self._mark_cycles = False
        self._unnamed = count(1)
        hosts = self.gather(settings.host)
        self.slot = number(Role.WORKER, hosts)[self.job_ranks.index(settings.rank)]
        if settings.elastic and comm is None:
            # Scripts choose their GPU by it, so a newcomer must not get a number that a survivor began with.
            self.slot = replace(self.slot, local_rank=settings.device_index)
        self.is_homogeneous = len(set(Counter(hosts).values())) == 1

        # By process set: its ranks, its group, and the objects that stand for it.
        self.process_sets: dict[int, tuple[list[int], Communicator, list[Any]]] = {}
        self.handles: dict[int, Any] = {}
        self.in_flight: dict[tuple[Communicator, str], Any] = {}
        self._runtime.on_shutdown(self._close)

    def new_group(self, ranks: Sequence[int]) -> Communicator:
        return self._runtime.new_group([self.job_ranks[rank] for rank in ranks], "horovod process set")

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, apart from the script's own calls."""
        return objects.allgather_object(value, name="horovod.agreement", group=self.lend(self.default_group))

    def lend(self, group: Communicator) -> Communicator:
        """The group, for gradwire's own functions: their calls are traced, and fail with Horovod's errors."""
        return _LentGroup(self, group)

    def run(self, group: Communicator, operation: Operation) -> Any:
        if self.is_late:
            raise self._too_early(operation)
        if self._timeline is not None:
            self._trace(self._timeline, operation, ())
        try:
            return group.run(operation)
        except Error as error:
            raise internal_error(error) from error

    def submit(
        self,
        group: Communicator,
        operation: Operation,
        finish: Callable[[Any], Any] | None = None,
        *,
        rows: Sequence[str] = (),
        in_background: bool = True,
    ) -> Future[Any]:
        """`rows` name the operation's tensors in the timeline, where its own name does not."""
        if self.is_late:
            raise self._too_early(operation)
        if self._timeline is not None:
            self._trace(self._timeline, operation, rows)
        try:
            return group.submit(operation, finish, in_background=in_background)
        except Error as error:
            raise internal_error(error) from error

    def start_timeline(self, path: str, mark_cycles: bool) -> None:
        self.stop_timeline()
        if self.slot.rank == 0:
            self._timeline, self._mark_cycles = Timeline(path), mark_cycles
            if mark_cycles:
                self._timeline.mark("CYCLE_START", time.monotonic())

    def stop_timeline(self) -> None:
        timeline, self._timeline = self._timeline, None
        if timeline is not None:
            timeline.close()

    def _too_early(self, operation: Operation) -> UsageError:
        return UsageError(
            f"rank {self.slot.rank} joined a running job, whose other ranks are past this {operation}: "
            "move the call into the function that hvd.elastic.run decorates, or keep its value in the state"
        )

    def _trace(self, timeline: Timeline, operation: Operation, rows: Sequence[str]) -> None:
        kind, run, mark_cycles = operation.signature["kind"], operation.run, self._mark_cycles
        name = (operation.name or "").partition(".")[2] or f"noname.{next(self._unnamed)}"
        called_at = time.monotonic()

        def run_and_record(transport: Transport, match: Match) -> Any:
            paired_at = time.monotonic()
            result = run(transport, match)
            phase = kind.upper()
            phases = [(f"NEGOTIATE_{phase}", called_at, paired_at), (phase, paired_at, time.monotonic())]
            timeline.record([f"{kind}.{row}" for row in rows or [name]], phases)
            if mark_cycles:
                timeline.mark("CYCLE_START", paired_at)
            return result

        operation.run = run_and_record

    def _close(self) -> None:
        global active
        if active is self:
            active = None
            for reducer in list(reducers):
                reducer.forget()
        self.stop_timeline()
        for set_id, (_, _, aliases) in self.process_sets.items():
            for process_set in aliases:
                process_set._group = None
                process_set.process_set_id = None if set_id else 0


class _LentGroup(Communicator):
    def __init__(self, session: Session, group: Communicator) -> None:
        super().__init__(group.ranks, group.own_rank, group.engine)
        self._session, self._lent = session, group

    def run(self, operation: Operation) -> Any:
        return self._session.run(self._lent, operation)

    def submit(
        self, operation: Operation, finish: Callable[[Any], Any] | None = None, *, in_background: bool = True
    ) -> Future[Any]:
        self._session.submit(self._lent, operation, in_background=in_background)
        return _LentFuture(operation, self.engine, finish)


class _LentFuture(Future[Any]):
    def wait(self, timeout_s: float | None = None) -> Any:
        try:
            return super().wait(timeout_s)
        except Error as error:
            raise internal_error(error) from error


def current() -> Session:
    """For the calls that raise ValueError before `init`."""
    if active is None:
        raise UsageError(NOT_INITIALIZED)
    return active


def for_collective() -> Session:
    if active is None:
        raise HorovodInternalError(NOT_INITIALIZED)
    return active


def wait(future: Future[Any]) -> Any:
    try:
        return future.wait()
    except Error as error:
        raise internal_error(error) from error


def is_communicator(value: Any) -> bool:
    return hasattr(value, "Get_rank") and hasattr(value, "allgather")


def ranks_of(ranks_or_comm: Any, own_rank: int) -> list[int]:
    """The members of an mpi4py communicator tell each other their ranks, so all of them must call."""
    if is_communicator(ranks_or_comm):
        return list(ranks_or_comm.allgather(own_rank))
    try:
        return list(map(operator.index, ranks_or_comm))
    except TypeError:
        raise UsageError(
            f"expected a list of ranks or an mpi4py communicator, not {ranks_or_comm!r:.100}"
        ) from None
