"""Makes one commit whole on all workers, and keeps the last one.

A commit has three stages on each worker:

1. `_exchange`: pack what is private, and trade parcels. These go to spare buffers, so the last commit stays
   whole. A worker that gets through is *ready*.
2. `_confirm`: a barrier. Whoever passes it knows that all workers are ready.
3. `_keep`: copy the common tensors over those of the last commit. No peer's death can interrupt this.

A worker that is ready when the barrier fails cannot tell whether others have passed. It keeps both commits.
So if any survivor has given up commit n - 1, all survivors hold commit n; otherwise all hold n - 1. Either
way, they all hold the lowest of their newest commits, and the common tensors need only one copy.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from gradwire.collectives import operations, world
from gradwire.collectives.gpu import await_gpu_results
from gradwire.collectives.operation import Match, Operation
from gradwire.collectives.transports.base import Transport, only
from gradwire.state import copies
from gradwire.state.checkpoint import parts
from gradwire.state.elastic import contents

_NAME = "state.commit"
# Up to this total, every worker keeps every parcel, and one survivor is enough.
_EVERYWHERE_BYTES = 1 << 20


@dataclass
class Commit:
    number: int
    step: int  # how often the script had called `state.commit()`
    workers: int
    rank: int | None  # ours when it was made; None in a worker that joined later
    is_divided: bool
    parcels: dict[int, Tensor]  # by the rank that packed them
    common: contents.Common


class Wishes(NamedTuple):
    """What a worker has heard that the job should do after this commit."""

    stop: bool
    resize: bool


class _Note(NamedTuple):
    stop: bool
    resize: bool
    nbytes: int
    is_divided: bool
    host: str


class Commits:
    """`held` has the last commit, or two after a loss in the middle of one, oldest first."""

    def __init__(self, first_number: int) -> None:
        self.held: list[Commit] = []
        self.next_number = first_number
        self._renew_buffers()

    def make(self, named_parts: Mapping[str, Any], step: int, wishes: Wishes) -> Wishes:
        """Every worker calls this, and gets all workers' wishes. No exception leaves `held` half changed."""
        await_gpu_results()
        stores = parts.find_stores(named_parts)
        for store in stores:
            store.checkpoint.settle()
        for store in stores:
            store.checkpoint.commit(self.next_number)
        own, received = self._buffers[0]
        live = contents.capture(named_parts, stores, own)
        notes, parcels = self._exchange(live, wishes, received)
        settings = world.current().settings
        is_divided = any(note.is_divided for note in notes)
        commit = Commit(self.next_number, step, settings.workers, settings.rank, is_divided, parcels, {})
        try:
            self._confirm()
        except Exception:
            commit.common = copies.mirror(live.common, {})
            self.held.append(commit)
            raise
        self._keep(commit, live.common)
        return _wishes(notes)

    def settle_on(self, commit: Commit | None, next_number: int) -> None:
        """In a new generation: forgets all other commits."""
        self.held, self.next_number = [commit] if commit else [], next_number
        self._renew_buffers()  # a transfer that was abandoned may yet write to the old ones

    def _renew_buffers(self) -> None:
        self._buffers = [(copies.Buffer(), copies.Buffer()) for _ in range(2)]

    def _exchange(
        self, live: contents.Contents, wishes: Wishes, buffer: copies.Buffer
    ) -> tuple[list[_Note], dict[int, Tensor]]:
        def run(transport: Transport, match: Match) -> tuple[list[_Note], dict[int, Tensor]]:
            notes = [_Note(*note) for note in match.notes]
            return notes, _trade(transport, notes, live.parcel, buffer)

        note = _Note(*wishes, len(live.parcel), live.is_divided, world.current().settings.host)
        return world.resolve(None).run(Operation(_NAME, {"kind": "commit"}, run, note=note))

    def _confirm(self) -> None:
        world.resolve(None).run(operations.barrier(_NAME))

    def _keep(self, commit: Commit, common: contents.Common) -> None:
        commit.common = copies.mirror(common, self.held[0].common if self.held else {})
        self.held, self.next_number = [commit], commit.number + 1
        self._buffers.reverse()


def share_wishes(wishes: Wishes) -> Wishes:
    """All there is to a commit in a job that cannot recover, and so has no use for a copy."""
    operation = Operation(_NAME, {"kind": "commit"}, lambda _, match: match.notes, note=wishes)
    return _wishes([Wishes(*note) for note in world.resolve(None).run(operation)])


def choose_keepers(hosts: Sequence[str]) -> list[int]:
    """For each rank, the one that keeps its parcel: on the next host, or else the next rank."""
    by_host: dict[str, list[int]] = {}
    for rank, host in enumerate(hosts):
        by_host.setdefault(host, []).append(rank)
    teams = list(by_host.values())
    keepers = [0] * len(hosts)
    for team, following in zip(teams, teams[1:] + teams[:1], strict=True):
        for index, rank in enumerate(team):
            keepers[rank] = following[(index + (following is team)) % len(following)]
    return keepers


def _wishes(notes: Sequence[_Note | Wishes]) -> Wishes:
    return Wishes(any(note.stop for note in notes), any(note.resize for note in notes))


def _trade(transport: Transport, notes: list[_Note], own: Tensor, buffer: copies.Buffer) -> dict[int, Tensor]:
    """The parcels that this worker is to keep, its own included."""
    rank, sizes = transport.index, [note.nbytes for note in notes]
    if transport.size == 1:
        return {rank: own}
    # A resize may take away a worker and its keeper together.
    if sum(sizes) <= _EVERYWHERE_BYTES or _wishes(notes).resize:
        received = buffer.first(sum(sizes))
        parcels = received.split(sizes)
        parcels[rank].copy_(own)
        transport.allgather(received, sizes)
        return dict(enumerate(parcels))
    keepers = choose_keepers([note.host for note in notes])
    wards = {ward: sizes[ward] for ward, keeper in enumerate(keepers) if keeper == rank}
    received = buffer.first(sum(wards.values()))
    counts = [only(keeper, size, transport.size) for keeper, size in zip(keepers, sizes, strict=True)]
    transport.alltoall(own, counts, received)
    parcels = received.split(list(wards.values())) if wards else ()
    return {rank: own, **dict(zip(wards, parcels, strict=True))}
