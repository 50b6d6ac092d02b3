"""Makes one commit whole on all workers, and keeps the last one.

A commit has three stages on each worker:

1. `_exchange`: pack what is private, and trade snapshots. These go to spare buffers, so the last commit
   stays whole. A worker that gets through is *ready*.
2. `_confirm`: a barrier. Whoever passes it knows that all workers are ready.
3. `_keep`: copy the common tensors over those of the last commit. No peer's death can interrupt this.

A worker that is ready when the barrier fails cannot tell whether others have passed. It keeps both commits.
So if any survivor has given up commit n - 1, all survivors hold commit n; otherwise all hold n - 1. Either
way, they all hold the lowest of their newest commits, and the common tensors need only one copy.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from gradwire.collectives import operations, world
from gradwire.collectives.gpu import await_gpu_results
from gradwire.collectives.operation import Match, Operation
from gradwire.collectives.transports.base import Transport, only
from gradwire.state import copies, parts
from gradwire.state.elastic import contents

_NAME = "state.commit"
# Up to this total, every worker keeps every snapshot, and one survivor is enough.
_EVERYWHERE_BYTES = 1 << 20


@dataclass
class Commit:
    number: int
    step: int  # how often the script had called `state.commit()`
    workers: int
    rank: int | None  # ours when it was made; None in a worker that joined later
    is_divided: bool
    snapshots: dict[int, Tensor]  # by the rank that packed them
    common: contents.Common


class ChangeRequests(NamedTuple):
    """What a worker has heard that the job should do after this commit."""

    stop: bool
    resize: bool


class _Announcement(NamedTuple):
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

    def make(self, state: parts.Parts, step: int, requests: ChangeRequests) -> ChangeRequests:
        """Every worker calls this, and gets all workers' requests. No error leaves `held` half changed."""
        await_gpu_results()
        state.settle()
        for store in state.stores:
            store.commit(self.next_number)
        own, received = self._buffers[0]
        live = contents.capture(state, own)
        notes, snapshots = self._exchange(live, requests, received)
        settings = world.current().settings
        is_divided = any(note.is_divided for note in notes)
        commit = Commit(self.next_number, step, settings.workers, settings.rank, is_divided, snapshots, {})
        try:
            self._confirm()
        except Exception:
            commit.common = copies.mirror(live.common, {})
            self.held.append(commit)
            raise
        self._keep(commit, live.common)
        return _combined(notes)

    def settle_on(self, commit: Commit | None, next_number: int) -> None:
        """In a new generation: forgets all other commits."""
        self.held, self.next_number = [commit] if commit else [], next_number
        self._renew_buffers()  # a transfer that was abandoned may yet write to the old ones

    def _renew_buffers(self) -> None:
        self._buffers = [(copies.Buffer(), copies.Buffer()) for _ in range(2)]

    def _exchange(
        self, live: contents.Contents, requests: ChangeRequests, buffer: copies.Buffer
    ) -> tuple[list[_Announcement], dict[int, Tensor]]:
        def run(transport: Transport, match: Match) -> tuple[list[_Announcement], dict[int, Tensor]]:
            notes = [_Announcement(*note) for note in match.notes]
            return notes, _trade(transport, notes, live.snapshot, buffer)

        note = _Announcement(*requests, len(live.snapshot), live.is_divided, world.current().settings.host)
        return world.resolve(None).run(Operation(_NAME, {"kind": "commit"}, run, note=note))

    def _confirm(self) -> None:
        world.resolve(None).run(operations.barrier(_NAME))

    def _keep(self, commit: Commit, common: contents.Common) -> None:
        commit.common = copies.mirror(common, self.held[0].common if self.held else {})
        self.held, self.next_number = [commit], commit.number + 1
        self._buffers.reverse()


def share_requests(requests: ChangeRequests) -> ChangeRequests:
    """All there is to a commit in a job that cannot recover, and so has no use for a copy."""
    operation = Operation(_NAME, {"kind": "commit"}, lambda _, match: match.notes, note=requests)
    return _combined([ChangeRequests(*note) for note in world.resolve(None).run(operation)])


def choose_keepers(hosts: Sequence[str]) -> list[int]:
    """For each rank, the one that keeps its snapshot: on the next host, or else the next rank."""
    by_host: dict[str, list[int]] = {}
    for rank, host in enumerate(hosts):
        by_host.setdefault(host, []).append(rank)
    groups = list(by_host.values())
    keepers = [0] * len(hosts)
    for ranks, following in zip(groups, groups[1:] + groups[:1], strict=True):
        for index, rank in enumerate(ranks):
            keepers[rank] = following[(index + (following is ranks)) % len(following)]
    return keepers


def _combined(notes: Sequence[_Announcement | ChangeRequests]) -> ChangeRequests:
    return ChangeRequests(any(note.stop for note in notes), any(note.resize for note in notes))


def _trade(
    transport: Transport, notes: list[_Announcement], own: Tensor, buffer: copies.Buffer
) -> dict[int, Tensor]:
    """The snapshots that this worker is to keep, its own included."""
    rank, sizes = transport.index, [note.nbytes for note in notes]
    if transport.size == 1:
        return {rank: own}
    # A resize may take away a worker and its keeper together.
    if sum(sizes) <= _EVERYWHERE_BYTES or _combined(notes).resize:
        received = buffer.first(sum(sizes))
        snapshots = received.split(sizes)
        snapshots[rank].copy_(own)
        transport.allgather(received, sizes)
        return dict(enumerate(snapshots))
    keepers = choose_keepers([note.host for note in notes])
    kept = {owner: sizes[owner] for owner, keeper in enumerate(keepers) if keeper == rank}
    received = buffer.first(sum(kept.values()))
    counts = [only(keeper, size, transport.size) for keeper, size in zip(keepers, sizes, strict=True)]
    transport.alltoall(own, counts, received)
    snapshots = received.split(list(kept.values())) if kept else ()
    return {rank: own, **dict(zip(kept, snapshots, strict=True))}
