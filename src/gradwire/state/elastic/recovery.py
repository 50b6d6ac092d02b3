"""Takes every worker of a new generation back to one commit, or else to the last checkpoint.

All decisions follow from the reports that the workers gave to `regroup`, so all decide alike. Any step may
meet another loss. The recovery then starts over, which is safe: it changes no commit that it may need again.
"""

import gc
import logging
from collections.abc import MutableMapping, Sequence
from typing import Any, NamedTuple, NoReturn

from torch import Tensor

from gradwire.collectives import api, world
from gradwire.collectives.objects import allgather_object, broadcast_object
from gradwire.errors import Error, PeerError, UsageError
from gradwire.job import Role
from gradwire.membership.records import list_ranks
from gradwire.state import copies, parts
from gradwire.state.checkpoint import background, loading
from gradwire.state.checkpoint.folder import History
from gradwire.state.elastic import contents, saves
from gradwire.state.elastic.commits import Commit, Commits
from gradwire.state.elastic.implicit import ImplicitParts
from gradwire.trace.meter import meter

_NAME = "gw.elastic"

logger = logging.getLogger("gradwire")


class _Held(NamedTuple):
    """A `Commit` without its tensors."""

    number: int
    step: int
    workers: int
    rank: int | None
    is_divided: bool
    snapshots: list[int] | None  # None for all, since every worker gets every report

    @classmethod
    def of(cls, commit: Commit) -> "_Held":
        snapshots = None if len(commit.snapshots) == commit.workers else [*commit.snapshots]
        return cls(commit.number, commit.step, commit.workers, commit.rank, commit.is_divided, snapshots)

    def has(self, earlier: int) -> bool:
        return self.snapshots is None or earlier in self.snapshots


class _Report(NamedTuple):
    knows_job: bool
    call: int
    next_number: int
    held: list[_Held]
    store_facts: list[Any]


class Regrouped(NamedTuple):
    reports: list[_Report]  # by new rank
    cause: str


class _Plan(NamedTuple):
    """The commit to return to. Lists are by new rank."""

    commit: _Held
    holdings: list[_Held | None]
    sources: list[int]  # the earlier rank whose private state each worker takes
    needs_all: bool

    def lacking(self) -> list[int]:
        """The earlier ranks whose snapshot some worker needs, and does not have."""
        if not self.needs_all:
            wishes = zip(self.sources, self.holdings, strict=True)
            return sorted({source for source, held in wishes if not (held and held.has(source))})
        partial = [held for held in self.holdings if held is None or held.snapshots is not None]
        return [e for e in range(self.commit.workers) if not all(held and held.has(e) for held in partial)]

    def holder_of(self, earlier: int) -> int | None:
        return next((rank for rank, held in enumerate(self.holdings) if held and held.has(earlier)), None)

    def lost(self) -> list[int]:
        return [earlier for earlier in self.lacking() if self.holder_of(earlier) is None]


class WorkerRecovery:
    """Made on entering `gw.elastic`. It notes how things stand then, as they do in a script that is rerun.

    `call` counts this process's calls of elastic functions.
    """

    def __init__(
        self, named_parts: MutableMapping[str, Any], history: History, commits: Commits, call: int
    ) -> None:
        self._parts, self._history, self._commits, self._call = named_parts, history, commits, call
        self._world = world.current()
        self._first_mark = self._world.mark()
        self._first_names = frozenset(named_parts)
        self._first_modes = {
            name: participant.progress()
            for name, participant in parts.Parts(named_parts).participants.items()
            if participant.kind == parts.MODULE
        }
        # Whether this worker knows the job's stores and checkpoints.
        self._knows_job = not self._world.is_newcomer

    def regroup(self, loss: PeerError | None) -> Regrouped:
        """Leaves this generation, and waits for the next."""
        if loss is None:
            background.join()
        facts = [store.suspend() for store in parts.Parts(self._parts).stores]
        self._world.leave_generation()
        try:
            background.wait()
        except Error as error:  # `saves` deals with one that the loss cut short
            if world.find_loss(error) is None:
                raise
        if not self._world.is_newcomer:
            gc.collect()  # failed operations, and their gradients, hang in cycles with their errors
        held = [_Held.of(commit) for commit in self._commits.held]
        own = _Report(self._knows_job, self._call, self._commits.next_number, held, facts)
        generation = self._world.member.regroup(own, loss)
        reports = [_Report(*peer.report) for peer in generation.workers]
        reports = [report._replace(held=[_Held(*fields) for fields in report.held]) for report in reports]
        return Regrouped(reports, generation.cause)

    def restore(self, regrouped: Regrouped) -> int:
        """Enters the new generation and restores the parts. Gives the step that they are at."""
        reports = regrouped.reports
        plan = _agree(reports, self._commits)
        self._world.enter_generation(self._first_mark)
        if len({report.call for report in reports}) > 1:
            _give_up(
                UsageError,
                f"{regrouped.cause}. A new worker reruns the script, so it can join only the first call of "
                "an elastic function: put all training in one call",
            )
        live, implicit = parts.Parts(self._parts), self._commits.implicit
        if misfit := implicit.meshes.misfit():
            _give_up(UsageError, f"{regrouped.cause}. {misfit}")
        shards_are_intact = self._rejoin(live, reports, None if plan is None else plan.commit.number)
        for participant in (implicit.participants | live.participants).values():
            participant.forget_step()
        if plan is None:
            obstacle = "No worker holds a commit"
        elif not shards_are_intact:
            obstacle = "A KVStore shard is gone"
        elif lost := plan.lost():
            obstacle = f"The private state of {list_ranks(Role.WORKER, lost)} is gone, and so is its copy"
        else:
            _restore(live, implicit, _hand_over(plan, self._commits), plan)
            step = plan.commit.step
            saves.make_good(self._parts, self._history, plan.commit.number, step, regrouped.cause)
            return step
        self._commits.settle_on(None, self._commits.next_number)
        remedy = "" if plan is None or shards_are_intact else ", or raise `gradwire run --replicas`"
        step = self._return_to_checkpoint(live, f"{regrouped.cause}. {obstacle}", remedy)
        saves.make_good(self._parts, self._history, None, step, regrouped.cause)
        return step

    def _rejoin(self, live: parts.Parts, reports: Sequence[_Report], number: int | None) -> bool:
        """Rolls the stores back, and tells new workers of the checkpoints. False if a shard is gone."""
        informant = next((rank for rank, report in enumerate(reports) if report.knows_job), 0)
        stores = zip(live.stores, reports[informant].store_facts, strict=True)
        intact = [store.roll_back(facts, number) for store, facts in stores]
        self._history.adopt(broadcast_object(self._history.summary(), informant, name=_NAME))
        saves.share_outstanding(informant)
        self._knows_job = True
        # This is also the barrier that lets every worker resume a store before anybody uses it.
        return all(allgather_object(all(intact), name=_NAME))

    def _return_to_checkpoint(self, live: parts.Parts, reason: str, other_remedy: str) -> int:
        live.drop_values(but=self._first_names)  # the load brings back those that were saved
        for name in self._first_modes.keys() & live.participants.keys():
            live.participants[name].load_progress(self._first_modes[name], ())
        for visit in self._history.places_to_return_to():
            if loading.load(self._parts, self._history, visit.url, visit.client):
                if world.rank() == 0:
                    logger.warning("gradwire: %s; returning to the last checkpoint in %s.", reason, visit.url)
                step, meter.step = visit.steps
                return step
        remedy = f"Call state.save() regularly{other_remedy}"
        _give_up(Error, f"{reason}, and there is no checkpoint to return to. {remedy}")


