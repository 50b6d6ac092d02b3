"""`feed.as_loader()`: a feed for code that was written for a DataLoader."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch

from gradwire.errors import UsageError
from gradwire.feed.client.bookmark import Bookmark
from gradwire.feed.client.weights import ShareWeights
from gradwire.feed.sampling.plan import EpochPlan
from gradwire.runtime.participant import Participant

if TYPE_CHECKING:
    from gradwire.feed.client.feed import Feed


class FeedLoader:
    """Each loop is a new epoch from its start, but for the first after a restore. It shares the feed's place.

    This is no subclass of DataLoader, since frameworks rebuild those to divide them among the workers.
    """

    def __init__(self, feed: "Feed", bookmark: Bookmark, source: Any) -> None:
        self._feed, self._at = feed, bookmark
        self.dataset = source
        self.sampler = _Epochs(feed, bookmark)
        self.batch_sampler, self.prefetch_factor = _NoIndices(), None

    @property
    def last_share(self) -> tuple[int, int] | None:
        return self._feed.last_share

    def __len__(self) -> int:
        return len(self._feed)

    def __iter__(self) -> Iterator[Any]:
        # Nothing moves until a batch is asked for: Lightning makes its iterator, then sets the epoch.
        if self._at.position and not self._at.is_restored:
            self._at.start(self._at.epoch + 1)
        yield from self._feed

    def set_epoch(self, epoch: int) -> None:
        self._feed.set_epoch(epoch)

    def state_dict(self) -> dict[str, int]:
        return self._feed.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._feed.load_state_dict(state)

    def __participants__(self) -> list[Participant]:
        return [self._at]

    def __plan__(self) -> EpochPlan:
        return self._feed.__plan__()

    def __weights__(self, model: torch.nn.Module | None = None) -> ShareWeights:
        return self._feed.__weights__(model)


class _NoIndices:
    """Lightning looks at a loader's `batch_sampler`, and Accelerate builds a DataLoader from it."""

    def __iter__(self) -> Iterator[list[int]]:
        raise UsageError(
            "a feed cannot be rebuilt as a DataLoader, as skip_first_batches does. To resume, load its "
            "state, or use FeedTrainer or prepare_feed from gradwire.integrations"
        )


class _Epochs:
    """For loops that call `loader.sampler.set_epoch`, as DDP's and Lightning's do.

    Lightning counts an epoch that `max_steps` cut short as finished, yet resumes at the next batch. So the
    rest of a restored epoch comes first here, whatever its number, and later numbers follow on from it.
    """

    def __init__(self, feed: "Feed", bookmark: Bookmark) -> None:
        self._feed, self._at = feed, bookmark
        self._ahead = 0  # the caller's count of epochs, less the feed's

    def set_epoch(self, epoch: int) -> None:
        at = self._at
        if at.is_restored:
            is_unfinished = at.position and self._feed.__plan__().samples_at(at.position)
            self._ahead = max(epoch - at.epoch, 0) if is_unfinished else 0
        self._feed.set_epoch(max(epoch - self._ahead, 0))
