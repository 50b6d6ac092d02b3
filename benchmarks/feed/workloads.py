"""The datasets of the feed's benchmark. A sample is an MNIST-sized float32 image and a label."""

import time
from typing import Any

import torch

IMAGE_SHAPE = (1, 28, 28)
SAMPLE_BYTES = 4 * 28 * 28
BATCH_SIZES = {"200 KB": 64, "26 MB": 8192}


class Images(torch.utils.data.Dataset):
    """Images from memory, one at a time, for the default collate function."""

    def __init__(self, batch_size: int) -> None:
        self.images = torch.rand(batch_size, *IMAGE_SHAPE)

    def __len__(self) -> int:
        return 1 << 30

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.images[index % len(self.images)], index % 10


class BulkImages(Images):
    """Makes a fresh batch with one copy, so that what remains to be measured is its delivery."""

    def __getitems__(self, indices: list[int]) -> list[torch.Tensor]:
        return [self.images.clone(), torch.zeros(len(indices), dtype=torch.int64)]


class Sleeper(torch.utils.data.Dataset):
    """Stands for preprocessing on as many cores as there are feeders."""

    def __len__(self) -> int:
        return 1 << 30

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        time.sleep(0.002)
        return torch.zeros(IMAGE_SHAPE), index % 10


def as_is(batch: Any) -> Any:
    return batch