def _agree(reports: Sequence[_Report], commits: Commits) -> _Plan | None:
    """Chooses the commit that `commits.py` shows all survivors to hold, and forgets any other."""
    if not any(report.held for report in reports):
        commits.settle_on(None, max(report.next_number for report in reports) + 1)
        return None
    number = min(report.held[-1].number for report in reports if report.held)
    commits.settle_on(next((commit for commit in commits.held if commit.number == number), None), number + 1)
    holdings = [next((held for held in report.held if held.number == number), None) for report in reports]
    commit = next(held for held in holdings if held)
    if commit.workers == len(reports):
        return _Plan(commit, holdings, list(range(len(reports))), needs_all=False)
    sources = [
        min(commit.snapshots or [0]) if held is None or held.rank is None else held.rank for held in holdings
    ]
    return _Plan(commit, holdings, sources, commit.is_divided)


def _hand_over(plan: _Plan, commits: Commits) -> Commit:
    """Sends each worker what it lacks of the commit. Snapshots go to all, in case of another loss."""
    rank, everyone = world.rank(), range(len(plan.holdings))
    snapshots = commits.held[0].snapshots if commits.held else {}
    for earlier in plan.lacking():
        holder = plan.holder_of(earlier)
        assert holder is not None
        snapshots.setdefault(earlier, _copy_from(holder, snapshots.get(earlier), everyone))
    lacking = [other for other in everyone if plan.holdings[other] is None]
    source = next(other for other in everyone if other not in lacking)
    if lacking and rank in (source, *lacking):
        common = _copy_from(source, commits.held[0].common if commits.held else None, [source, *lacking])
        if rank != source:
            number, step, workers, _, is_divided, _ = plan.commit
            commits.settle_on(Commit(number, step, workers, None, is_divided, snapshots, common), number + 1)
    return commits.held[0]


def _copy_from(source: int, block: Tensor | None, ranks: Sequence[int]) -> Tensor:
    """The source's bytes, on each of these ranks. Another's own block may be shared, and is left alone."""
    nbytes = broadcast_object(block is not None and len(block), source, name=_NAME, group=ranks)
    if block is None or world.rank() != source:
        block = copies.Buffer(0).first(nbytes)
    return api.broadcast_(block, source, name=_NAME, group=ranks)


def _restore(live: parts.Parts, implicit: ImplicitParts, commit: Commit, plan: _Plan) -> None:
    resized = commit.workers != world.size()
    contents.restore(
        live,
        implicit,
        commit.common,
        commit.snapshots[plan.sources[world.rank()]],
        [commit.snapshots[earlier] for earlier in range(commit.workers)] if plan.needs_all else (),
        resized=resized,
        # A copy of another worker's random state would repeat that worker's dropout.
        keeps_own_random=resized and commit.rank is None,
    )


def _give_up(kind: type[Error], reason: str) -> NoReturn:
    member = world.current().member
    member.give_up()
    raise kind(f"{member.settings.label} cannot recover: {reason}") from None
