"""The worker that a feed serves. Its rank, and the number of workers, change with the job's generation."""

import torch

from gradwire.errors import PeerError
from gradwire.membership import Member


class FeedWorker:
    def __init__(self, member: Member) -> None:
        self._member = member
        self._foreign_place: tuple[int, int] | None = None
        settings, distributed = member.settings, torch.distributed
        self.initial_workers = settings.initial_workers
        is_alone = settings.workers == 1 and not settings.elastic
        if is_alone and distributed.is_available() and distributed.is_initialized():
            # A plain DDP job that no launcher of ours, nor any that we know, has started.
            self.initial_workers = distributed.get_world_size()
            self._foreign_place = distributed.get_rank(), self.initial_workers

    @property
    def place(self) -> tuple[int, int]:
        """(rank, workers)"""
        settings = self._member.settings
        return self._foreign_place or (settings.rank, settings.workers)

    @property
    def label(self) -> str:
        return f"worker {self.place[0]}"

    def check_generation(self) -> None:
        """Ends a wait for feeders, which would hold up the other workers' recovery."""
        member = self._member
        if member.settings.elastic and not member.is_newcomer and (cause := member.disruption):
            raise PeerError(f"{self.label} stopped waiting for its feeders, because {cause}")
