"""The worker that a feed serves. Its rank, and the number of workers, change with the job's generation."""

import torch

from gradwire.errors import PeerError
from gradwire.membership import Member

_EMPTY_SHARE = (
    "It held an empty share of a short batch from its feed; if the model cannot take a batch of no samples, "
    'pass empty_share="pad" to gw.Feed'
)


class FeedWorker:
    def __init__(self, member: Member) -> None:
        self._member = member
        self._foreign_place: tuple[int, int] | None = None
        self._has_hinted = False
        self._is_alone = member.settings.workers == 1 and not member.settings.elastic

    @property
    def initial_workers(self) -> int:
        return foreign[1] if (foreign := self._foreign()) else self._member.settings.initial_workers

    @property
    def place(self) -> tuple[int, int]:
        """(rank, workers)"""
        settings = self._member.settings
        return self._foreign() or (settings.rank, settings.workers)

    @property
    def label(self) -> str:
        return f"worker {self.place[0]}"

    def check_generation(self) -> None:
        """Ends a wait for feeders, which would hold up the other workers' recovery."""
        member = self._member
        if member.settings.elastic and not member.is_newcomer and (cause := member.disruption):
            raise PeerError(f"{self.label} stopped waiting for its feeders, because {cause}")

    def note_empty_share(self, is_held: bool) -> None:
        """Many models fail on a batch of nothing, with a message that points nowhere near the feed."""
        if is_held:
            self._member.crash_hint = _EMPTY_SHARE
        elif self._has_hinted:
            self._member.crash_hint = None
        self._has_hinted = is_held

    def _foreign(self) -> tuple[int, int] | None:
        """Our place in a DDP job that no launcher we know has started. Lightning forms one late, in `fit`."""
        distributed = torch.distributed
        if self._is_alone and distributed.is_available() and distributed.is_initialized():
            self._foreign_place = distributed.get_rank(), distributed.get_world_size()
            self._is_alone = False
        return self._foreign_place
