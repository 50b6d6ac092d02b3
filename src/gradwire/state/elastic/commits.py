"""Makes one commit whole on all workers, and keeps the last one.

A commit has three stages on each worker:

1. `_exchange`: write what is private, and trade snapshots. These go to spare buffers, so the last commit
   stays whole. A worker that gets through is *ready*.
2. `_confirm`: a barrier. Whoever passes it knows that all workers are ready.
3. `_keep`: copy the common tensors over those of the last commit. The workers of a host have one copy, in
   memory that outlives any of them. Each writes a part, and waits until the others have written theirs.

A worker that is ready when stage 2 or 3 fails cannot tell how far the others have come. But its own tensors
are untouched, since the script is still in the call. So it copies all of them, and keeps both commits.
If anybody has passed the barrier, all survivors therefore hold commit n. If one of them does not, nobody has
written over commit n - 1, and all hold that. Either way, the lowest of their newest commits is whole.

Nothing is left to copy when the call returns, so the script may then change any tensor in any way.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from gradwire.collectives import world
from gradwire.collectives.gpu import await_gpu_results
from gradwire.collectives.header import Match
from gradwire.collectives.operation import Operation
from gradwire.collectives.transports.base import Neighbours, Transport
from gradwire.state import copies, parts
from gradwire.state.elastic.contents import Contents
from gradwire.state.elastic.implicit import ImplicitParts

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
    common: Tensor


class ChangeRequests(NamedTuple):
    """What a worker has heard that the job should do after this commit."""

    stop: bool
    resize: bool
    defers_stop: bool = False  # whatever the others have heard


class _Announcement(NamedTuple):
    stop: bool
    resize: bool
    defers_stop: bool
    nbytes: int
    common_digest: int
    is_divided: bool
    host: str


class _AllTo(Sequence[int]):
    """One rank's counts for an alltoall. As lists, all ranks' would take the square of their number."""

    def __init__(self, target: int, count: int, size: int) -> None:
        self._target, self._count, self._ranks = target, count, range(size)

    def __len__(self) -> int:
        return len(self._ranks)

    def __getitem__(self, rank: Any) -> Any:
        return self._count * (self._ranks[rank] == self._target)


class Commits:
    """`held` has the last commit, or two after a loss in the middle of one, oldest first."""

    def __init__(self, first_number: int, implicit: ImplicitParts) -> None:
        self.held: list[Commit] = []
        self.next_number, self.implicit = first_number, implicit
        self._renew_buffers()

    def make(self, state: parts.Parts, step: int, requests: ChangeRequests) -> ChangeRequests:
        """Every worker calls this, and gets all workers' requests. No error leaves `held` half changed."""
        self.implicit.settle()
        await_gpu_results()
        state.settle()
        for store in state.stores:
            store.commit(self.next_number)
        live = Contents(state, self.implicit)
        notes, snapshots = self._exchange(live, requests)
        if not snapshots:  # what should be equal is not, as under local SGD
            live = Contents(state, self.implicit, trusts_common=False)
            notes, snapshots = self._exchange(live, requests)
        settings, is_divided = world.current().settings, any(note.is_divided for note in notes)

        def commit(common: Tensor) -> Commit:
            return Commit(
                self.next_number, step, settings.workers, settings.rank, is_divided, snapshots, common
            )

        try:
            self.held = [commit(self._confirm(live))]
        except Exception:
            live.common.write(own := copies.Buffer().first(live.common.nbytes))
            self.held.append(commit(own))
            raise
        self.next_number += 1
        self._for_snapshots.reverse()
        return _combined(notes)

    def settle_on(self, commit: Commit | None, next_number: int) -> None:
        """In a new generation: forgets all other commits."""
        self.held, self.next_number = [commit] if commit else [], next_number
        self._renew_buffers()  # an abandoned transfer, or an evicted worker, may yet write to the old ones

    def _renew_buffers(self) -> None:
        self._for_snapshots, self._for_common = [copies.Buffer(), copies.Buffer()], copies.Buffer()

    def _exchange(
        self, live: Contents, requests: ChangeRequests
    ) -> tuple[list[_Announcement], dict[int, Tensor]]:
        """Gives no snapshots, on all workers alike, if their common tensors differ."""

        def run(transport: Transport, match: Match) -> tuple[list[_Announcement], dict[int, Tensor]]:
            notes = [_Announcement(*note) for note in match.notes]
            is_alike = len({note.common_digest for note in notes}) == 1
            return notes, _trade(transport, notes, live, self._for_snapshots[0]) if is_alike else {}

        host = world.current().settings.host
        note = _Announcement(*requests, live.snapshot_bytes, live.common.digest(), live.is_divided, host)
        return world.resolve(None).run(Operation(_NAME, {"kind": "commit"}, run, note=note))

    def _confirm(self, live: Contents) -> Tensor:
        """Pairing the operation is the barrier."""
        operation = Operation(_NAME, {"kind": "confirm"}, lambda transport, _: self._keep(live, transport))
        return world.resolve(None).run(operation)

    def _keep(self, live: Contents, transport: Transport) -> Tensor:
        neighbours = transport.neighbours
        common = _claim(self._for_common, live.common.nbytes, live, neighbours)
        if neighbours is None:
            live.common.write(common)
        else:
            live.common.write(common, neighbours.index, neighbours.size)
            neighbours.meet()
        return common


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
    stop = any(note.stop for note in notes) and not any(note.defers_stop for note in notes)
    return ChangeRequests(stop, any(note.resize for note in notes))


def _claim(
    buffer: copies.Buffer, nbytes: int, live: Contents, shared_with: Neighbours | None = None
) -> Tensor:
    block = buffer.first(nbytes, shared_with)
    if live.gpus:
        buffer.pin(next(iter(live.gpus)))
    return block


def _trade(
    transport: Transport, notes: list[_Announcement], live: Contents, buffer: copies.Buffer
) -> dict[int, Tensor]:
    """The snapshots that this worker is to keep, its own included."""
    rank, sizes, neighbours = transport.index, [note.nbytes for note in notes], transport.neighbours
    if neighbours is not None and neighbours.size == transport.size:  # so nothing need be sent
        snapshots = _claim(buffer, sum(sizes), live, neighbours).split_with_sizes(sizes)
        live.write_snapshot(snapshots[rank])
        neighbours.meet()
        return dict(enumerate(snapshots))
    # A resize may take away a worker and its keeper together.
    if transport.size == 1 or sum(sizes) <= _EVERYWHERE_BYTES or _combined(notes).resize:
        block = _claim(buffer, sum(sizes), live)
        snapshots = block.split_with_sizes(sizes)
        live.write_snapshot(snapshots[rank])
        transport.allgather(block, sizes)
        return dict(enumerate(snapshots))
    keepers = choose_keepers([note.host for note in notes])
    kept = {owner: sizes[owner] for owner, keeper in enumerate(keepers) if keeper == rank}
    block = _claim(buffer, sizes[rank] + sum(kept.values()), live)
    own, received = block[: sizes[rank]], block[sizes[rank] :]
    live.write_snapshot(own)
    counts = [_AllTo(keeper, size, transport.size) for keeper, size in zip(keepers, sizes, strict=True)]
    transport.alltoall(own, counts, received)
    return {rank: own, **dict(zip(kept, received.split_with_sizes(list(kept.values())), strict=True))}
