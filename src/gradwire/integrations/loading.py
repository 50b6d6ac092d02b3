"""What every framework needs of a feed."""

from gradwire.errors import UsageError
from gradwire.feed.client.feed import Feed
from gradwire.feed.client.loader import FeedLoader


def loader_for(feed: Feed | FeedLoader, workers: int) -> FeedLoader:
    """`workers` is the number over which the framework averages gradients."""
    if (sharing := feed.__plan__().workers) != workers:
        raise UsageError(
            f"the feed is shared by {sharing} workers, but the framework trains on {workers}, so data "
            "would be left out or repeated. Turn its distributed mode on: without GPUs, that takes "
            "use_cpu=True for Trainer, cpu=True for Accelerator, and devices= for Lightning"
        )
    return feed.as_loader() if isinstance(feed, Feed) else feed


def weight_of_last_share(loader: FeedLoader) -> float:
    """The factor for a mean loss that makes the mean over the workers equal to the global batch's."""
    samples, total = loader.last_share or (0, 0)
    return samples * loader.__plan__().workers / total if total else 1.0
