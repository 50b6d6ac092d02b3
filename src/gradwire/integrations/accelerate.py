"""An Accelerate loop on a feed. See `docs/huggingface.md`."""

from collections.abc import Iterator
from typing import Any

from accelerate import Accelerator
from accelerate.utils import send_to_device

from gradwire.feed.client.feed import Feed
from gradwire.feed.client.loader import FeedLoader
from gradwire.integrations.loading import loader_for, weight_of_last_share

__all__ = ["prepare_feed"]


def prepare_feed(accelerator: Accelerator, feed: Feed) -> "_PreparedFeed":
    """In place of `accelerator.prepare(loader)`. `save_state` and `load_state` then include the feed."""
    loader = loader_for(feed, accelerator.num_processes)
    accelerator.register_for_checkpointing(loader)
    return _PreparedFeed(accelerator, loader)


class _PreparedFeed:
    """`feed.as_loader()`, which also tells `accelerator.accumulate` when an epoch ends."""

    # Accelerate reads these two. Nothing is repeated to fill the last batch, so there is no remainder to cut.
    end_of_dataloader = False
    remainder = 0

    def __init__(self, accelerator: Accelerator, loader: FeedLoader) -> None:
        self._accelerator, self._loader = accelerator, loader

    @property
    def weight(self) -> float:
        """Multiply the latest batch's mean loss by this. It is 1 unless the workers' shares differ."""
        return weight_of_last_share(self._loader)

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        accelerator, loader = self._accelerator, self._loader
        gradients = accelerator.gradient_state
        gradients.dataloader_references = [*gradients.dataloader_references, self]
        try:
            for batch in loader:
                self.end_of_dataloader = not loader.__plan__().samples_at(loader.state_dict()["position"])
                yield send_to_device(batch, accelerator.device) if accelerator.device_placement else batch
        finally:
            others = [each for each in gradients.dataloader_references if each is not self]
            gradients.dataloader_references = others
