"""What an optimizer asks of its `feed=`."""

from typing import Any, Protocol

from torch import nn

from gradwire.collectives import world
from gradwire.errors import UsageError


class HasShare(Protocol):
    @property
    def last_share(self) -> tuple[int, int] | None: ...


class ShareWeights(Protocol):
    def claim(self) -> float:
        """What the batch in training counts for, so that the mean over the ranks is the global batch's."""

    def is_padding(self) -> bool:
        """In place of `claim`, for a pass whose weight the script gives."""

    def peek_padding(self) -> bool:
        """The same, without taking it that a backward pass has used the batch."""


class _LastShare:
    """For an object of the script's own that only says what its last share was."""

    def __init__(self, feed: HasShare) -> None:
        self._feed = feed

    def claim(self) -> float:
        share = self._feed.last_share
        return 1.0 if not share or not share[1] else share[0] * world.size() / share[1]

    def is_padding(self) -> bool:
        return not self.claim()

    peek_padding = is_padding


def check_feed(feed: Any, group: object) -> None:
    if not hasattr(type(feed), "__weights__") and not hasattr(feed, "last_share"):
        raise UsageError(
            f"feed= takes a gw.Feed, not a {type(feed).__name__}. Give the dataset to gw.Feed, and loop over "
            "that; or keep your loader, and use `with optimizer.weighted(count):`"
        )
    if group is not None:
        raise UsageError("feed= takes a gw.Feed, which serves the whole job and so cannot go with group=")


def weights_of(feed: Any, model: nn.Module) -> ShareWeights:
    find = getattr(type(feed), "__weights__", None)
    return _LastShare(feed) if find is None else find(feed, model)
