"""What exists between `hvd.init()` and `hvd.shutdown()`."""

import operator
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple, cast
from weakref import WeakSet

from gradwire import allgather_object
from gradwire.collectives import Communicator, Future, Match, Operation, Transport, world
from gradwire.errors import Error, UsageError
from gradwire.job import Role, number
from gradwire.runtime.context import context
from gradwire.trace.timeline import Timeline
from horovod.common.exceptions import HorovodInternalError, internal_error
from horovod.common.options import Options

NOT_INITIALIZED = "Horovod has not been initialized; use hvd.init()."


class _HorovodProcess:
    """What outlasts a session."""

    def __init__(self) -> None:
        self.session: HorovodSession | None = None
        # Each optimizer has one, with a `forget` for the reductions that end with a session.
        self.reducers: WeakSet[Any] = WeakSet()
        # Never restarted, so that a handle from before a shutdown cannot name a later operation.
        self.handle_numbers = count(1)


process = context.part(_HorovodProcess)


class _HorovodFuture(Future[Any]):
    def wait(self, timeout_s: float | None = None) -> Any:
        try:
            return super().wait(timeout_s)
        except Error as error:
            raise internal_error(error) from error


class HorovodGroup(Communicator):
    """Its calls show in the timeline and fail with Horovod's errors, also those that gradwire makes on it."""

    future_type = _HorovodFuture

    def __init__(self, session: "HorovodSession", *arguments: Any) -> None:
        super().__init__(*arguments)
        self._session = session

    def run(self, operation: Operation) -> Any:
        self._session.admit(operation)
        try:
            return super().run(operation)
        except Error as error:
            raise internal_error(error) from error

    def submit(
        self,
        operation: Operation,
        finish: Callable[[Any], Any] | None = None,
        *,
        in_background: bool = True,
        rows: Sequence[str] = (),
    ) -> Future[Any]:
        """`rows` name the operation's tensors in the timeline, where its own name does not."""
        self._session.admit(operation, rows)
        try:
            return super().submit(operation, finish, in_background=in_background)
        except Error as error:
            raise internal_error(error) from error


class RegisteredSet(NamedTuple):
    ranks: list[int]
    group: HorovodGroup
    aliases: list[Any]  # the ProcessSet objects that stand for it


class HorovodSession:
    """Constructing one waits for the other ranks, as Horovod's `init` does, and makes it the current one.

    Horovod's rank r is the job's rank `job_ranks[r]`. The two differ only after `init(comm=...)`.
    """

    def __init__(self, options: Options, comm: Any) -> None:
        self.options = options
        self.dynamic_process_sets = False
        # In a worker that joined a running job, until it reaches the elastic function where the others wait.
        self.is_late = False
        # The rank that a broadcast from rank 0 really comes from.
        self.acting_root = 0
        self._world = world.start(options.settings)
        settings = self._world.settings
        everyone = range(settings.workers)
        self.job_ranks = sorted(everyone if comm is None or comm == [] else ranks_of(comm, settings.rank))
        if settings.rank not in self.job_ranks:
            raise UsageError(
                f"{settings.label} called hvd.init(comm={comm!r}), which leaves it out: "
                "give each rank a list that includes it, or call init on the members only"
            )
        self.size = len(self.job_ranks)
        self.default_group = self.new_group(range(self.size), "horovod")
        self._timeline: Timeline | None = None
        self._mark_cycles = False
        self._unnamed = count(1)
        hosts = self.gather(settings.host)
        self.slot = number(Role.WORKER, hosts)[self.job_ranks.index(settings.rank)]
        if settings.elastic and comm is None:
            # Scripts choose their GPU by it, so a newcomer must not get a number that a survivor began with.
            self.slot = replace(self.slot, local_rank=settings.device_index)
        self.is_homogeneous = len(set(Counter(hosts).values())) == 1

        self.process_sets: dict[int, RegisteredSet] = {}
        self.handles: dict[int, Any] = {}
        self.in_flight: dict[tuple[Communicator, str], Any] = {}
        self._world.on_shutdown(self._close)
        process.session = self

    def new_group(self, ranks: Sequence[int], purpose: str) -> HorovodGroup:
        members = [self.job_ranks[rank] for rank in ranks]
        return cast(HorovodGroup, self._world.new_group(members, purpose, partial(HorovodGroup, self)))

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, apart from the script's own calls."""
        return allgather_object(value, name="horovod.agreement", group=self.default_group)

    def admit(self, operation: Operation, rows: Sequence[str] = ()) -> None:
        """Comes before each operation on one of the session's groups."""
        if self.is_late:
            raise UsageError(
                f"rank {self.slot.rank} joined a running job, whose other ranks are past this {operation}: "
                "move the call into the function that hvd.elastic.run decorates, "
                "or keep its value in the state"
            )
        if self._timeline is not None:
            self._trace(self._timeline, operation, rows)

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
        if process.session is self:
            process.session = None
            for reducer in list(process.reducers):
                reducer.forget()
        self.stop_timeline()
        for set_id, registered in self.process_sets.items():
            for process_set in registered.aliases:
                process_set.process_set_id = None if set_id else 0


def is_open() -> bool:
    return process.session is not None


def current() -> HorovodSession:
    """For the calls that raise ValueError before `init`."""
    if process.session is None:
        raise UsageError(NOT_INITIALIZED)
    return process.session


def for_collective() -> HorovodSession:
    if process.session is None:
        raise HorovodInternalError(NOT_INITIALIZED)
    return process.session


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
