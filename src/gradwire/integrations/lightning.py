"""Lightning's Trainer on a feed. See `docs/lightning.md`."""

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from gradwire.errors import UsageError
from gradwire.feed.client.loader import FeedLoader
from gradwire.integrations.loading import loader_for, weight_of_last_share

__all__ = ["FeedCallback"]


class FeedCallback(Callback):
    """Makes each gradient that of the mean loss over the global batch, however it falls among the workers."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loader_for(_loader_of(trainer), trainer.world_size)
        # With `max_steps`, Lightning carries a finished epoch's count of batches into the epoch that it
        # resumes with, and so ends that one after a single batch.
        epochs = trainer.fit_loop.epoch_progress.current
        batches = trainer.fit_loop.epoch_loop.batch_progress
        if epochs.processed == epochs.started and batches.current.completed >= trainer.num_training_batches:
            batches.reset_on_run()

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor) -> None:
        if (weight := weight_of_last_share(_loader_of(trainer))) != 1:
            loss.register_hook(lambda gradient: gradient * weight)


def _loader_of(trainer: Trainer) -> FeedLoader:
    if not isinstance(loader := trainer.train_dataloader, FeedLoader):
        raise UsageError(
            f"FeedCallback needs one feed.as_loader() to train on, not a {type(loader).__name__}"
        )
    return loader
