"""Hugging Face's Trainer on a feed. See `docs/huggingface.md`."""

import math
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
import transformers

from gradwire.errors import UsageError
from gradwire.feed.client.feed import Feed
from gradwire.feed.client.loader import FeedLoader
from gradwire.integrations.loading import loader_for, weight_of_last_share

__all__ = ["FeedTrainer"]

_IGNORED_LABEL = -100


class FeedTrainer(transformers.Trainer):
    """A Trainer whose `train_dataset` may be a `gw.Feed`, which then does the batching and the collating."""

    _feed_loader: FeedLoader | None = None
    _loss_weights: deque[float]  # of the batches that Trainer has fetched, and has yet to train on

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, (Feed, FeedLoader)):
            self._feed_loader = None
            return super().get_train_dataloader()
        self._feed_loader = loader_for(self.train_dataset, self.args.world_size)
        return self._feed_loader

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Moves the feed to the checkpoint's step, and loads none of the batches before it."""
        if self._feed_loader is None:
            return super().get_resumed_dataloader(dataloader, num_batches)
        plan = self._feed_loader.__plan__()
        epoch = self.state.global_step // math.ceil(plan.steps / self.args.gradient_accumulation_steps)
        if not math.isclose(self.state.epoch, reached := epoch + num_batches / plan.steps):
            raise UsageError(
                f"the saved step {self.state.global_step} was at epoch {self.state.epoch:.4g}, but with "
                f"this feed it is at {reached:.4g}. Resume with the same data, global_batch_size and "
                "gradient_accumulation_steps, or pass ignore_data_skip=True to start an epoch afresh"
            )
        # A sampler has a plan for each epoch.
        dataloader.load_state_dict(dataloader.state_dict() | {"epoch": epoch, "position": 0})
        plan = self._feed_loader.__plan__()
        place = {"position": plan.position_after(num_batches), "size": plan.size, "order": plan.order}
        dataloader.load_state_dict(dataloader.state_dict() | place)
        return dataloader

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        if self._feed_loader is None:
            return super().get_batch_samples(epoch_iterator, num_batches, device)
        batches, weights = [], []
        for batch in islice(epoch_iterator, num_batches):
            batches.append(batch)
            weights.append(weight_of_last_share(self._feed_loader))
        is_shared = self.args.average_tokens_across_devices
        counted = [
            batch if weight or not is_shared else _without_labels(batch)
            for batch, weight in zip(batches, weights, strict=True)
        ]
        _, labels = super().get_batch_samples(iter(counted), num_batches, device)
        # A loss that is divided by all workers' labels is weighted already, but for padding.
        self._loss_weights = deque(map(bool, weights) if is_shared and labels is not None else weights)
        return batches, labels

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        weight = 1 if self._feed_loader is None else self._loss_weights.popleft()
        if weight == 1:
            return super().training_step(*args, **kwargs)
        # Not an override of `compute_loss`, since subclasses replace that method and do not call ours.
        compute_loss, attributes = self.compute_loss, self.__dict__
        own = attributes.get("compute_loss")
        attributes["compute_loss"] = lambda *args, **kwargs: compute_loss(*args, **kwargs) * weight
        try:
            return super().training_step(*args, **kwargs)
        finally:
            del attributes["compute_loss"]
            if own is not None:
                attributes["compute_loss"] = own


def _without_labels(batch: Any) -> dict[str, Any]:
    return {
        name: torch.full_like(value, _IGNORED_LABEL)
        if name in ("labels", "shift_labels") and isinstance(value, torch.Tensor)
        else value
        for name, value in batch.items()
    }
